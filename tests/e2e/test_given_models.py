"""`quantize` and `quantize_weights` take any floating type, and partly quantized models."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from quantized import normal, run_model, sqnr

STEPS = ["quantize", "quantize_weights"]
TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "double": np.float64}


def perceptron(write_model, name):
    shapes = {"w1": (64, 64), "b1": (64,), "w2": (32, 64), "b2": (32,)}
    return write_model(
        f"""m ({name}[N, 64] x) => ({name}[N, 32] y) {{
            [first] a = MatMul(x, w1)
            b = Add(a, b1)
            c = Relu(b)
            [second] y = Gemm<transB = 1>(c, w2, b2)
        }}""",
        {
            weight: (normal(*shape, seed=seed) / 8).astype(TYPES[name])
            for seed, (weight, shape) in enumerate(shapes.items())
        },
    )


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("name", TYPES)
def test_any_floating_type_is_quantized_and_kept_at_the_ends(quantize, write_model, name, step):
    model, x = perceptron(write_model, name), normal(64, 64, seed=9)
    result = quantize(model, {"x": x}, steps=[{step: {}}])
    assert [layer["compressed"] for layer in result.layers.values()] == [True, True]
    assert result.path.stat().st_size < (0.2 if name == "double" else 0.75) * model.stat().st_size
    original = onnx.load(model)
    assert result.model.graph.input == original.graph.input
    assert result.model.graph.output == original.graph.output

    inputs = {"x": x.astype(TYPES[name])}
    (expected,) = ReferenceEvaluator(original).run(None, inputs)
    if name == "bfloat16":  # which ONNX Runtime cannot be given from NumPy
        (got,) = ReferenceEvaluator(onnx.version_converter.convert_version(result.model, 21)).run(
            None, inputs
        )
    else:
        (got,) = run_model(result.path, inputs)
    assert sqnr(expected.astype(np.float64), got.astype(np.float64)) > 28


@pytest.mark.parametrize("step", STEPS)
def test_what_needs_double_precision_keeps_it(quantize, write_model, step):
    model = write_model(
        """m (double[N, 64] x) => (double[N, 64] y) {
            near = Sub(x, origin)
            [first] a = MatMul(near, w)
            [second] y = MatMul(a, v)
        }""",
        {"origin": np.array(1e12)}
        | {name: normal(64, 64, seed=seed).astype(np.float64) for seed, name in enumerate("wv")},
    )
    x = normal(32, 64, seed=2).astype(np.float64) + 1e12
    result = quantize(model, {"x": x}, steps=[{step: {"exclude": ["second"]}}])
    assert result.layers["first"]["compressed"]
    assert result.constants[result.nodes["second"].input[1]].dtype == np.float64
    assert result.sqnr() > 28


CODES = np.random.default_rng(3).integers(-64, 65, (64, 64)).astype(np.int8)
GIVEN = {"codes": CODES, "step": np.float32(0.004), "zero": np.int8(0)}


@pytest.mark.parametrize("step", STEPS)
def test_the_rest_of_a_partly_quantized_model_is_quantized(quantize, write_model, step):
    model = write_model(
        """m (float[N, 64] x) => (float[N, 256] y) {
            w = DequantizeLinear(codes, step, zero)
            [given] a = MatMul(x, w)
            b = Relu(a)
            [rest] y = MatMul(b, v)
        }""",
        GIVEN | {"v": (64, 256)},
    )
    result = quantize(model, {"x": normal(128, 64)}, steps=[{step: {}}])
    assert result.layers["given"]["detail"] == "it is already quantized"
    np.testing.assert_array_equal(result.codes("given"), CODES)
    assert result.codes("rest").dtype == np.int8
    assert result.path.stat().st_size < 0.4 * model.stat().st_size
    assert result.sqnr({"x": normal(32, 64, seed=1)}) > 28


@pytest.mark.parametrize("step", STEPS)
def test_an_activation_keeps_the_grid_that_it_came_with(quantize, write_model, step):
    model = write_model(
        """m (float[N, 64] x) => (float[N, 64] y) {
            q = QuantizeLinear(x, coarse, middle)
            d = DequantizeLinear(q, coarse, middle)
            w = DequantizeLinear(codes, step, zero)
            [given] a = MatMul(d, w)
            [rest] b = MatMul(d, v)
            y = Add(a, b)
        }""",
        GIVEN | {"v": (64, 64), "coarse": np.float32(0.03), "middle": np.uint8(120)},
    )
    result = quantize(model, {"x": normal(128, 64)}, steps=[{step: {}}])
    assert len(result.of_type("QuantizeLinear")) == 1
    assert (result.scale("given", 0), result.zero_point("given", 0)) == (np.float32(0.03), 120)
    # Weights alone span all eight bits, and would saturate an integer product.
    assert result.integer_products == (2 if step == "quantize" else 1)
    assert result.sqnr() > 35


@pytest.mark.parametrize("step", STEPS)
def test_a_model_with_nothing_left_is_refused(quantize, write_model, step):
    done = quantize(perceptron(write_model, "float16"), {"x": normal(8, 64)})
    message = quantize(done.path, done.inputs, steps=[{step: {}}], status=2)
    assert "is already quantized" in message
