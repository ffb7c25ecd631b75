"""The final evaluation in ONNX Runtime's C library, against Python's ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from checkout import PROGRAM, ROOT
from page import Page, rows, text
from quantized import normal, run_model, sqnr
from wording import lacks

HAS_VNNI = bool(re.search(r"\bavx(512)?_vnni\b", Path("/proc/cpuinfo").read_text()))
needs_vnni = pytest.mark.skipif(not HAS_VNNI, reason="this CPU has no VNNI")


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
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    monkeypatch.setenv("WRING_ONNXRUNTIME", str(library))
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


def test_one_rank_without_the_library_makes_all_simulate(
    wring, write_recipe, classifier, monkeypatch
):
    wrapper = classifier.folder / "wrapper"
    wrapper.write_text(
        f'#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK" = 1 ] && export WRING_ONNXRUNTIME=none\n'
        f'exec "{PROGRAM}" "$@"\n'
    )
    wrapper.chmod(0o755)
    monkeypatch.setenv("WRING_PROGRAM", str(wrapper))
    wring("run", write_recipe(classifier.recipe), ranks=2)
    assert "is none" in classifier.report()["runtime"]["simulated"]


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


@pytest.mark.skipif(HAS_VNNI, reason="this CPU has VNNI")
def test_without_vnni_that_target_is_simulated(quantize, resnet):
    result = quantize(*resnet, target="onnxruntime-vnni")
    assert "lacks the VNNI" in result.report["runtime"]["simulated"]
