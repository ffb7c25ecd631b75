"""Each rule that a target's runtime lays down, checked on the written file."""

import numpy as np
import pytest
from quantized import normal

TARGETS = ["onnxruntime", "onnxruntime-vnni", "tensorrt", "openvino", "onednn", "arm"]
CONVOLUTIONS = ["stem", "/block/conv1", "/block/conv2", "depthwise", "pointwise"]
LAYERS = [*CONVOLUTIONS, "head"]


def readers(result, tensor):
    return [node for node in result.nodes.values() if tensor in node.input]


def output_is_quantized(result, layer):
    (reader,) = readers(result, result.nodes[layer].output[0])
    if reader.op_type in ("Relu", "Clip"):
        return {node.op_type for node in readers(result, reader.output[0])} == {"QuantizeLinear"}
    return reader.op_type == "QuantizeLinear"


@pytest.mark.parametrize("target", TARGETS)
def test_rules_that_every_runtime_shares(quantize, resnet, target):
    result = quantize(*resnet, target=target)
    assert [(entry.domain, entry.version) for entry in result.model.opset_import] == [("", 17)]
    for layer in LAYERS:
        assert result.scale(layer, 0).shape == ()
        assert result.axis(layer) == 0
        assert result.zero_point(layer, 1).dtype == np.int8
        assert not result.zero_point(layer, 1).any()
    assert result.sqnr(precise=True) > 30
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.5)


def test_tensorrt(quantize, resnet):
    result = quantize(*resnet, target="tensorrt")
    for node in result.of_type("QuantizeLinear") + result.of_type("DequantizeLinear"):
        zero_point = result.constants[node.input[2]]
        assert zero_point.dtype == np.int8 and not zero_point.any()
    for layer in LAYERS:
        weights = result.producers[result.quantizer(layer, 1).input[0]]
        assert weights.op_type == "QuantizeLinear"
        assert result.constants[weights.input[0]].dtype == np.float32
        assert result.constants[result.nodes[layer].input[2]].dtype == np.float32
    assert not output_is_quantized(result, "/block/conv2")
    assert not output_is_quantized(result, "pointwise")
    assert not result.quantizer("residual", 0) and result.quantizer("residual", 1)


@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"activations": "asymmetric"}])
def test_tensorrt_refuses_what_it_cannot_build(quantize, resnet, options):
    assert "tensorrt takes" in quantize(*resnet, options, target="tensorrt", status=2)


@pytest.mark.parametrize("target", ["openvino", "onednn"])
def test_x86_libraries_get_unsigned_data_and_weights_that_cannot_saturate(quantize, resnet, target):
    result = quantize(*resnet, target=target)
    for layer in LAYERS:
        assert result.zero_point(layer, 0).dtype == np.uint8
        assert np.abs(result.codes(layer)).max() == 63
    assert output_is_quantized(result, "/block/conv2") == (target == "onednn")


def test_arm(quantize, resnet):
    result = quantize(*resnet, target="arm")
    for layer in LAYERS:
        assert result.zero_point(layer, 0).dtype == np.int8
        assert np.abs(result.codes(layer)).max() == 127
        assert result.codes(layer, 2).dtype == np.int32
        product = result.scale(layer, 0) * result.scale(layer, 1)
        np.testing.assert_array_equal(result.scale(layer, 2), product)
    assert all(output_is_quantized(result, layer) for layer in CONVOLUTIONS)
    assert result.scale("pool", 0) == result.scale("/block/conv1", 0)


@pytest.mark.parametrize(
    ("target", "scales"), [("onnxruntime", None), ("tensorrt", 1), ("arm", 1), ("openvino", 6)]
)
def test_transposed_convolutions(quantize, write_model, target, scales):
    model = write_model(
        """g (float[N, 4, 5, 5] x) => (float[N, 6, 10, 10] y) {
            a = Conv(x, w1)
            [up] y = ConvTranspose<strides = [2, 2]>(a, w2, b2)
        }""",
        {"w1": (4, 4, 1, 1), "w2": (4, 6, 2, 2), "b2": (6,)},
    )
    result = quantize(model, {"x": normal(16, 4, 5, 5)}, target=target)
    assert (result.quantizer("up", 1) and result.scale("up", 1).size) == scales
    assert result.sqnr(precise=True) > 28
