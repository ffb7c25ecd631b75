"""Each rule that a target's runtime lays down, checked on the written file."""

import numpy as np
import pytest
from onnx import TensorProto
from quantized import graphs, normal, run_model, sqnr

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


def assert_tensorrt_takes_the_codes(result):
    """The rules of its Dequantize operator, of its ONNX parser, and of its builder."""
    stored = {each.name: each for graph in graphs(result.model.graph) for each in graph.initializer}
    lawful = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.INT64)
    coded = {name: each for name, each in stored.items() if each.data_type not in lawful}
    assert coded
    for name, codes in coded.items():
        (reader,) = readers(result, name)
        assert reader.op_type == "DequantizeLinear" and list(reader.input[2:]) == []
        scale = result.constants[reader.input[1]]
        attributes = {each.name: each.i for each in reader.attribute}
        if codes.data_type == TensorProto.INT4:
            assert attributes["block_size"] in (64, 128) and scale.ndim == 2
            assert scale.size * attributes["block_size"] == np.prod(codes.dims)
        else:
            assert codes.data_type == TensorProto.INT8
            assert "block_size" not in attributes and scale.ndim <= 1


@pytest.fixture
def assorted(write_model):
    """A convolution, and products of whole, shared and ragged blocks."""
    model = write_model(
        """g (float[N, 64, 3, 3] x) => (float[N, 5] y) {
            [conv] a = Conv(x, w1)
            b = Flatten(a)
            [first] c = Gemm<transB = 1>(b, w2)
            d = Tanh(c)
            [again] e = Gemm<transB = 1>(d, w2)
            [whole] f = MatMul(e, w3)
            [ragged] y = MatMul(f, w4)
        }""",
        {"w1": (128, 64, 3, 3), "w2": (128, 128), "w3": (128, 75), "w4": (75, 5)},
    )
    return model, {"x": normal(64, 64, 3, 3)}


@pytest.mark.parametrize(
    ("options", "spared"),
    [
        ({}, {}),
        ({"bits": 4}, {"conv": "only in matrix products", "ragged": "64 does not divide its 75"}),
        (
            {
                "bits": 4,
                "block": 128,
                "rounding": "gptq",
                "overrides": [{"match": "conv", "bits": 8}],
            },
            {"ragged": "128 does not divide its 75"},
        ),
    ],
)
def test_weights_alone_for_tensorrt(quantize, assorted, options, spared):
    result = quantize(*assorted, steps=[{"quantize_weights": options}], target="tensorrt")
    assert_tensorrt_takes_the_codes(result)
    for name, layer in result.layers.items():
        assert bool(result.quantizer(name, 1)) == (name not in spared)
        assert spared.get(name, "-bit symmetric weights") in layer["detail"]
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.1)
    assert result.sqnr(optimize=False) > 12


@pytest.mark.parametrize("target", ["openvino", "onednn"])
def test_openvino_gets_only_whole_blocks(quantize, assorted, target):
    result = quantize(*assorted, steps=[{"quantize_weights": {"bits": 4}}], target=target)
    assert [name for name in result.layers if not result.quantizer(name, 1)] == ["ragged"]
    assert f"{target} takes only whole blocks" in result.layers["ragged"]["detail"]


@pytest.fixture
def tied(write_model):
    """A table with every kind of reader: lookups, one in a branch, Size and a projection."""
    model = write_model(
        """g (int64[N, 3] ids) => (float[N, 3, 80] y) {
            a = Gather(table, ids)
            b = Gather(table, first)
            size = Size(table)
            is_large = Greater(size, first)
            c = If(is_large) <
                then_branch = p () => (float[N, 3, 32] t) { t = Gather(table, ids) },
                else_branch = q () => (float[N, 3, 32] f) { f = Neg(a) }>
            d = Sum(a, b, c)
            turned = Transpose(table)
            y = MatMul(d, turned)
        }""",
        {"table": (80, 32), "first": np.array(1)},
    )
    return model, {"ids": np.random.default_rng(0).integers(0, 80, (16, 3))}


@pytest.mark.parametrize("options", [{}, {"scale": "table"}, {"storage": "external"}])
def test_tables_for_tensorrt(quantize, tied, options):
    steps = [{"quantize_embeddings": options}]
    result, usual = (quantize(*tied, steps=steps, target=name) for name in ("tensorrt", TARGETS[0]))
    assert_tensorrt_takes_the_codes(result)
    assert [value.dtype for value in result.constants.values() if value.size > 80] == [np.int8]
    outputs = [run_model(each.path, tied[1], optimize=False)[0] for each in (result, usual)]
    assert sqnr(*outputs) > 120
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.1)


@pytest.mark.parametrize("target", ["tensorrt", "paddle-tensorrt"])
@pytest.mark.parametrize(
    ("step", "options", "rule"),
    [
        ("weights", {"bits": 4, "block": 32}, "4-bit weights only with a `block` of 64 or 128"),
        ("weights", {"bits": 4, "block": 0}, "4-bit weights only with a `block` of 64 or 128"),
        ("weights", {"block": 64}, "8-bit weights only with a `block` of 0"),
        ("weights", {"overrides": [{"match": "y", "block": 64}]}, "8-bit weights only"),
        ("embeddings", {"bits": 4}, "no table of uint8"),
        ("embeddings", {"bits": 16}, "no table of int16"),
        ("embeddings", {"method": "log"}, "no table of uint8"),
    ],
)
def test_check_refuses_a_format_that_tensorrt_lacks(
    wring, write_recipe, tied, target, step, options, rule
):
    recipe = {"model": tied[0], "target": target, "steps": [{f"quantize_{step}": options}]}
    assert f"{target} takes {rule}" in wring("check", write_recipe(recipe), status=2).stderr
