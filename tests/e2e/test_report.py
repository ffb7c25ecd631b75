"""report.html, and the figures that report.json holds for it."""

import numpy as np
import onnx
import pytest
from page import HOSTILE, Page, rows, text
from quantized import normal


def decibels(exact, rounded):
    return 10 * np.log10(np.sum(exact.astype(float) ** 2) / np.sum((exact - rounded) ** 2.0))


def test_the_figures_are_those_of_numpy(wring, write_recipe, write_model, classifier, tmp_path):
    x = np.random.default_rng(0).standard_t(3, (400, 600)).astype(np.float32)
    w = normal(600, 700)  # more than one piece
    write_model("g (float[N, 600] x) => (float[N, 700] y) { [layer] y = MatMul(x, w) }", {"w": w})
    np.savez(tmp_path / "data.npz", x=x)
    options = {"calibrator": "hist", "percentile": 99, "smooth": False}
    recipe = classifier.recipe | {"data": {"calibration": "data.npz"}, "target": "tensorrt"}
    recipe["default_gate"] = False
    wring("run", write_recipe(recipe | {"steps": [{"quantize": options}]}))
    (step,) = classifier.report()["steps"]
    (tensor,) = [each for each in step["tensors"] if each["name"] == "x"]
    (low, high), scale = tensor["thresholds"], tensor["scale"]

    counts, _ = np.histogram(x, 64)
    assert sum(tensor["histogram"]) == x.size
    np.testing.assert_allclose(tensor["histogram"], counts, rtol=0.01, atol=10)
    outside = np.mean((x < low - scale / 2) | (x > high + scale / 2))
    assert outside > 0.005
    assert tensor["clipped"] == pytest.approx(outside, rel=0.02)
    rounded = np.clip(np.round(x / scale) * scale, low, high)
    assert tensor["sqnr_db"] == pytest.approx(decibels(x, rounded), abs=0.05)

    (layer,) = step["layers"]
    steps = np.abs(w).max(0) / 127
    assert layer["input_sqnr_db"] == tensor["sqnr_db"]
    assert layer["weight_sqnr_db"] == pytest.approx(
        decibels(w, np.round(w / steps) * steps), abs=0.01
    )

    # With the identity as its input, the written model gives its own weights.
    np.savez(tmp_path / "identity.npz", x=np.eye(600, dtype=np.float32))
    blocks = {"steps": [{"quantize_weights": {"bits": 4, "block": 32, "rounding": "nearest"}}]}
    wring("run", write_recipe({"model": "model.onnx", "output": "out"} | blocks))
    wring("predict", "out/model.onnx", "identity.npz", "weights.npz")
    (layer,) = classifier.report()["steps"][0]["layers"]
    written = np.load(tmp_path / "weights.npz")["y"]
    assert layer["weight_sqnr_db"] == pytest.approx(decibels(w, written), abs=0.01)
    assert Page(tmp_path / "out").verdict.startswith("Passed")


def test_a_chain_has_every_section(wring, write_recipe, classifier, tmp_path):
    recipe = classifier.recipe
    recipe["data"] |= {"train": "data.npz", "tune": "data.npz"}
    recipe["steps"] = [{"prune": {"ratio": 0.5}}, "quantize", {"train": {"iterations": 4}}]
    wring("run", write_recipe(recipe | {"threads": 1}), ranks=2)
    page = Page(tmp_path / "out")
    assert list(page.sections)[:5] == [
        "Steps",
        "Layers by error",
        "Activations",
        "Training",
        "Accuracy against size",
    ]
    assert len(page.sections["Training"].findall(".//polyline")) == 3
    report = classifier.report()
    assert len(page.sections["Activations"].findall(".//svg")) == len(report["steps"][1]["tensors"])

    # Each step's figures are those of the model that the recipe would write if it ended there.
    for count in (1, 2):
        wring("run", write_recipe(recipe | {"steps": recipe["steps"][:count], "output": "part"}))
        graph = onnx.load(tmp_path / "part/model.onnx").graph
        step = report["steps"][count - 1]
        assert step["weight_bytes"] == sum(len(each.raw_data) for each in graph.initializer)
        assert step["macs"] == classifier.report("part")["macs"]["compressed"]
        assert step["macs"] < report["macs"]["baseline"]


def test_the_worst_layer_comes_first(wring, write_recipe, classifier, tmp_path):
    for keys, explanation in [
        ({"repair": False}, "own input and weights"),
        ({}, "model's output when"),
        ({"repair": False, "sensitivity": True}, "model's output when"),
    ]:
        overrides = [{"match": "conv2", "weight_bits": 3}]
        steps = [{"quantize": {"overrides": overrides, **keys}}]
        wring("run", write_recipe(classifier.recipe | {"steps": steps}))
        ranking = Page(tmp_path / "out").sections["Layers by error"]
        assert rows(ranking)[0][0] == "conv2"
        ratios = [float(row[3].removesuffix(" dB")) for row in rows(ranking)]
        assert len(ratios) >= 3 and ratios == sorted(ratios)
        assert explanation in text(ranking)


@pytest.mark.parametrize("kind", ["quantize", "quantize_weights"])
def test_layers_are_ranked_by_their_effect_and_not_their_own_error(quantize, write_model, kind):
    coarse = normal(32, 8, seed=1)
    coarse[0] *= 30
    model = write_model(
        """m (float[N, 32] x) => (float[N, 8] y) {
            [coarse] a = MatMul(x, w)
            [loud] b = MatMul(x, v)
            faint = Mul(a, small)
            y = Add(faint, b)
        }""",
        {"w": coarse, "v": (32, 8), "small": np.array(1e-4, np.float32)},
    )
    result = quantize(model, {"x": normal(256, 32)}, steps=[kind], target="openvino")
    assert result.layers["coarse"]["weight_sqnr_db"] < result.layers["loud"]["weight_sqnr_db"]
    ranking = rows(Page(result.path.parent).sections["Layers by error"])
    assert [row[0] for row in ranking] == ["loud", "coarse"]
    assert float(ranking[0][3].removesuffix(" dB")) == pytest.approx(
        result.report["sqnr_db"], abs=2
    )


@pytest.mark.parametrize(
    ("keys", "status", "verdict"),
    [
        ({}, 0, "Passed"),
        ({"default_gate": False}, 0, "Done, with no gate to pass"),
        ({"steps": [{"sparsify": {"ratio": 0.99}}]}, 3, "Ruined: missed the default gate"),
        ({"evaluate": {"metric": "cosine", "max_drop": 0.5}}, 0, "Passed"),
        ({"evaluate": {"metric": "top1", "max_drop": -0.5}}, 3, "Missed a gate"),
        ({"steps": [{"train": {"iterations": 9, "learning_rate": 1e30}}]}, 1, "Failed"),
    ],
)
def test_the_verdict_is_the_exit_status(wring, write_recipe, classifier, keys, status, verdict):
    classifier.recipe["data"]["train"] = "data.npz"
    wring("run", write_recipe(classifier.recipe | keys), status=status)
    assert Page(classifier.folder / "out").verdict == verdict
    assert classifier.report()["exit_status"] == status


def test_names_stay_text(wring, write_recipe, classifier, tmp_path):
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.node[2].name = HOSTILE + "\x01~~"
    model.graph.node[1].output[0] = model.graph.node[2].input[0] = "tensor" + HOSTILE
    path = tmp_path / "<b>.onnx"
    path.write_bytes(model.SerializeToString().replace(b"\x01~~", b"\x01\xe9<"))
    steps = [{"prune": {"ratio": 0.5}}, {"quantize": {"name": "step" + HOSTILE, "smooth": False}}]
    wring("run", write_recipe(classifier.recipe | {"model": path, "steps": steps}))
    page = Page(tmp_path / "out")
    assert HOSTILE + "\ufffd\ufffd<" in [row[0] for row in rows(page.sections["Layers by error"])]
    assert "tensor" + HOSTILE in text(page.sections["Activations"])
    assert "step" + HOSTILE in text(page.sections["Steps"])
    assert str(path) in text(page.body[0])


def test_an_error_beyond_the_outputs_size_gets_no_percentage(
    wring, write_recipe, write_model, tmp_path
):
    head = "m (float[N, 8] x) => (float[N, 8] y)"
    write_model(f"{head} {{ y = Identity(x) }}")
    write_model(f"{head} {{ y = Neg(x) }}", name="given.onnx")
    recipe = {"model": "model.onnx", "compressed": "given.onnx", "output": "out"}
    wring("run", write_recipe(recipe), status=3)
    assert "the error is at least their size (-6.0 dB)" in text(Page(tmp_path / "out").body[0])


@pytest.mark.parametrize(
    ("calibration", "evaluation", "step", "shared"),
    [
        ({}, {}, "quantize", "calibration"),
        ({"limit": 4}, {"skip": 3}, "quantize", "calibration"),
        ({"limit": 4}, {"skip": 4}, "quantize", None),
        ({"skip": 5}, {"limit": 5}, "quantize", None),
        ({}, {}, {"sparsify": {"ratio": 0.01}}, None),
    ],
)
def test_eval_that_a_step_has_read_is_called_so(
    wring, write_recipe, classifier, calibration, evaluation, step, shared
):
    data = {"calibration": {"path": "data.npz"} | calibration}
    data["eval"] = {"path": "./data.npz"} | evaluation
    done = wring("run", write_recipe(classifier.recipe | {"data": data, "steps": [step]}))
    assert classifier.report()["eval_shared_with"] == shared
    for account in (done.stdout, text(Page(classifier.folder / "out").body[0])):
        assert ("that a step read as data.calibration" in account) == bool(shared)
