"""Nodes that wring cannot run go into the result, unless a layer to be compressed needs them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from quantized import normal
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
