"""Models and data on which quantizers are known to go wrong."""

import numpy as np
import onnx
import pytest
from quantized import normal, run_model, sqnr


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def assert_scales_are_usable(result):
    scales = [result.constants[node.input[1]] for node in result.of_type("DequantizeLinear")]
    assert scales
    assert all(np.isfinite(scale).all() and (scale > 0).all() for scale in scales)


def test_shapes_that_change_from_batch_to_batch(quantize, write_model):
    model = write_model(
        "g (float[1, T, 8] x) => (float[1, T, 4] y) { y = MatMul(x, w) }", {"w": (8, 4)}
    )
    batches = [{"x": normal(1, length, 8, seed=length)} for length in (3, 5, 9)]
    result = quantize(model, batches, {"calibrator": "min_max"})
    assert result.tensors["x"]["observed_max"] == pytest.approx(max(b["x"].max() for b in batches))
    assert min(result.sqnr(batch) for batch in batches) > 30


@pytest.mark.parametrize("rows", [1, 4])
def test_a_fixed_batch_size(quantize, write_model, rows):
    def run(batch):
        text = f"g (float[{batch}, 8] x) => (float[{batch}, 4] y) {{ [fc] y = Gemm(x, w, b) }}"
        model = write_model(text, {"w": (8, 4), "b": (4,)}, name=f"batch{batch}.onnx")
        return quantize(model, {"x": normal(10, 8)}, {"calibrator": "avg"})

    fixed, free = run(rows), run("N")
    assert fixed.scale("fc", 0) == free.scale("fc", 0)
    assert fixed.report["sqnr_db"] == pytest.approx(free.report["sqnr_db"], abs=0.01)


@pytest.mark.parametrize("calibrator", ["kl", "hist", "avg", "mse", "emd", "ptf", "min_max"])
def test_dead_values(quantize, write_model, calibrator):
    weights = normal(4, 4, 1, 1)
    weights[1] = 0
    model = write_model(
        """g (float[N, 4, 3, 3] x) => (float[N, 4, 3, 3] a, float[N, 4, 3, 3] c, float[N, 0, 2] z) {
            a = Conv(x, w, b)
            never = Conv(a, w, very_negative)
            dead = Relu(never)
            c = Conv(dead, w, b)
            rows = Reshape(x, shape)
            empty = Slice(rows, zero, zero, one)
            [idle] z = MatMul(empty, v)
        }""",
        {"w": weights, "b": normal(4, seed=1), "very_negative": np.full(4, -1e3, np.float32)}
        | {"v": (9, 2), "shape": np.array([0, 4, 9]), "zero": np.array([0]), "one": np.array([1])},
    )
    result = quantize(model, {"x": normal(64, 4, 3, 3)}, {"calibrator": calibrator})
    assert_scales_are_usable(result)
    after_zero_filter = run_model(result.path, result.inputs)[0][:, 1]
    step = result.tensors["a"]["scale"]
    np.testing.assert_allclose(after_zero_filter, normal(4, seed=1)[1], atol=step / 2)
    assert result.sqnr(output=1) > 40
    assert "always empty" in result.layers["idle"]["detail"]


def test_nan_and_infinity_on_one_rank(quantize, write_model):
    model = write_model(
        "g (float[N, 4] x) => (float[N, 2] y) { logs = Log(x)\n y = Gemm(logs, w, b) }",
        {"w": (4, 2), "b": (2,)},
    )
    clean = np.exp(normal(6, 4))
    dirty = clean.copy()
    dirty[5, :2] = [0, -1]
    options = {"calibrator": "min_max"}
    result = quantize(model, {"x": dirty}, options, ranks=3, split={"batch_size": 2})
    assert result.tensors["logs"]["non_finite"] == 2
    assert result.tensors["logs"]["observed_min"] == pytest.approx(np.log(dirty[dirty > 0]).min())
    assert "'logs'" in result.log
    assert_scales_are_usable(result)
    assert result.sqnr({"x": clean[:5]}) > 30


@pytest.fixture
def attention(write_model):
    def make(masked):
        return write_model(
            """g (float[N, T, 8] x, int64[N, T] mask) => (float[N, T, 8] y) {
                [query] q = MatMul(x, wq)
                [key] k = MatMul(x, wk)
                kt = Transpose<perm = [0, 2, 1]>(k)
                [scores] s = MatMul(q, kt)
                keep = Cast<to = 9>(mask)
                row = Where(keep, zero, masked)
                bias = Unsqueeze(row, one)
                [add_mask] biased = Add(s, bias)
                p = Softmax(biased)
                [mix] m = MatMul(p, x)
                [out] y = MatMul(m, wo)
            }""",
            dict.fromkeys(["wq", "wk", "wo"], (8, 8))
            | {"zero": scalar(0), "masked": scalar(masked), "one": np.array([1])},
        )

    return make


@pytest.mark.parametrize("masked", [-1e4, -3.4e38, -np.inf])
def test_masked_scores_stay_float_and_padding_changes_nothing(quantize, attention, masked):
    model = attention(masked)
    mask = (np.arange(6) < np.array([[6], [2], [4], [3]] * 4)).astype(np.int64)
    x = normal(16, 6, 8)
    options = {"full": True, "attention": True}
    results = [
        quantize(
            model,
            {"x": np.where(mask[..., None], x, padding), "mask": mask},
            options,
            split={"mask": "mask"},
        )
        for padding in (np.float32(0), np.float32(50))
    ]
    result = results[0]
    assert result.path.read_bytes() == results[1].path.read_bytes()
    assert not {"s", "bias", "biased"} & set(result.tensors)
    assert "Softmax" in result.layers["add_mask"]["detail"]
    assert result.integer_products == 5
    assert result.sqnr() > 22


def test_attention_products_are_float_unless_asked_for(quantize, attention):
    result = quantize(attention(-1e4), {"x": normal(16, 6, 8), "mask": np.ones((16, 6), np.int64)})
    assert result.integer_products == 3
    assert "attention: true" in result.layers["scores"]["detail"]


def test_weights_behind_other_nodes(quantize, write_model):
    model = write_model(
        """g (float[N, 2] x) => (float[N, 2] y) {
            w1 = Cast<to = 1>(half)
            w2 = Transpose(square)
            w3 = Identity(square)
            w4 = Constant<value = float[2, 2] {1, 0.5, -0.25, 1}>()
            a = MatMul(x, w1)
            b = MatMul(a, w2)
            c = MatMul(b, w3)
            y = MatMul(c, w4)
        }""",
        {"half": np.array([[1, 0.3], [0, 1]], np.float16), "square": scalar([[1, 0.2], [-0.4, 1]])},
    )
    result = quantize(model, {"x": normal(64, 2)})
    assert result.integer_products == 4
    assert result.sqnr() > 30


def test_shared_weights_and_biases_and_taken_names(quantize, write_model):
    model = write_model(
        """g (float[N, 8] x) => (float[N, 4] "x/quantized", float[N, 4] "w/codes") {
            "x/scale" = Mul(x, ten)
            [small] "x/quantized" = Gemm(x, w, b)
            [large] "w/codes" = Gemm("x/scale", w, b)
        }""",
        {"w": (8, 4), "b": normal(4), "ten": scalar(10)},
    )
    result = quantize(model, {"x": normal(64, 8)}, {"bias_correction": False})
    assert min(result.sqnr(output=0), result.sqnr(output=1)) > 35
    assert result.quantizer("small", 1).input[0] == result.quantizer("large", 1).input[0]
    for layer in ("small", "large"):
        product = result.scale(layer, 0) * result.scale(layer, 1)
        np.testing.assert_array_equal(result.scale(layer, 2), product)


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize(
    ("group", "weights"), [(1, [[1e-7, 2e-7], [-1e-7, 1e-7]]), (2, [[1], [1e-12]])]
)
def test_a_large_bias_beside_tiny_weights(quantize, write_model, group, weights, per_channel):
    model = write_model(
        f"""g (float[N, 2, 4, 4] x) => (float[N, 2, 4, 4] y) {{
            [conv] y = Conv<group = {group}>(x, w, b)
        }}""",
        {"w": scalar(weights)[..., None, None], "b": scalar([5, -4.5])},
    )
    result = quantize(model, {"x": normal(16, 2, 4, 4)}, {"per_channel": per_channel})
    product = result.scale("conv", 0) * result.scale("conv", 1)
    np.testing.assert_array_equal(result.scale("conv", 2), product)
    np.testing.assert_allclose(result.codes("conv", 2) * product, [5, -4.5], rtol=1e-3)
    assert result.count("QLinearConv") == 1
    assert result.sqnr() > 40


@pytest.mark.parametrize("masked", [-1e8, -3.4e38, -np.inf])
def test_a_bias_that_masks_a_class(quantize, write_model, masked):
    model = write_model(
        """g (float[N, 4] x) => (float[N, 4] y) {
            a = MatMul(x, w)
            [head] scores = Gemm(a, w, b)
            y = Softmax(scores)
        }""",
        {"w": (4, 4), "b": scalar([0, 1, masked, 0.5])},
    )
    result = quantize(model, {"x": normal(64, 4)}, {"per_channel": False})
    assert "mask" in result.layers["head"]["detail"]
    assert result.sqnr() > 30


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("Conv(x, w)", (32, 32, 3, 3)),
        ("Conv(x, w)", (32, 32, 1, 1)),
        ("Conv<group = 32>(x, w)", (32, 1, 3, 3)),
        ("Conv<group = 32>(x, w)", (32, 1, 5, 5)),
        ("Conv<group = 32>(x, w)", (32, 1, 2, 2)),
        ("Conv<group = 32>(x, w)", (64, 1, 3, 3)),
        ("Conv<group = 4>(x, w)", (32, 8, 3, 3)),
        ("MatMul(x, w)", (8, 8)),
    ],
)
def test_the_default_target_does_not_saturate(quantize, write_model, layer, shape):
    text = f"g (float[N, 32, 8, 8] x) => (float[N, ?, ?, ?] y) {{ [layer] y = {layer} }}"
    x = np.ones((2, 32, 8, 8), np.float32)
    x[1, 0, 0, 0] = 0
    result = quantize(write_model(text, {"w": np.ones(shape, np.float32)}), {"x": x})
    assert result.scale("layer", 0) == pytest.approx(1 / 255)
    assert result.count("QLinearConv") + result.integer_products == 1
    assert result.sqnr() > 60


@pytest.mark.parametrize(
    ("layer", "x", "w", "position", "axis"),
    [
        ("ConvTranspose(x, w)", (16, 4, 5, 5), (4, 6, 2, 2), 1, 1),
        ("ConvTranspose<group = 2>(x, w)", (16, 4, 5, 5), (4, 3, 2, 2), 1, None),
        ("Gemm(x, w)", (16, 6), (6, 6), 1, 1),
        ("Gemm<transB = 1>(x, w)", (16, 6), (6, 6), 1, 0),
        ("Gemm<transB = 1>(w, x)", (16, 6), (6, 6), 0, 0),
        ("Gemm<transA = 1, transB = 1>(w, x)", (16, 6), (6, 6), 0, 1),
        ("MatMul(x, w)", (16, 3, 6), (6, 6), 1, 1),
        ("MatMul(w, x)", (16, 6, 3), (6, 6), 0, 0),
        ("MatMul(x, w)", (16, 2, 3, 6), (2, 6, 6), 1, None),
    ],
)
def test_scales_lie_along_the_output_channels(quantize, write_model, layer, x, w, position, axis):
    axes = ", ".join("?" * len(x))
    text = f"g (float[{axes}] x) => (float[{axes}] y) {{ [layer] y = {layer} }}"
    target = "openvino" if "Transpose" in layer else "onnxruntime"
    result = quantize(write_model(text, {"w": w}), {"x": normal(*x)}, target=target)
    assert result.axis("layer", position) == axis
    assert result.sqnr() > 30


def test_small_strided_convolutions_fuse(quantize, write_model):
    convolutions = "\n".join(
        f"c{i} = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(r{i}, w, b)\n r{i + 1} = Relu(c{i})"
        for i in range(5)
    )
    text = f"g (float[N, 4, 64, 64] r0) => (float[N, 4, 2, 2] r5) {{ {convolutions} }}"
    result = quantize(
        write_model(text, {"w": (4, 4, 3, 3), "b": (4,)}), {"r0": normal(8, 4, 64, 64)}
    )
    assert (result.count("QLinearConv"), result.float_convolutions) == (5, 0)
    assert (result.count("QuantizeLinear"), result.count("DequantizeLinear")) == (1, 1)


@pytest.fixture
def branches(write_model):
    return write_model(
        """g (float[1, 8] x) => (float[1, 4] y) {
            top = ReduceMax<keepdims = 0>(x)
            is_small = Less(top, limit)
            y = If(is_small) <
                then_branch = t () => (float[1, 4] a) { [small] a = MatMul(x, w) },
                else_branch = e () => (float[1, 4] b) { [large] b = MatMul(x, w) }
            >
        }""",
        {"w": (8, 4), "limit": scalar(5)},
    )


def test_a_branch_never_taken_stays_float(quantize, branches):
    x = normal(20, 8)
    result = quantize(branches, {"x": x}, ranks=2)
    assert result.quantizer("small", 1) and not result.quantizer("large", 1)
    assert "never computed" in result.layers["large"]["detail"]
    assert result.integer_products == 1
    assert result.sqnr({"x": x[:1]}) > 25
    assert result.sqnr({"x": np.abs(x[:1]) * 100}) > 100


def test_each_branch_is_calibrated_on_the_samples_that_take_it(quantize, branches):
    x = normal(7, 8)
    x[6] = np.abs(x[6]) * 100  # on one rank alone
    results = [quantize(branches, {"x": x}, {"calibrator": "min_max"}, ranks=n) for n in (None, 4)]
    assert results[0].path.read_bytes() == results[1].path.read_bytes()
    assert results[0].scale("small", 0) == pytest.approx(np.ptp(x[:6]) / 255)
    assert results[0].scale("large", 0) == pytest.approx(x[6].max() / 255)
    assert results[0].integer_products == 2


@pytest.mark.parametrize(
    "loop",
    [
        """y = Loop(three, "", x) <body = b (int64 i, bool go, float[N, 4] h)
            => (bool again, float[N, 4] next) {
                again = Identity(go)
                [step] next = MatMul(h, w)
            }>""",
        """y = Scan(x, steps) <num_scan_inputs = 1, body = b (float[N, 4] h, float unused)
            => (float[N, 4] next) { [step] next = MatMul(h, w) }>""",
    ],
)
def test_a_loop_is_calibrated_over_all_its_iterations(quantize, write_model, loop):
    model = write_model(
        f"g (float[N, 4] x) => (float[N, 4] y) {{ {loop} }}",
        {"w": -2 * np.eye(4, dtype=np.float32), "three": np.array(3), "steps": normal(3)},
    )
    x = np.abs(normal(32, 4))
    result = quantize(model, {"x": x}, {"calibrator": "min_max"})
    assert result.tensors["h"]["observed_min"] == pytest.approx(-2 * x.max())
    assert result.tensors["h"]["observed_max"] == pytest.approx(4 * x.max())
    assert result.integer_products == 1
    assert result.sqnr() > 25


def test_a_detectors_tail_is_kept(quantize, write_model):
    model = write_model(
        """g (float[1, 3, 4, 4] x) => (int64[K, 3] kept, float[1, 16, 4] boxes) {
            a = Conv(x, w1)
            r = Relu(a)
            raw = Conv(r, w2)
            flat = Reshape(raw, shape)
            offsets, logits = Split<axis = 1>(flat, sizes)
            [confidence] scores = Sigmoid(logits)
            [stretch] pixels = Mul(offsets, stride)
            [place] placed = Add(pixels, anchors)
            boxes = Transpose<perm = [0, 2, 1]>(placed)
            kept = NonMaxSuppression(boxes, scores, five)
        }""",
        {
            "w1": (8, 3, 1, 1),
            "w2": (5, 8, 1, 1),
            "anchors": normal(4, 16) * 500,
            "stride": scalar(8),
        }
        | {"shape": np.array([1, 5, 16]), "sizes": np.array([4, 1]), "five": np.array([5])},
    )
    x = normal(16, 3, 4, 4)
    result = quantize(model, {"x": x}, {"full": True})
    assert result.count("QLinearConv") == 2
    assert not any(result.layers[name]["compressed"] for name in ("confidence", "stretch", "place"))
    assert result.sqnr({"x": x[:1]}, output=1) > 60


def test_spelled_out_normalization_stays_float_in_full_mode(quantize, write_model):
    model = write_model(
        """g (float[N, 3, 8] x) => (float[N, 3, 8] y) {
            a = MatMul(x, w)
            mean = ReduceMean<axes = [-1]>(a)
            centred = Sub(a, mean)
            squares = Pow(centred, two)
            variance = ReduceMean<axes = [-1]>(squares)
            [guard] guarded = Add(variance, epsilon)
            deviation = Sqrt(guarded)
            unit = Div(centred, deviation)
            [gain] scaled = Mul(unit, gamma)
            [shift] normalized = Add(scaled, beta)
            y = MatMul(normalized, w)
        }""",
        {"w": (8, 8), "gamma": (8,), "beta": (8,), "two": scalar(2), "epsilon": scalar(1e-5)},
    )
    result = quantize(model, {"x": normal(16, 3, 8)}, {"full": True})
    assert set(result.tensors) == {"x", "normalized"}
    assert all(
        "normalization" in result.layers[name]["detail"] for name in ("guard", "gain", "shift")
    )


def test_a_float16_model_keeps_its_interface(quantize, write_model):
    model = write_model(
        """g (float16[N, 3, 6, 6] x) => (float16[N, 4, 4, 4] y) {
            a = Conv(x, w, b)
            y = Relu(a)
        }""",
        {"w": normal(4, 3, 3, 3).astype(np.float16), "b": normal(4).astype(np.float16)},
    )
    inputs = {"x": normal(16, 3, 6, 6).astype(np.float16)}
    result = quantize(model, inputs)
    assert result.model.graph.input == onnx.load(model).graph.input
    assert result.count("QLinearConv") == 1
    (output,) = run_model(result.path, inputs)
    assert output.dtype == np.float16
    assert sqnr(run_model(model, inputs)[0], output) > 30
