"""The keys of the quantize step, checked on the written file and in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from quantized import normal, run_model

CALIBRATORS = ["kl", "hist", "avg", "mse", "emd", "ptf", "abs_max", "min_max"]
LAYERS = ["stem", "/block/conv1", "/block/conv2", "depthwise", "pointwise", "head"]


def quantized_layers(result):
    return [name for name in LAYERS if result.quantizer(name, 1)]


def test_default_fuses_and_reports_what_the_runtime_computes(quantize, resnet):
    result = quantize(*resnet, ranks=2)
    assert result.count("QLinearConv") == 5
    assert result.float_convolutions == 0
    assert (result.count("QLinearAdd"), result.count("QGemm")) == (1, 1)
    assert result.count("Relu", "Clip", "BatchNormalization") == 0
    assert result.sqnr() > 35
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.5)
    original = onnx.load(result.original).graph
    assert result.model.graph.input == original.input
    assert result.model.graph.output == original.output


@pytest.mark.parametrize("calibrator", CALIBRATORS)
def test_rank_count_never_changes_the_bytes(quantize, resnet, calibrator):
    model, inputs = resnet
    images = inputs["x"][:14].copy()
    images[9] *= 20
    options = {"calibrator": calibrator}
    # Five batches: fewer than seven ranks, and a short one at the end.
    results = [
        quantize(model, {"x": images}, options, ranks=ranks, split={"batch_size": 3})
        for ranks in (1, 2, 3, 7)
    ]
    assert len({result.path.read_bytes() for result in results}) == 1
    assert len({result.report["sqnr_db"] for result in results}) == 1


def test_calibrators_differ_and_each_gives_a_sound_model(quantize, resnet):
    results = [quantize(*resnet, {"calibrator": name}) for name in CALIBRATORS]
    assert min(result.sqnr() for result in results) > 30
    assert len({result.path.read_bytes() for result in results}) >= 7


@pytest.mark.parametrize("bits", range(2, 9))
def test_weight_bits(quantize, resnet, bits):
    result = quantize(*resnet, {"weight_bits": bits}, target="onnxruntime-vnni")
    source = result.quantizer("/block/conv1", 1).input[0]
    if bits <= 4:
        source = result.producers[source].input[0]
    codes = result.constants[source]
    assert codes.dtype.name == ("int4" if bits <= 4 else "int8")
    assert np.abs(codes.astype(int)).max() == 2 ** (bits - 1) - 1
    assert result.count("QLinearConv") == 5
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(precise=True), abs=0.5)


@pytest.mark.parametrize("symmetry", ["asymmetric", "symmetric"])
@pytest.mark.parametrize("bits", [2, 4, 7, 8])
def test_activation_bits(quantize, write_model, bits, symmetry):
    model = write_model(
        "g (float[N, 1] x) => (float[N, 1] y) { [layer] y = MatMul(x, w) }",
        {"w": np.ones((1, 1), np.float32)},
    )
    x = np.linspace(-1, 3, 2000, dtype=np.float32)[:, None]
    options = {"activation_bits": bits, "activations": symmetry, "calibrator": "min_max"}
    result = quantize(model, {"x": x}, options)
    assert len(np.unique(run_model(result.path, {"x": x * 100 - 100})[0])) <= 2**bits
    assert len(np.unique(run_model(result.path, {"x": x * 4 - 4})[0])) == 2**bits
    middle = 2 ** (bits - 1)
    assert result.zero_point("layer", 0) == (middle if symmetry == "symmetric" else middle // 2)


def test_narrow_activations_still_fuse(quantize, resnet):
    result = quantize(*resnet, {"activation_bits": 4})
    assert result.count("QLinearConv") == 5
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.5)


def test_per_tensor_weights(quantize, resnet):
    assert quantize(*resnet).scale("stem", 1).shape == (16,)
    result = quantize(*resnet, {"per_channel": False})
    assert {result.scale(name, 1).shape for name in LAYERS} == {()}
    assert result.sqnr() > 28


def test_clipping_weights_lowers_their_error(quantize, resnet):
    def error(clip):
        result = quantize(*resnet, {"weight_bits": 5, "clip_weights": clip})
        weights = next(t for t in onnx.load(result.original).graph.initializer if t.name == "w1")
        rounded = (
            result.codes("/block/conv1") * result.scale("/block/conv1", 1)[:, None, None, None]
        )
        return np.sum((rounded - onnx.numpy_helper.to_array(weights)) ** 2)

    assert error(True) < 0.97 * error(False)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        ("y = Conv<group = 2>(x, w, b)", {"x": (64, 8, 5, 5), "w": (6, 4, 3, 3), "b": (6,)}),
        ("y = Conv<pads = [2, 2, 2, 2]>(x, w)", {"x": (64, 8, 2, 4), "w": (6, 8, 5, 5)}),
        ("y = Gemm(x, w)", {"x": (64, 32), "w": (32, 6)}),
        ("m = MatMul(x, w)\n y = Add(b, m)", {"x": (64, 3, 32), "w": (32, 6), "b": (6,)}),
    ],
)
def test_bias_correction_restores_each_channel_mean(quantize, write_model, layer, shapes):
    x = normal(*shapes["x"]) + 4
    axes = ", ".join("?" * x.ndim)
    weights = {name: shape for name, shape in shapes.items() if name != "x"}
    model = write_model(f"g (float[{axes}] x) => (float[{axes}] y) {{ {layer} }}", weights)

    def shift(correct):
        result = quantize(model, {"x": x}, {"weight_bits": 3, "bias_correction": correct})
        error = run_model(result.path, {"x": x})[0] - run_model(model, {"x": x})[0]
        return np.abs(np.moveaxis(error, 1 if x.ndim == 4 else -1, 0).reshape(6, -1).mean(1)).max()

    assert shift(True) < 0.05 * shift(False)


@pytest.mark.parametrize(
    ("options", "expected", "reason"),
    [
        ({"ops": ["Conv"]}, [*LAYERS[:3], "pointwise"], "Gemm is not among"),
        ({"ops": ["DepthwiseConv"]}, ["depthwise"], "Gemm is not among"),
        ({"exclude": ["/block/*", "head"]}, ["stem", "depthwise", "pointwise"], "by 'head'"),
        ({"exclude_after": "a4"}, LAYERS[:3], "after 'a4'"),
        ({"exclude_after": "s0"}, ["stem"], "after 's0'"),
    ],
)
def test_selecting_layers(quantize, resnet, options, expected, reason):
    result = quantize(*resnet, options)
    assert quantized_layers(result) == expected
    assert reason in result.layers["head"]["detail"]
    assert result.count("QLinearConv") == len(expected)


@pytest.mark.parametrize("layer", ["/block/conv1", "/block/conv2", "depthwise"])
def test_the_runtime_leaves_an_excluded_layer_float(quantize, resnet, layer):
    result = quantize(*resnet, {"exclude": layer})
    assert (result.count("QLinearConv"), result.float_convolutions) == (4, 1)
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.5)


def test_the_last_override_decides(quantize, resnet):
    overrides = [
        {"match": "/block/*", "weight_bits": 5, "per_channel": False},
        {"match": ["*conv2"], "weight_bits": 6, "activation_bits": 6},
    ]
    result = quantize(*resnet, {"overrides": overrides})
    assert [np.abs(result.codes(name)).max() for name in LAYERS[:4]] == [64, 15, 31, 127]
    assert [result.scale(name, 1).size for name in LAYERS[1:3]] == [1, 16]
    assert [node.input[0] for node in result.of_type("Clip") if "codes" in node.input[0]] == [
        "a1/codes"
    ]


def test_scales_given_by_the_user(quantize, resnet):
    scales = {
        "x": {"scale": 0.03125, "zero_point": 120},
        "a1": 0.0625,
        "p": {"min": 0, "max": 5.1},
        "w5": [0.01] * 9 + [0.02],
    }
    result = quantize(*resnet, {"scales": scales})
    assert (result.scale("stem", 0), result.zero_point("stem", 0)) == (0.03125, 120)
    assert (result.scale("/block/conv2", 0), result.zero_point("/block/conv2", 0)) == (0.0625, 0)
    assert result.scale("pool", 0) == result.scale("/block/conv1", 0) == pytest.approx(0.02)
    np.testing.assert_allclose(result.scale("head", 1), scales["w5"])


def test_tied_tensors_share_the_wider_scale(quantize, resnet):
    apart = [quantize(*resnet).scale(name, 0) for name in ("/block/conv2", "depthwise")]
    assert apart[0] != apart[1]
    result = quantize(*resnet, {"tie": [["a1", "a4"]]})
    assert result.scale("/block/conv2", 0) == result.scale("depthwise", 0) == max(apart)


def test_full_mode_covers_pooling_and_element_wise_operators(quantize, write_model):
    model = write_model(
        """g (float[N, 4, 8, 8] x) => (float[N, 4, 1, 1] y) {
            a = Conv(x, w1)
            gate = Sigmoid(a)
            b = Mul(a, gate)
            c = LeakyRelu(b)
            d = AveragePool<kernel_shape = [2, 2]>(c)
            e = Add(d, shift)
            f = Concat<axis = 1>(d, e)
            g = GlobalAveragePool(f)
            y = Conv(g, w2)
        }""",
        {"w1": (8, 4, 1, 1), "w2": (4, 16, 1, 1), "shift": (8, 1, 1)},
    )
    inputs = {"x": normal(16, 4, 8, 8)}
    ops = ["Sigmoid", "Mul", "LeakyRelu", "AveragePool", "Add", "Concat", "GlobalAveragePool"]
    kernels = [f"QLinear{op}" for op in ops]
    assert quantize(model, inputs).count(*kernels) == 0
    # The Sigmoid and the Mul then stand between quantizers.
    some = quantize(model, inputs, {"ops": ["Conv", "LeakyRelu"]})
    assert [some.count(kernel) for kernel in kernels] == [1, 1, 1, 0, 0, 0, 0]
    result = quantize(model, inputs, {"full": True})
    assert [result.count(kernel) for kernel in kernels] == [1] * len(ops)
    assert result.sqnr() > 30


def test_full_mode_adds_a_products_bias_in_integers(quantize, write_model):
    model = write_model(
        """g (float[N, 3, 8] x) => (float[N, 3, 8] y) {
            a = MatMul(x, w)
            biased = Add(a, b)
            y = MatMul(biased, w)
        }""",
        {"w": (8, 8), "b": (8,)},
    )
    assert quantize(model, {"x": normal(16, 3, 8)}, {"full": True}).count("QLinearAdd") == 1


def test_a_second_step_quantizes_only_what_the_first_left(quantize, resnet):
    steps = [{"quantize": {"exclude": "/block/*"}}, {"quantize": {"weight_bits": 6}}]
    result = quantize(*resnet, steps=steps)
    assert [np.abs(result.codes(name)).max() for name in LAYERS[:3]] == [64, 31, 31]
    assert result.count("QLinearConv") == 5
    sources = [result.producers.get(node.input[0]) for node in result.of_type("QuantizeLinear")]
    assert "DequantizeLinear" not in {node.op_type for node in sources if node}
    assert result.sqnr() > 30


def test_a_quantized_model_is_evaluated_but_never_quantized_again(quantize, resnet):
    model, inputs = quantize(*resnet).path, resnet[1]
    assert "already quantized" in quantize(model, inputs, status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibrator": "minmax"}, "did you mean 'min_max'"),
        ({"exclude": ["conv1"]}, "try '*conv1*'"),
        ({"exclude_after": "a44"}, "did you mean 'a4'"),
        ({"overrides": [{"match": "haed"}]}, "did you mean 'head'"),
        ({"overrides": [{"weight_bits": 4}]}, "match"),
        ({"ops": ["conv"]}, "did you mean 'Conv'"),
        ({"weight_bits": 9}, "weight_bits"),
        ({"percentile": 0.9999}, "such as 99.99"),
        ({"scales": {"a0": 0.1}}, "'a0' is not among the tensors"),
        ({"scales": {"x": 0}}, "scales.x"),
        ({"scales": {"x": {"scale": 1, "zero_point": -3}}}, "from 0 to 255"),
        ({"scales": {"w5": [1, 2]}}, "each of its 10 channels"),
        ({"scales": {"a1": 1, "a4": 2}, "tie": ["a1", "a4"]}, "give only one"),
        ({"tie": [["a1"]]}, "at least two"),
        ({"exclude": "*"}, "would quantize nothing"),
    ],
)
def test_mistakes_are_named_with_their_line(quantize, resnet, options, message):
    error = quantize(*resnet, options, status=2)
    assert message in error
    assert "recipe.yaml:" in error
