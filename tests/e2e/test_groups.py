"""Cutting channel groups, judged by ONNX's checker and ONNX Runtime."""

import json
import os
import random
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from checkout import BUILD
from prunable_graphs import STRUCTURES, PrunableGraph

PROGRAM = BUILD / "tests/cut_groups"
SEEDS = int(os.environ.get("WRING_GROUP_SEEDS", 4 * len(STRUCTURES)))


def run(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def cut_half(path, inputs, seed=0):
    """Checks the cut model against the masked one, and gives the groups by name."""
    np.savez(path.parent / "inputs.npz", **inputs)
    command = [PROGRAM, path, path.parent, str(seed)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    account = json.loads(process.stdout)
    onnx.checker.check_model(path.parent / "cut.onnx", full_check=True)
    cut, masked = (run(path.parent / name, inputs) for name in ("cut.onnx", "masked.onnx"))
    for actual, expected in zip(cut, masked, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=False)
    assert account["predicted"] == account["counted"]
    return {group["name"]: group for group in account["groups"]}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_cut_model_gives_the_masked_models_outputs(write_model, seed):
    choices = random.Random(seed)
    structures = [STRUCTURES[seed % len(STRUCTURES)], *choices.choices(STRUCTURES, k=4)]
    choices.shuffle(structures)
    opset = choices.choice([17, 18, 21])
    graph = PrunableGraph(seed, opset, structures)
    path = write_model(graph.text, graph.weights, opset=opset)
    groups = cut_half(path, graph.inputs(), seed)

    cut = onnx.load(path.parent / "cut.onnx").graph
    shapes = {weight.name: weight.dims for weight in cut.initializer}
    for layer, (weight, axis) in graph.narrowed.items():
        assert shapes[weight][axis] < graph.weights[weight].shape[axis], (layer, groups)
    for layer, reason in graph.whole.items():
        assert reason in groups[layer]["whole_because"]
    for layer, heads in graph.heads.items():
        assert (groups[layer]["kind"], groups[layer]["units"]) == ("heads", heads)


def between_layers(write_model, body, weights=None):
    """The group of a layer whose result `a` becomes `b` by `body`, and then meets another."""
    text = f"""g (float[1, 4, 1, 1] x) => (float[1, 2] y) {{
        [first] a = Conv(x, w1)
        {body}
        c = Reshape(b, row)
        y = MatMul(c, w2)
    }}"""
    fixed = {"w1": (2, 4, 1, 1), "w2": (2, 2), "row": np.array([1, 2])}
    path = write_model(text, fixed | (weights or {}))
    return cut_half(path, {"x": np.ones((1, 4, 1, 1), np.float32)})["first"]


def test_a_squeeze_without_axes_keeps_an_axis_that_is_cut_to_one(write_model):
    body = "s = Squeeze(a)\n b = Concat<axis = 0>(s)"
    assert between_layers(write_model, body)["kept"] == 1


@pytest.mark.parametrize("body", ["b = Reciprocal(a)", "s = Sigmoid(a)\n b = Div(s, a)"])
def test_channels_that_are_divided_by_stay_whole(write_model, body):
    assert "no value where they are zero" in between_layers(write_model, body)["whole_because"]


@pytest.mark.parametrize(("activation", "kept"), [("Relu", 1), ("Sigmoid", 2)])
def test_a_sum_over_two_activations_is_cut_only_if_masking_zeroes_one(
    write_model, activation, kept
):
    body = f"""s = {activation}(a)
        dot = Einsum<equation = "nchw,nchw->nhw">(s, s)
        b = Mul(a, dot)"""
    assert between_layers(write_model, body)["kept"] == kept


def test_inspect_lists_the_groups(wring, classifier):
    listing = wring("inspect", classifier.folder / "model.onnx").stdout.split("\ngroups\n")[1]
    assert [" ".join(line.split()) for line in listing.splitlines()] == [
        "conv1 8 channels",
        "conv2 16 channels",
        "head 10 channels whole: it reaches the model's output 'scores'",
    ]


def test_a_declared_size_allocates_nothing(wring, write_model):
    path = write_model(
        """g (float[1, 4] x, float[1, 1000000000000] long) => (float[1, ?] y) {
            [layer] a = MatMul(x, w)
            y = Concat<axis = 1>(a, long)
        }""",
        {"w": (4, 4)},
    )
    assert "very long axis" in wring("inspect", path).stdout
