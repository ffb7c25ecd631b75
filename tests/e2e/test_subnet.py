"""The `subnet` step, against slices that NumPy takes."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from quantized import normal
from training import constants_of

NETWORK = """net (float[N, 3, 4, 4] x) => (float[N, 5] y) {
    [stem] a = Conv(x, w0, b0)
    [norm] b = BatchNormalization(a, gamma, beta, mean, variance)
    [depthwise] c = Conv<group = WIDTH, pads = [1, 1, 1, 1]>(b, w1)
    [mix] d = Conv(c, w2)
    e = Add(d, b)
    f = Reshape(e, flat)
    [hidden] g = MatMul(f, w3)
    h = Relu(g)
    [head] y = Gemm<transB = 1>(h, w4)
}"""


@pytest.fixture
def network(write_model):
    """network(name, width, hidden, values=None) takes the leading part of each of `values`."""

    def write(name, width, hidden, values=None):
        shapes = {"w0": (width, 3, 1, 1), "w1": (width, 1, 3, 3), "w2": (width, width, 1, 1)}
        shapes |= {"w3": (width * 16, hidden), "w4": (5, hidden)}
        shapes |= dict.fromkeys(["b0", "gamma", "beta", "mean"], (width,))
        weights = shapes | {"variance": np.linspace(1, 2, width, dtype=np.float32)}
        if values:
            shapes["variance"] = (width,)
            weights = {key: values[key][tuple(map(slice, size))] for key, size in shapes.items()}
        text = NETWORK.replace("WIDTH", str(width))
        return write_model(text, weights | {"flat": np.array([-1, width * 16])}, name)

    return write


@pytest.fixture
def subnet(tmp_path, wring, write_recipe):
    def run(model, options, status=0):
        recipe = {"model": model, "output": "out", "steps": [{"subnet": options}]}
        done = wring("run", write_recipe(recipe | {"default_gate": False}), status=status)
        return done.stderr if status else tmp_path / "out" / "model.onnx"

    return run


def assert_same(written, expected):
    onnx.checker.check_model(written, full_check=True)
    weights, wanted = constants_of(written), constants_of(expected)
    for name in wanted.keys() - {"flat"}:
        np.testing.assert_array_equal(weights[name], wanted[name], name)
    inputs = {"x": normal(2, 3, 4, 4)}
    outputs = (onnxruntime.InferenceSession(path).run(None, inputs) for path in (written, expected))
    np.testing.assert_allclose(*outputs, atol=1e-6)


@pytest.mark.parametrize(
    "weights",
    [
        {"w0": {"output": 0.65}, "hidden": {"output": 0.5}},
        {"depthwise": {"input": 0.65}, "w4": {"input": 0.5}},
        {"w0": 0.65, "w2": [0.65, 0.65], "w4": [None, 0.5]},
        {"*": {"output": 0.65}, "w3": {"output": 0.5}, "head": {"output": 1}},
    ],
)
def test_coupled_tensors_and_shape_constants_follow(network, subnet, weights):
    model = network("model.onnx", 12, 10)
    written = subnet(model, {"weights": weights})
    assert_same(written, network("expected.onnx", 7, 5, constants_of(model)))
    (step,) = json.loads((written.parent / "report.json").read_text())["steps"]
    assert {"weight": "w3", "before": [192, 10], "after": [112, 5]} in step["tables"]["weights"]


@pytest.mark.parametrize("kind", ["onnx", "npz"])
def test_sizes_come_from_the_model_and_values_from_the_supernet(network, subnet, tmp_path, kind):
    values = constants_of(network("super.onnx", 16, 12))
    np.savez(tmp_path / "super.npz", **values)
    options = {"weights": {"w0": 0.5}, "supernet": f"super.{kind}"}
    written = subnet(network("model.onnx", 12, 10), options)
    assert_same(written, network("expected.onnx", 6, 10, values))


def test_weights_that_the_supernet_lacks_are_reported(network, subnet, tmp_path):
    np.savez(tmp_path / "some.npz", w4=np.ones((5, 10)))
    written = subnet(network("model.onnx", 12, 10), {"supernet": "some.npz"})
    (step,) = json.loads((written.parent / "report.json").read_text())["steps"]
    assert (constants_of(written)["w4"] == 1).all()
    assert len(step["tables"]["not_in_supernet"]) == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"w0": 0.5, "w2": 0.75}}, "those channels are tied"),
        ({"weights": {"w0": 0.5, "w2": [0.5, None]}}, "those channels are tied"),
        ({"weights": {"w4": 0.5}}, "must stay whole"),
        ({"weights": {"w0": {"input": 0.5}}}, "the input of 'w0' cannot be cut"),
        ({"weights": {"w0": [1, 0.7]}}, "keep this axis whole"),
        ({"weights": {"w3": {"input": 0.3}}}, "would split a unit"),
        ({"weights": {"w0": 0.01}}, "leaves nothing"),
        ({"weights": {"hiden": 0.5}}, "did you mean 'hidden'"),
        ({"weights": {"w0": {"ouput": 0.5}}}, "did you mean 'output'"),
        ({"weights": {"w0": [1, 1, 1]}}, "a list for axes 0 and 1"),
        ({"supernet": "small.onnx"}, "needs floats of at least [12, 3, 1, 1]"),
        ({"supernet": "absent.onnx"}, "absent.onnx"),
        ({}, "say what to keep"),
    ],
)
def test_an_inconsistent_request_is_refused(network, subnet, options, message):
    network("small.onnx", 4, 10)
    assert message in subnet(network("model.onnx", 12, 10), options, status=2)


def test_a_half_precision_model_takes_no_supernet(write_model, subnet, tmp_path):
    weights = {"w": normal(6, 4).astype(np.float16)}
    model = write_model("g (float16[N, 6] x) => (float16[N, 4] y) { y = MatMul(x, w) }", weights)
    np.savez(tmp_path / "supernet.npz", **weights)
    assert "export it as float32" in subnet(model, {"supernet": "supernet.npz"}, status=2)
