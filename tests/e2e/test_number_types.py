"""fp8, int16 and NVFP4 in ONNX."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from quantized import normal, run_model, sqnr

FP8, FP4 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


class TRT_FP4DynamicQuantize(OpRun):
    """From TensorRT's description of dynamic double quantization."""

    op_domain = "trt"

    def _run(self, x, scale, axis, block_size, scale_type):
        assert (axis, block_size, scale_type) == (-1, 16, onnx.TensorProto.FLOAT8E4M3FN)
        blocks = x.reshape(*x.shape[:-1], -1, 16) / scale
        scales = np.minimum(abs(blocks).max(-1, keepdims=True) / np.float32(6), 448).astype(FP8)
        scales[scales == 0] = 1
        codes = np.clip(blocks / scales.astype(np.float32), -6, 6).astype(FP4)
        return codes.reshape(x.shape), scales[..., 0]


def by_reference(path, inputs):
    return ReferenceEvaluator(onnx.load(path), new_ops=[TRT_FP4DynamicQuantize]).run(None, inputs)[
        0
    ]


@pytest.fixture
def predict(wring, tmp_path):
    def run(path, inputs):
        np.savez(tmp_path / "inputs.npz", **inputs)
        wring("predict", path, "inputs.npz", "outputs.npz")
        return np.load(tmp_path / "outputs.npz")["y"]

    return run


@pytest.fixture
def products(write_model):
    """The last layer's inputs are no whole number of NVFP4's blocks."""
    model = write_model(
        """products (float[N, 64] x) => (float[N, 10] y) {
            [first] a = MatMul(x, w1)
            b = Relu(a)
            [second] c = Gemm<transB = 1>(b, w2, b2)
            d = Relu(c)
            [ragged] y = Gemm<transB = 1>(d, w3)
        }""",
        {"w1": (64, 48), "w2": (24, 48), "b2": (24,), "w3": (10, 24)},
    )
    return model, {"x": normal(64, 64)}


@pytest.mark.parametrize("dtype", [FP8, FP4])
def test_every_bfloat16_rounds_as_in_ml_dtypes(write_model, predict, dtype):
    number = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = write_model(
        f"""rounding (float[N] x) => (float[N] y) {{
            codes = QuantizeLinear<output_dtype = {number}>(x, one)
            y = DequantizeLinear(codes, one)
        }}""",
        {"one": np.array(1, np.float32)},
        opset=23,
    )
    x = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
    largest, found = float(ml_dtypes.finfo(dtype).max), predict(model, {"x": x})
    with np.errstate(invalid="ignore"):
        expected = np.clip(x, -largest, largest).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("name", "dtype", "opset", "least"), [("fp8", FP8, 19, 22), ("int16", np.uint16, 21, 40)]
)
def test_onnx_runtime_gives_what_wring_evaluated(
    quantize, resnet, predict, name, dtype, opset, least
):
    result = quantize(*resnet, {"type": name})
    assert result.model.opset_import[0].version == opset
    quantizers = result.of_type("QuantizeLinear")
    assert {result.constants[node.input[2]].dtype for node in quantizers} == {np.dtype(dtype)}
    assert result.sqnr() > least
    assert (
        sqnr(run_model(result.path, result.inputs)[0], predict(result.path, result.inputs))
        > least + 15
    )
    assert result.sqnr({"x": 1.5 * normal(32, 3, 16, 16, seed=1)}) > least


def test_fp8_for_tensorrt_has_pairs_and_no_zero_points(quantize, resnet):
    result = quantize(*resnet, {"type": "FP8"}, target="tensorrt")
    for layer in ("stem", "depthwise", "head"):
        for position in (0, 1):
            zero = result.zero_point(layer, position)
            assert zero.dtype == FP8 and not zero.any()
            assert (
                result.producers[result.quantizer(layer, position).input[0]].op_type
                == "QuantizeLinear"
            )
    assert not result.of_type("Sum")
    assert result.sqnr(optimize=False) > 22


def test_nvfp4_is_dequantized_twice(quantize, products, predict):
    model, inputs = products
    result = quantize(model, inputs, {"type": "nvfp4"}, target="tensorrt")
    assert len(result.of_type("TRT_FP4DynamicQuantize")) == 2
    for layer, axis, shape in (("first", 0, (4, 48)), ("second", 1, (24, 3))):
        scales = result.constants[result.producers[result.quantizer(layer, 1).input[1]].input[0]]
        assert (result.codes(layer).dtype, result.axis(layer)) == (FP4, axis)
        assert (scales.dtype, scales.shape) == (FP8, shape)
    assert result.zero_point("ragged", 1).dtype == FP8
    outputs = by_reference(result.path, inputs)
    assert sqnr(outputs, predict(result.path, inputs)) > 40
    assert sqnr(run_model(model, inputs)[0], outputs) > 12


@pytest.mark.parametrize("target", ["onnxruntime", "arm"])
def test_onnx_runtime_does_not_round_int16_again(quantize, products, target):
    model, inputs = products
    inputs["x"][:, 0] *= 300
    result = quantize(model, inputs, {"type": "int16"}, target=target)
    assert result.count("MatMulNBits") == 0
    assert result.sqnr() == pytest.approx(result.sqnr(optimize=False), abs=0.1)


def test_layers_that_share_an_input_share_its_type(quantize, write_model):
    model = write_model(
        """fork (float[N, 32] x) => (float[N, 8] y) {
            [left] a = MatMul(x, w1)
            [right] b = MatMul(x, w2)
            y = Add(a, b)
        }""",
        {"w1": (32, 8), "w2": (32, 8)},
    )
    inputs, options = {"x": normal(16, 32)}, {"overrides": [{"match": "right", "type": "fp8"}]}
    assert "cannot be both int8 and fp8" in quantize(model, inputs, options, status=2)
    result = quantize(model, inputs, options | {"type": "nvfp4"}, target="tensorrt")
    assert {result.zero_point("left", position).dtype for position in (0, 1)} == {np.dtype(FP8)}


def test_an_override_gives_a_layer_its_own_type(quantize, resnet):
    result = quantize(
        *resnet, {"calibrator": "mse", "overrides": [{"match": "head", "type": "int16"}]}
    )
    assert result.zero_point("head", 0).dtype == np.uint16
    assert result.zero_point("stem", 0).dtype == np.uint8
    assert result.sqnr() > 25


@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_weights_alone_in_fp8(quantize, products, rounding):
    result = quantize(
        *products, steps=[{"quantize_weights": {"type": "fp8", "rounding": rounding}}]
    )
    assert result.codes("first").dtype == FP8 and not result.of_type("QuantizeLinear")
    assert result.sqnr() > 25


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_training_improves_small_floats(train, products, name):
    model, _ = products
    x = normal(512, 64)
    labels = run_model(model, {"x": x})[0] / 2
    before = [{"quantize": {"type": name}}]
    options = {"epochs": 6, "loss": "mse", "optimizer": "adam", "learning_rate": 3e-3}
    trained = train(
        model,
        {"x": x, "labels": labels},
        options,
        before=before,
        target="tensorrt",
        split={"batch_size": 32},
    )
    assert sqnr(labels, by_reference(trained.model, {"x": x})) > 8  # it starts at 0


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ({"type": "nvfp4"}, "onnxruntime", "onnxruntime has no type 'nvfp4'"),
        ({"type": "int16"}, "tensorrt", "tensorrt has no type 'int16'"),
        (
            {"type": "fp8", "activations": "dynamic"},
            "onnxruntime",
            "this `activations` does not go",
        ),
        ({"type": "fp8", "weight_bits": 4}, "onnxruntime", "this `weight_bits` does not go"),
        ({"type": "fp8", "max_drop": 1}, "onnxruntime", "does not go with `type: fp8`"),
        ({"type": "nvfp4", "rounding": "gptq"}, "tensorrt", "this `rounding` does not go"),
        ({"kv_cache": "fp8"}, "onnxruntime", "set `format: safetensors`"),
    ],
)
def test_what_does_not_fit_a_type_is_refused(quantize, products, options, target, message):
    assert message in quantize(*products, options, target=target, status=2)
