"""The final evaluation in ONNX Runtime's C library, against Python's ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from checkout import PROGRAM, ROOT
from page import Page, rows, text
from quantized import normal, run_model, sqnr
from wording import lacks

HAS_VNNI = bool(re.search(r"\bavx(512)?_vnni\b", Path("/proc/cpuinfo").read_text()))
needs_vnni = pytest.mark.skipif(not HAS_VNNI, reason="this CPU has no VNNI")
(PYTHONS_LIBRARY,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")


def test_the_figures_and_kernels_are_the_runtimes(quantize, resnet):
    result = quantize(*resnet, {"exclude": "pointwise"})
    runtime = result.report["runtime"]
    assert (runtime["name"], runtime["simulated"]) == ("onnxruntime", None)
    assert re.fullmatch(r"1\.\d+\.\d+", runtime["version"])
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.01)
    assert runtime["check"]["sqnr_db"] == pytest.approx(
        runtime["check"]["simulated_sqnr_db"], abs=1
    )
    for figure in ("latency_ms", "samples_per_second"):
        assert runtime[figure]["baseline"] > 0 and runtime[figure]["compressed"] > 0
    assert {layer["name"]: layer["integer"] for layer in runtime["layers"]} == {
        name: layer["compressed"] for name, layer in result.layers.items()
    }
    kernels = [layer["kernel"] for layer in runtime["layers"]]
    assert kernels.count("QLinearConv") == result.count("QLinearConv") == 4
    table = rows(Page(result.path.parent).sections["In ONNX Runtime"])
    assert table[0][::2] == ["pointwise", "float"]


def test_padding_counts_in_nothing_at_any_rank_count(quantize, write_model):
    model = write_model(
        "m (float[N, T, 32] x) => (float[N, T, 8] y) { y = MatMul(x, w) }", {"w": (32, 8)}
    )
    real = np.arange(6) < np.arange(24)[:, None] % 5 + 1
    x = np.where(real[..., None], normal(24, 6, 32), np.float32(50))
    split = {"mask": "real", "batch_size": 5}
    results = [
        quantize(model, {"x": x, "real": real}, split=split, ranks=ranks, threads=threads)
        for ranks, threads in [(None, 2), (3, 1)]
    ]
    before, after = (run_model(path, {"x": x})[0][real] for path in (model, results[0].path))
    one, other = (result.report for result in results)
    assert one["runtime"]["simulated"] is None
    assert one["sqnr_db"] == pytest.approx(sqnr(before, after), abs=0.01)
    assert (one["metrics"], one["runtime"]["check"]) == (
        other["metrics"],
        other["runtime"]["check"],
    )


def test_a_paddle_original_is_timed_as_onnx(wring, write_recipe, classifier, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    recipe = {"model": ROOT / "tests/e2e/paddle/v2/classifier", "format": "onnx", "output": "out"}
    wring("run", write_recipe(recipe | {"steps": ["quantize_weights"]}))
    runtime = classifier.report()["runtime"]
    assert runtime["simulated"] is None and runtime["latency_ms"]["baseline"] > 0
    assert list(scratch.iterdir()) == []


def test_the_library_may_be_the_users_own(quantize, resnet, monkeypatch):
    monkeypatch.setenv("WRING_ONNXRUNTIME", str(PYTHONS_LIBRARY))
    result = quantize(*resnet)
    assert result.report["runtime"]["version"] == onnxruntime.__version__
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=1e-4)


@pytest.mark.parametrize(
    ("library", "target", "reason"),
    [
        ("none", "onnxruntime", "WRING_ONNXRUNTIME is none"),
        ("absent.so", "onnxruntime", "library cannot be loaded (absent.so"),
        ("libm.so.6", "onnxruntime", "OrtGetApiBase"),
        ("", "tensorrt", "does not run the target tensorrt"),
    ],
)
def test_simulated_figures_are_called_so(
    wring, write_recipe, classifier, monkeypatch, library, target, reason
):
    monkeypatch.setenv("WRING_ONNXRUNTIME", library)
    done = wring("run", write_recipe(classifier.recipe | {"target": target}))
    report = classifier.report()
    assert report["runtime"]["name"] == "simulated" and reason in report["runtime"]["simulated"]
    assert report["runtime"]["latency_ms"] == {"baseline": None, "compressed": None}
    assert report["sqnr_db"] > 25
    for account in (done.stdout, text(Page(classifier.folder / "out").body[0])):
        assert "The metrics are simulated and speed is not measured" in account


@pytest.mark.parametrize(
    ("library", "reason"), [("none", "is none"), (PYTHONS_LIBRARY, "different releases")]
)
def test_one_rank_with_another_library_or_none_makes_all_simulate(
    wring, write_recipe, classifier, monkeypatch, library, reason
):
    wrapper = classifier.folder / "wrapper"
    wrapper.write_text(
        f'#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export WRING_ONNXRUNTIME={library}\n'
        f'exec "{PROGRAM}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("WRING_PROGRAM", str(wrapper))
    wring("run", write_recipe(classifier.recipe), ranks=2)
    assert reason in classifier.report()["runtime"]["simulated"]


def test_a_model_that_the_runtime_refuses_is_simulated(quantize, write_model):
    model = write_model(
        """m (float[N, 16] x) => (float[N, 4] y) {
            a = MatMul(x, w)
            wide = Cast<to = 11>(a)
            bent = Softsign(wide)
            y = Cast<to = 1>(bent)
        }""",
        {"w": (16, 4)},
    )
    report = quantize(model, {"x": normal(8, 16)}, ranks=2).report
    assert "cannot run the original" in report["runtime"]["simulated"]
    assert any("Softsign" in warning for warning in report["warnings"])
    assert report["sqnr_db"] > 25


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_failure_on_a_later_batch_leaves_simulated_figures(quantize, write_model, ranks):
    """The runtime refuses to reflect a sequence of one."""
    model = write_model(
        """m (float[N, 16, T] x) => (float[N, 4, U] y) {
            padded = Pad<mode = "reflect">(x, pads)
            y = Conv(padded, w)
        }""",
        {"w": (4, 16, 1), "pads": np.array([0, 0, 2, 0, 0, 0])},
    )
    batches = [{"x": normal(4, 16, length)} for length in (9, 8, 7, 1)]
    report = quantize(model, batches, ranks=ranks).report
    assert "failed on some samples" in report["runtime"]["simulated"]
    assert report["eval_samples"] == 16 and report["sqnr_db"] > 25


@pytest.fixture
def score(wring, write_recipe, write_model, classifier):
    """score(given, status) scores a file against Tanh, on sequences of 3 and of 1."""
    (classifier.folder / "data").mkdir()
    for number, length in enumerate((3, 3, 3, 1)):
        np.savez(classifier.folder / f"data/{number}.npz", x=normal(4, length))
    write_model(f"m {SEQUENCES} {{ y = Tanh(x) }}")

    def run(given, status, ranks=None):
        recipe = {"model": "model.onnx", "compressed": given, "output": "out"}
        path = write_recipe(recipe | {"data": {"eval": "data"}})
        done = wring("run", path, status=status, ranks=ranks)
        return done.stdout, classifier.report(), Page(classifier.folder / "out")

    return run


SEQUENCES = "(float[N, T] x) => (float[N, T] y)"
NO_KERNEL = """a = Tanh(x) wide = Cast<to = 11>(a) bent = Softsign(wide) narrow = Cast<to = 1>(bent)
    nought = Sub(narrow, narrow) y = Add(a, nought)"""
REFLECTS = (
    """a = Tanh(x) padded = Pad<mode = "reflect">(a, pads) y = Slice(padded, two, end, one)"""
)


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize(
    ("body", "fault"), [(NO_KERNEL, "cannot run the result"), (REFLECTS, "fails in ONNX Runtime")]
)
def test_a_result_that_fails_where_the_original_runs_does_not_pass(
    score, write_model, body, fault, ranks
):
    numbers = {"pads": [0, 2, 0, 0], "two": [2], "end": [99], "one": [1]}
    constants = {name: np.array(values) for name, values in numbers.items()}
    given = write_model(f"m {SEQUENCES} {{ {body} }}", constants, name="given.onnx")
    summary, report, page = score(given, 3, ranks)
    assert all(metric["passed"] is not False for metric in report["metrics"])
    assert report["exit_status"] == 3 and fault in report["runtime"]["fault"]
    assert page.verdict == "Does not run in ONNX Runtime" and "DOES NOT RUN" in summary


def test_a_result_for_a_later_release_is_not_condemned(score, write_model):
    given = write_model(f"m {SEQUENCES} {{ y = Tanh(x) }}", name="given.onnx", opset=26)
    assert onnx.load(given).ir_version >= 13 and run_model(given, {"x": normal(4, 3)})
    _, report, _ = score(given, 0)
    assert report["runtime"]["fault"] is None and "too new" in report["runtime"]["simulated"]


def test_nor_is_one_whose_copy_cannot_be_written(wring, write_recipe, write_model, classifier):
    """Weight-only products are fused in a copy."""
    write_model("m (float[N, 64] x) => (float[N, 32] y) { y = Gemm(x, w) }", {"w": (64, 32)})
    recipe = {"model": "model.onnx", "output": "out", "steps": ["quantize_weights"]}
    wring("run", write_recipe(recipe))
    assert classifier.report()["runtime"]["layers_fused_ahead"] == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(classifier.folder / "model.onnx"))
        wring("run", "recipe.yaml")
    runtime = classifier.report()["runtime"]
    assert runtime["fault"] is None and "could not write a copy" in runtime["simulated"]


@pytest.mark.parametrize("library", ["", PYTHONS_LIBRARY])
def test_a_layer_of_any_name_has_its_kernel(quantize, write_model, monkeypatch, library):
    monkeypatch.setenv("WRING_ONNXRUNTIME", str(library))
    path = write_model("m (float[N, 16] x) => (float[N, 4] y) { y = MatMul(x, w) }", {"w": (16, 4)})
    model = onnx.load(path)
    model.graph.node[0].name = name = 'a "quoted" \\ name'
    onnx.save(model, path)
    layers = quantize(path, {"x": normal(8, 16)}).report["runtime"]["layers"]
    assert [(layer["name"], layer["integer"]) for layer in layers] == [(name, True)]


def test_a_model_that_draws_random_numbers_is_simulated_but_timed(quantize, write_model):
    model = write_model(
        """m (float[N, 16] x) => (float[N, 4] y) {
            a = MatMul(x, w)
            noise = RandomNormalLike(a)
            y = Add(a, noise)
        }""",
        {"w": (16, 4)},
    )
    report = quantize(model, {"x": normal(8, 16)}).report
    assert "random numbers" in report["runtime"]["simulated"] and report["sqnr_db"] > 25
    assert report["runtime"]["latency_ms"]["compressed"] > 0


def test_a_gap_from_the_simulation_is_a_finding(wring, write_recipe, write_model, classifier):
    """Another tool's file, in which the runtime rounds an input and wring's executor does not."""
    codes = np.random.default_rng(0).integers(-127, 128, (32, 8)).astype(np.int8)
    codes[0] = 0
    x = normal(16, 32)
    x[:, 0] = 200
    np.savez(classifier.folder / "data.npz", x=x)
    write_model(
        "m (float[N, 32] x) => (float[N, 8] y) { y = MatMul(x, w) }", {"w": codes / np.float32(99)}
    )
    given = write_model(
        "m (float[N, 32] x) => (float[N, 8] y) { w = DequantizeLinear(codes, s) y = MatMul(x, w) }",
        {"codes": codes, "s": np.full(8, 0.01, np.float32)},
        name="given.onnx",
    )
    recipe = {"model": "model.onnx", "compressed": given, "output": "out"}
    wring("run", write_recipe(recipe | {"data": {"eval": "data.npz"}}), status=3)
    report = classifier.report()
    outputs = (run_model(path, {"x": x})[0] for path in (classifier.folder / "model.onnx", given))
    assert report["sqnr_db"] == pytest.approx(sqnr(*outputs), abs=0.1)
    assert report["runtime"]["check"]["simulated_sqnr_db"] == pytest.approx(40, abs=0.01)
    assert any("40.0 dB in wring's simulation" in warning for warning in report["warnings"])


def test_a_gap_between_two_high_figures_is_none(wring, write_recipe, write_model, classifier):
    codes = np.random.default_rng(0).integers(-127, 128, (32, 8)).astype(np.int8)
    np.savez(classifier.folder / "data.npz", x=normal(16, 32))
    head = "m (float[N, 32] x) => (float[N, 8] y)"
    write_model(f"{head} {{ y = MatMul(x, w) }}", {"w": codes / np.float32(99.9)})
    given = write_model(
        f"{head} {{ w = DequantizeLinear(codes, s) y = MatMul(x, w) }}",
        {"codes": codes, "s": np.full(8, 0.01, np.float32)},
        name="given.onnx",
    )
    recipe = {"model": "model.onnx", "compressed": given, "output": "out"}
    wring("run", write_recipe(recipe | {"data": {"eval": "data.npz"}}))
    report = classifier.report()
    check = report["runtime"]["check"]
    assert 35 < check["sqnr_db"] < check["simulated_sqnr_db"] - 5 and report["warnings"] == []


def test_a_slower_result_gets_a_verdict_that_says_so(wring, write_recipe, write_model, classifier):
    """The given model does 300,000 times the work, so no clock can hide it."""
    np.savez(classifier.folder / "data.npz", x=normal(4, 8))
    write_model("m (float[N, 8] x) => (float[N, 8] y) { y = Tanh(x) }")
    write_model(
        """m (float[N, 8] x) => (float[N, 8] y) {
            many = Expand(x, shape)
            bent = Tanh(many)
            y = ReduceMax<axes = [0], keepdims = 0>(bent)
        }""",
        {"shape": np.array([300_000, 1, 1])},
        name="given.onnx",
    )
    recipe = {"model": "model.onnx", "compressed": "given.onnx", "output": "out"}
    done = wring("run", write_recipe(recipe | {"data": {"eval": "data.npz"}}))
    assert classifier.report()["runtime"]["slower"] is True
    assert "The result is slower than the original" in done.stdout
    assert Page(classifier.folder / "out").verdict == "Passed, but slower than the original"


@needs_vnni
def test_the_summary_foretells_the_gain_of_vnni(wring, write_recipe, classifier, resnet):
    np.savez(classifier.folder / "data.npz", x=normal(128, 3, 16, 16))
    done = wring("run", write_recipe(classifier.recipe))
    before = classifier.report()["sqnr_db"]
    (foretold,) = re.findall(r"`target: onnxruntime-vnni` would gain about (\S+) dB", done.stdout)
    done = wring("run", write_recipe(classifier.recipe | {"target": "onnxruntime-vnni"}))
    report = classifier.report()
    assert lacks(done.stdout, "This CPU has VNNI") and report["runtime"]["simulated"] is None
    assert report["sqnr_db"] - before == pytest.approx(float(foretold), abs=0.5)


@needs_vnni
def test_no_gain_from_vnni_is_no_advice(wring, write_recipe, write_model, classifier):
    """Depthwise layers have the full range for either target."""
    write_model(
        "m (float[N, 3, 8, 8] image) => (float[N, 3, 6, 6] y) { y = Conv<group = 3>(image, w) }",
        {"w": (3, 1, 3, 3)},
    )
    np.savez(classifier.folder / "data.npz", image=classifier.images)
    assert "would gain nothing" in wring("run", write_recipe(classifier.recipe)).stdout
    assert lacks(text(Page(classifier.folder / "out").body), "This CPU has VNNI")


@pytest.mark.skipif(HAS_VNNI, reason="this CPU has VNNI")
def test_without_vnni_that_target_is_simulated(quantize, resnet):
    result = quantize(*resnet, target="onnxruntime-vnni")
    assert "lacks the VNNI" in result.report["runtime"]["simulated"]


def test_the_simulation_is_checked_alike_on_any_rank(quantize, write_model):
    """It takes as many samples as the model's cost allows, which only the first rank counts."""
    model = write_model(
        "m (float[N, 2048, 256] x) => (float[N, 2048, 256] y) { y = MatMul(x, w) }",
        {"w": normal(256, 256)},
    )
    data = {"x": normal(20, 2048, 256)}
    alone, together = (
        quantize(model, data, {}, ranks=ranks).report["runtime"]["check"] for ranks in (None, 2)
    )
    assert together == alone and alone["samples"] < 20
