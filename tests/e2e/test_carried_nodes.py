"""Nodes that wring cannot run go into the result, unless a layer to be compressed needs them."""

import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper
from quantized import normal, run_model, sqnr
from training import constants_of

# ONNX Runtime has Inverse, and wring does not.
BODY = """[first] a = MatMul(x, w)
    r = Tanh(a)
    [second] b = MatMul(r, v)
    sizes = Shape(b)
    square = Add(b, diagonal)
    [odd] i = com.microsoft.Inverse(square)
"""
DATA = {"x": normal(32, 4, 16)}


@pytest.fixture
def write_odd(write_model):
    def write(tail, outputs="float[N, 4, 4] y"):
        weights = {"w": (16, 32), "v": normal(32, 4) / 8, "u": (4, 4)}
        weights["diagonal"] = 4 * np.eye(4, dtype=np.float32)
        text = f"g (float[N, 4, 16] x) => ({outputs}) {{ {BODY} {tail} }}"
        path = write_model(text, weights, opset=13)
        model = onnx.load(path)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(model, path)
        return path

    return write


def test_a_node_after_the_layers_is_carried(quantize, write_odd):
    model = write_odd("s = Reshape(i, sizes)\n y = Mul(s, diagonal)")
    result = quantize(model, DATA, default_gate=True)
    assert result.integer_products == 2
    assert result.nodes["odd"] == onnx.load(model).graph.node[5]
    assert result.model.graph.output == onnx.load(model).graph.output
    assert result.sqnr() > 30
    assert "y cannot be measured; the figures cover square, b instead" in result.log
    assert "com.microsoft.Inverse" in result.log
    assert 30 < result.report["sqnr_db"] < 70


def test_other_outputs_keep_their_places(quantize, write_odd):
    result = quantize(write_odd("y = Neg(i)", "float[N, 4, 4] y, float[N, 4, 32] r"), DATA)
    assert [output.name for output in result.model.graph.output] == ["y", "r"]
    assert min(result.sqnr(output=0), result.sqnr(output=1)) > 30


def test_carried_nodes_follow_a_raised_opset(quantize, write_odd):
    model = write_odd("m = ReduceMean<axes = [1]>(i)\n y = Add(i, m)")
    result = quantize(model, DATA, steps=[{"quantize_weights": {"bits": 4, "block": 16}}])
    assert result.model.opset_import[0].version >= 21
    assert result.sqnr() > 15


def test_a_layer_behind_it_stops_the_job_unless_it_is_excluded(quantize, write_odd):
    model = write_odd("[last] y = MatMul(i, u)")
    message = quantize(model, DATA, status=2)
    assert "would compress last" in message
    assert "com.microsoft.Inverse" in message
    steps = [
        {"sparsify": {"ratio": 0.01, "exclude": "last"}},
        {"quantize": {"exclude_after": "i"}},
    ]
    result = quantize(model, DATA, steps=steps)
    assert result.integer_products == 2
    assert np.array_equal(result.constants[result.nodes["last"].input[1]], constants_of(model)["u"])
    assert result.sqnr() > 25


def test_labels_are_not_compared_with_a_stand_in(quantize, write_odd):
    model = write_odd("y = Flatten(i)", "float[N, 16] y")
    labelled = DATA | {"labels": np.arange(32) % 4}
    assert "needs the output 'y'" in quantize(model, labelled, status=2, evaluate="top1")
    result = quantize(model, labelled, default_gate=True)
    assert "top1" not in [metric["name"] for metric in result.report["metrics"]]


def test_a_job_with_nothing_before_it_is_refused(quantize, write_model):
    text = "g (float[N, 4] x) => (float[N, 4] y) { a = com.example.Odd(x)\n y = MatMul(a, w) }"
    message = quantize(write_model(text, {"w": (4, 4)}), {"x": normal(8, 4)}, status=2)
    assert "com.example.Odd: the operator is not supported" in message


def test_the_result_is_the_same_at_any_rank_count(quantize, write_odd):
    model = write_odd("y = Neg(i)")
    alone, shared = (quantize(model, DATA, ranks=n, split={"batch_size": 8}) for n in (None, 2))
    assert alone.path.read_bytes() == shared.path.read_bytes()
    assert alone.report["sqnr_db"] == shared.report["sqnr_db"]


LABELS = {
    "int64": np.array([3, 5, 8, 13]),
    "string": np.array(["ant", "bee", "cat", "éel"], object),
}


@pytest.fixture
def write_ending(write_model):
    """A scaler and an MLPClassifier as skl2onnx writes them, and `tail` on the probabilities."""

    def write(tail, outputs, constants=None, opset=14):
        offsets, scales = (np.linspace(first, 1.2, 16).tolist() for first in (-1.2, 0.5))
        text = f"""g (float[N, 16] X) => ({outputs}) {{
            scaled = ai.onnx.ml.Scaler<offset = {offsets}, scale = {scales}>(X)
            cast_input = Cast<to = 1>(scaled)
            a = MatMul(cast_input, w)
            b = Add(a, w_bias)
            c = Relu(b)
            d = MatMul(c, v)
            e = Add(d, v_bias)
            f = Softmax<axis = 1>(e)
            probabilities = Identity(f)
            {tail}
        }}"""
        weights = {"w": (16, 32), "w_bias": (1, 32), "v": normal(32, 4) / 2, "v_bias": (1, 4)}
        path = write_model(text, weights | (constants or {}), opset=opset)
        model = onnx.load(path)
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
        onnx.save(model, path)
        return path

    return write


@pytest.fixture
def write_classifier(write_ending):
    def write(kind, opset=14):
        labels = LABELS[kind]
        listed = json.dumps(labels.tolist(), ensure_ascii=False)
        tail = f"""best = ArgMax<axis = 1>(probabilities)
            picked = ai.onnx.ml.ArrayFeatureExtractor(classes, best)
            flat = Reshape(picked, shape)
            label = {"Identity" if kind == "string" else "Cast<to = 7>"}(flat)
            [zip] scores = ai.onnx.ml.ZipMap<classlabels_{kind}s = {listed}>(probabilities)"""
        outputs = f"{kind}[N] label, seq(map({kind}, float[])) scores"
        return write_ending(tail, outputs, {"classes": labels, "shape": np.array([-1])}, opset)

    return write


ROWS = {"X": normal(128, 16)}


def scores_of(maps):
    return [list(row.values()) for row in maps]


@pytest.mark.parametrize("opset", [9, 14])
@pytest.mark.parametrize("step", [{"quantize": {}}, {"quantize_weights": {"bits": 4, "block": 16}}])
@pytest.mark.parametrize("kind", LABELS)
def test_a_classifier_keeps_its_labels_and_maps(quantize, write_classifier, kind, step, opset):
    model = write_classifier(kind, opset)
    result = quantize(model, ROWS, steps=[step])
    assert [result.codes(layer).shape for layer in "ad"] == [(16, 32), (32, 4)]
    assert result.model.graph.output == onnx.load(model).graph.output
    assert result.nodes["zip"] == onnx.load(model).graph.node[-1]
    assert "label, scores cannot be measured" in result.log

    fresh = {"X": normal(200, 16, seed=1)}
    (labels, maps), (new_labels, new_maps) = (run_model(m, fresh) for m in (model, result.path))
    assert set(new_labels) == set(new_maps[0]) == set(LABELS[kind])
    assert np.mean(labels == new_labels) > 0.85
    assert sqnr(scores_of(maps), scores_of(new_maps)) > (25 if "quantize" in step else 15)


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        (
            "s = SequenceConstruct(e, f)\n t = SequenceInsert(s, d)\n y = Identity(t)",
            "seq(float[])",
        ),
        ("k = ArgMax<axis = 1, keepdims = 0>(f)\n y = Cast<to = 8>(k)", "string[N]"),
        (
            'names = Constant<value_strings = ["a", "b", "c", "d"]>()\n'
            "k = ArgMax<axis = 1, keepdims = 0>(f)\n y = Gather(names, k)",
            "string[N]",
        ),
    ],
)
def test_standard_operators_may_make_such_outputs(quantize, write_ending, tail, output):
    model = write_ending(tail, f"{output} y, float[N, 4] probabilities")
    result = quantize(model, ROWS, default_gate=True)
    assert result.integer_products == 2
    assert result.model.graph.output == onnx.load(model).graph.output
    before, after = (np.array(run_model(path, ROWS)[0]) for path in (model, result.path))
    assert np.mean(before == after) > 0.9 if "string" in output else sqnr(before, after) > 25


def test_the_figures_are_those_of_the_maps(quantize, write_classifier):
    model = write_classifier("string")
    result = quantize(model, ROWS, default_gate=True)
    before, after = (scores_of(run_model(path, ROWS)[1]) for path in (model, result.path))
    assert result.integer_products == 2
    assert result.report["sqnr_db"] == pytest.approx(sqnr(before, after), abs=0.5)


def test_other_commands_name_those_outputs(wring, write_classifier, tmp_path):
    write_classifier("string")
    listing = wring("inspect", "model.onnx").stdout
    assert re.search(r"label +string\s+scores +sequence", listing)
    np.savez(tmp_path / "in.npz", **ROWS)
    message = wring("predict", "model.onnx", "in.npz", "out.npz", status=2).stderr
    assert "output 'scores': the type sequence is not supported" in message
    assert "strings are not supported (node 'classes')" in message
