"""Models that Paddle saved give what Paddle computed; see paddle/make_fixtures.py."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from checkout import PROGRAM, ROOT
from PIL import Image

FIXTURES = Path(__file__).parent / "paddle"
MODELS = sorted(str(path.parent.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*/cases.npz"))
BATCHES = (0, 1)


@functools.cache
def recorded(model, batch, side):
    arrays, prefix = np.load(FIXTURES / model / "cases.npz"), f"{batch}/{side}/"
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    """computed(model) gives each runtime's outputs for each batch, by the name of their case."""

    def wring(*arguments):
        command = [os.environ.get("WRING_PROGRAM", PROGRAM), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert result.returncode == 0, result.stderr

    @functools.cache
    def compute(model):
        folder = tmp_path_factory.mktemp("converted")
        wring("convert", FIXTURES / model, folder / "model.onnx")
        onnx.checker.check_model(folder / "model.onnx", full_check=True)
        options = onnxruntime.SessionOptions()
        # Its integer kernels would round the biases, which Paddle keeps in floats.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        results = {}
        for batch in BATCHES:
            inputs, cases = recorded(model, batch, "in"), recorded(model, batch, "out")
            np.savez(folder / "in.npz", **inputs)
            wring("predict", FIXTURES / model, folder / "in.npz", folder / "out.npz")
            ours = [np.load(folder / "out.npz")[output.name] for output in session.get_outputs()]
            results["wring", batch] = dict(zip(cases, ours, strict=True))
            results["ONNX Runtime", batch] = dict(
                zip(cases, session.run(None, inputs), strict=True)
            )
        return results

    return compute


@pytest.mark.parametrize(
    ("model", "case"), [(model, case) for model in MODELS for case in recorded(model, 0, "out")]
)
def test_an_operator_gives_what_paddle_does(computed, model, case):
    for (runtime, batch), outputs in computed(model).items():
        expected = recorded(model, batch, "out")[case]
        np.testing.assert_allclose(
            outputs[case], expected, rtol=1e-5, atol=1e-5, err_msg=runtime, strict=True
        )


@pytest.mark.parametrize("model", [model for model in MODELS if "quantizers" not in model])
def test_what_is_read_can_be_written_back(wring, copy, tmp_path, model):
    """Except the quantizers that find their ranges as the model runs."""
    wring("convert", copy(model), "back/")
    wring("predict", "back", "in.npz", "out.npz")
    wring("predict", "model", "in.npz", "expected.npz")
    actual = np.load(tmp_path / "out.npz")
    for name, array in np.load(tmp_path / "expected.npz").items():
        np.testing.assert_allclose(actual[name], array, 1e-5, 1e-5, err_msg=name, strict=True)


def test_every_rule_has_a_case():
    sources = "".join(path.read_text() for path in (ROOT / "core/files/paddle/import").iterdir())
    rules = re.findall(r'^    \{"(\w*)",\s+"(\w*)[\w ]*",\s+\w+[<,}]', sources, re.M)
    assert len(rules) > 150
    older = b"".join(path.read_bytes() for path in FIXTURES.glob("v2/*/*.pdmodel"))
    newer = "".join(path.read_text() for path in FIXTURES.glob("v3/*/*.json"))
    as_field = {kind: b"\x1a" + bytes([len(kind)]) + kind.encode() for kind, _ in rules if kind}
    assert not [kind for kind, field in as_field.items() if field not in older]
    assert not [name for _, name in rules if name and not re.search(rf'"1\.{name}_?"', newer)]


@pytest.fixture
def copy(tmp_path):
    """copy(model) puts a fixture in the folder `model`, and its second batch in in.npz."""

    def make(model):
        shutil.copytree(FIXTURES / model, tmp_path / "model")
        np.savez(tmp_path / "in.npz", **recorded(model, 1, "in"))
        return tmp_path / "model"

    return make


def assert_gives_scores(path, model):
    (scores,) = np.load(path).values()
    np.testing.assert_allclose(scores, recorded(model, 1, "out")["scores"], atol=1e-5)


@pytest.mark.parametrize(("release", "suffix"), [("v2", ".pdmodel"), ("v3", ".json")])
def test_a_model_is_found_by_file_prefix_or_folder(wring, copy, tmp_path, release, suffix):
    folder = copy(f"{release}/classifier")
    (folder / "config.json").write_text("{}")
    for name in (
        "model/",
        "model/inference",
        f"model/inference{suffix}",
        "model/inference.pdiparams",
    ):
        wring("predict", name, "in.npz", "out.npz")
        assert_gives_scores(tmp_path / "out.npz", f"{release}/classifier")

    (folder / f"inference{suffix}").rename(folder / "graph")
    (folder / "inference.pdiparams").rename(folder / "weights")
    wring("predict", "model/graph", "--params", "model/weights", "in.npz", "named.npz")
    assert_gives_scores(tmp_path / "named.npz", f"{release}/classifier")


def test_a_converted_model_keeps_names_and_has_plain_layers(wring, copy, tmp_path):
    folder = copy("v2/classifier")
    wring("convert", "model", "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    assert [node.op_type for node in graph.node] == [
        *("Conv", "BatchNormalization", "Relu", "Conv", "HardSwish", "Conv", "Clip"),
        *("GlobalAveragePool", "Flatten", "MatMul", "Add"),
    ]
    assert (graph.node[0].name, graph.node[0].input) == (
        "conv2d_0.tmp_0",
        ["image", "stem.w", "stem.b"],
    )
    size = sum(path.stat().st_size for path in folder.glob("inference.*"))
    assert re.search(rf"size +{size} ", wring("inspect", "model").stdout)


def test_an_if_and_its_else_become_one_node(wring, tmp_path):
    wring("convert", FIXTURES / "v2/control_flow", "model.onnx")
    nodes = [node for node in onnx.load(tmp_path / "model.onnx").graph.node if node.op_type == "If"]
    assert sorted(len(node.output) for node in nodes) == [1, 1, 2]


@pytest.mark.parametrize("model", [model for model in MODELS if "quantized" in model])
def test_a_quantized_model_keeps_its_integers(wring, tmp_path, model):
    wring("convert", FIXTURES / model, "model.onnx")
    graph = onnx.load(tmp_path / "model.onnx").graph
    producers = {node.output[0]: node for node in graph.node}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    layers = [node for node in graph.node if node.op_type in ("Conv", "MatMul")]
    assert len(layers) == 4
    for layer in layers:
        data, weights = (producers[name] for name in layer.input[:2])
        assert data.op_type == weights.op_type == "DequantizeLinear"
        assert types[weights.input[0]] == onnx.TensorProto.INT8


@pytest.fixture
def images():
    return np.random.default_rng(0).standard_normal((12, 3, 8, 8)).astype(np.float32)


def test_steps_and_teachers_take_paddle_models(wring, write_recipe, copy, images, tmp_path):
    folder = copy("v2/classifier")
    (folder / "inference.pdiparams").rename(folder / "weights")
    np.savez(tmp_path / "data.npz", image=images)
    named = {"path": "model/inference.pdmodel", "params": "model/weights"}
    recipe = {
        "model": named,
        "format": "onnx",
        "output": "out",
        "threads": 1,
        "data": {"calibration": "data.npz", "eval": "data.npz"},
        "steps": [
            {"subnet": {"supernet": named, "weights": {"pointwise.w": {"output": 0.5}}}},
            {
                "distill": {
                    "iterations": 2,
                    "teacher": [FIXTURES / "v3/classifier", {"model": named}],
                }
            },
            {"quantize": {}},
        ],
    }
    wring("run", write_recipe(recipe), ranks=2)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["macs"]["compressed"] < report["macs"]["baseline"]
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    assert session.run(None, {"image": images})[0].shape == (12, 10)


def test_declared_sizes_give_way_to_the_data(wring, write_recipe, images, tmp_path):
    """As in Paddle Inference. The fixture declares 8 by 8, and ends in global pooling."""
    model, larger = FIXTURES / "v2/classifier", np.tile(images, (1, 1, 2, 3))
    np.savez(tmp_path / "data.npz", image=larger)
    assert "3, 8, 8]" in wring("inspect", model).stdout
    wring("convert", model, "model.onnx")
    (expected,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": larger})
    wring("predict", model, "data.npz", "out.npz")
    np.testing.assert_allclose(*np.load(tmp_path / "out.npz").values(), expected, atol=1e-5)

    data = {"calibration": "data.npz", "eval": "data.npz"}
    recipe = {
        "model": model,
        "format": "onnx",
        "output": "out",
        "data": data,
        "steps": ["quantize"],
    }
    wring("run", write_recipe(recipe), ranks=2)
    assert json.loads((tmp_path / "out/report.json").read_text())["sqnr_db"] > 20


def test_conversion_keeps_sizes_that_a_layer_needs(wring, tmp_path):
    wring("convert", FIXTURES / "v2/fixed_windows", "model.onnx")
    sizes = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_value for size in sizes] == [0, 2, 6, 5]


def test_a_label_input_gets_the_labels(wring, write_recipe, images, tmp_path):
    """The model's own top-5 accuracy, as its mean distance from zero, must be wring's."""
    np.savez(tmp_path / "data.npz", image=images, labels=np.arange(12) % 10, zeros=np.zeros(12))
    wring("convert", FIXTURES / "v2/combined", "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    scores, _, accuracy = model.graph.output
    # Metrics need an axis of samples.
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "one"))
    model.graph.node.append(onnx.helper.make_node("Reshape", [accuracy.name, "one"], ["hit"]))
    accuracy.CopyFrom(onnx.helper.make_tensor_value_info("hit", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, tmp_path / "model.onnx")
    recipe = {
        "model": "model.onnx",
        "output": "out",
        "data": {"eval": {"path": "data.npz", "batch_size": 1}},
        "metrics": [
            {"metric": "top5", "output": scores.name},
            {"metric": "mae", "output": "hit", "labels": "zeros"},
        ],
    }
    wring("run", write_recipe(recipe))
    ours, its_own = json.loads((tmp_path / "out/report.json").read_text())["metrics"][:2]
    assert 0 < ours["baseline"] < 1
    assert its_own["baseline"] == pytest.approx(ours["baseline"])


@pytest.mark.parametrize("label", ["", " 3"])
def test_images_calibrate_a_model_with_a_label_input(wring, write_recipe, tmp_path, label):
    Image.effect_noise((8, 8), 60).convert("RGB").save(tmp_path / "a.png")
    (tmp_path / "list.txt").write_text(f"a.png{label}\n" * 3)
    recipe = {
        "model": FIXTURES / "v2/separate",
        "format": "onnx",
        "output": "out",
        "data": {"calibration": "list.txt"},
        "steps": [{"quantize": {}}],
    }
    assert ("'label' is given zeros" in wring("run", write_recipe(recipe)).stderr) == (not label)
    inputs = onnx.load(tmp_path / "out/model.onnx").graph.input
    assert [value.name for value in inputs] == ["image", "label"]


@pytest.mark.parametrize(
    ("model", "file", "damage", "words"),
    [
        (
            "v2/classifier",
            "inference.pdiparams",
            lambda b: b[:-5],
            ["'stem.w'", "5 bytes too early"],
        ),
        ("v3/classifier", "inference.pdiparams", lambda b: b[:-5], ["'stem.w'", "too early"]),
        ("v2/classifier", "inference.pdiparams", lambda b: b + b, ["follow", "'stem.w'"]),
        ("v2/classifier", "inference.pdiparams", lambda b: b"\x80\x04" + b, ["checkpoint"]),
        ("v2/classifier", "inference.pdiparams", None, ["no such file", "--params"]),
        ("v2/separate", "head.b", None, ["no such file", "'head.b'"]),
        (
            "v2/separate",
            "head.b",
            lambda b: b.replace(b"\x10\x0a", b"\x10\x09", 1),
            ["'head.b'", "declares [10]", "holds [9]"],
        ),
        # A size of 2^49, which must not be allocated.
        (
            "v2/separate",
            "head.b",
            lambda b: b[:16] + b"\x0b\0\0\0\x08\x05\x10" + b"\x80" * 7 + b"\x01",
            ["'head.b'", "562949953421312"],
        ),
        (
            "v2/separate",
            "__model__",
            lambda b: b.replace(b"head.b", b"../d.b"),
            ["'../d.b'", "inside"],
        ),
        ("v2/classifier", "inference.pdmodel", lambda b: b[:999], ["cut short"]),
        ("v2/classifier", "inference.pdmodel", lambda b: b"", ["not a Paddle program"]),
        ("v3/classifier", "inference.json", lambda b: b[:999], ["cut short"]),
        (
            "v2/classifier",
            "inference.pdmodel",
            lambda b: b.replace(b"\x1a\x05relu6", b"\x1a\x05relu7").replace(
                b"\x1a\x06pool2d", b"\x1a\x06pool9d"
            ),
            ["operators pool9d, relu7"],
        ),
        (
            "v3/classifier",
            "inference.json",
            lambda b: b.replace(b"1.relu6", b"1.relu7"),
            ["operator pd_op.relu7"],
        ),
        (
            "v2/classifier",
            "inference.pdmodel",
            lambda b: b.replace(b"strides", b"strudes"),
            ["conv2d", "attribute strudes"],
        ),
        (
            "v2/classifier",
            "inference.pdmodel",
            lambda b: b.replace(b"\x1a\x05fetch", b"\x1a\x05scale"),
            ["not an inference model"],
        ),
    ],
)
def test_a_damaged_model_is_refused_by_name(wring, copy, model, file, damage, words):
    path = copy(model) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    message = wring("inspect", "model", status=2).stderr
    assert message.count("\n") == 1
    assert not [word for word in words if word not in message], message


def test_no_output_replaces_a_variable(wring, copy):
    variable = copy("v2/separate") / "head.w"
    before = variable.read_bytes()
    for command in (["convert", "model", "net", "--output-params"], ["predict", "model", "in.npz"]):
        assert "overwrite" in wring(*command, variable, status=2).stderr
    assert variable.read_bytes() == before


def test_what_is_no_single_model_is_refused(wring, copy, tmp_path):
    folder = copy("v2/classifier")
    assert "no model" in wring("inspect", ".", status=2).stderr
    assert "checkpoint" in wring("inspect", "best.pdparams", status=2).stderr
    assert "leave `params` out" in wring("inspect", "a.onnx", "--params", "b", status=2).stderr
    overwriting = ("predict", "model", "in.npz", "model/inference.pdiparams")
    assert "overwrite" in wring(*overwriting, status=2).stderr
    shutil.copy(folder / "inference.pdmodel", folder / "other.pdmodel")
    assert "inference.pdmodel, other.pdmodel" in wring("inspect", "model", status=2).stderr
