"""The quantize_weights step, against NumPy and ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from quantized import normal, sqnr
from solved import codes_of, correlated, curvature, smooth_images

FOUR = {"bits": 4}
GPTQ = FOUR | {"rounding": "gptq"}


@pytest.fixture
def shrink(quantize):
    def run(model, inputs, options=None, before=(), after=(), **recipe):
        steps = [*before, {"quantize_weights": options or {}}, *after]
        return quantize(model, inputs, steps=steps, **recipe)

    return run


@pytest.fixture
def dense(write_model):
    """Layers in each form that exporters write, with sizes that no block divides."""
    model = write_model(
        """m (float[N, 75] x) => (float[N, 7] y) {
            [plain] a = Gemm(x, w1, b1)
            b = Relu(a)
            [linear] c = Gemm<transB = 1>(b, w2, b2)
            d = Tanh(c)
            turned = Transpose(w3)
            [product] e = MatMul(d, turned)
            y = Add(e, b3)
        }""",
        {"w1": (75, 70), "b1": (70,), "w2": (41, 70), "b2": (41,), "w3": (7, 41), "b3": (7,)},
    )
    return model, {"x": correlated(512, 75) / 2}


def matmul_model(write_model, weight, axes="N"):
    inputs, outputs = weight.shape
    return write_model(
        f"m (float[{axes}, {inputs}] x) => (float[{axes}, {outputs}] y) {{ y = MatMul(x, w) }}",
        {"w": weight},
    )


def grid_of(result, layer, block):
    """The scale and zero point of each weight of a MatMul."""
    names = result.quantizer(layer, 1).input[1:]
    scale, zero = [*(result.constants[name].astype(np.float64) for name in names), None][:2]
    zero = np.zeros_like(scale) if zero is None else zero
    rows = len(codes_of(result, layer))
    return [np.atleast_2d(each).repeat(block or rows, 0)[:rows] for each in (scale, zero)]


def run_in_floats(result):
    """By default the fused kernel also rounds its input."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return onnxruntime.InferenceSession(result.path, options).run(None, result.inputs)[0]


def predict(wring, result):
    folder = result.path.parent
    np.savez(folder / "in.npz", **result.inputs)
    wring("predict", result.path, folder / "in.npz", folder / "out.npz")
    return np.load(folder / "out.npz")["y"]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("bits", "block", "rounding"),
    [(8, 0, "nearest"), (8, 64, "gptq"), (4, 0, "gptq"), (4, 32, "nearest"), (4, 16, "gptq")],
)
def test_onnx_runtime_fuses_every_layer(shrink, wring, dense, bits, block, rounding, symmetric):
    options = {"bits": bits, "block": block, "rounding": rounding, "symmetric": symmetric}
    result = shrink(*dense, options)
    assert result.count("MatMulNBits") == 3
    assert result.count("DequantizeLinear", "Gemm", "MatMul", "FusedGemm") == 0
    assert [(each.domain, each.version) for each in result.model.opset_import] == [
        ("", 17 if (bits, block) == (8, 0) else 21)
    ]
    assert result.sqnr() > 6 * bits - 14
    assert sqnr(run_in_floats(result), predict(wring, result)) > 100
    assert result.path.stat().st_size < (bits + 4) / 32 * dense[0].stat().st_size + 2000


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "block"), [(8, 0), (8, 64), (4, 0), (4, 32)])
def test_the_report_counts_the_rounding_of_inputs(shrink, dense, bits, block, symmetric):
    result = shrink(*dense, {"bits": bits, "block": block, "symmetric": symmetric})
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.05)
    assert [layer["integer"] for layer in result.report["runtime"]["layers"]] == 3 * [True]


@pytest.fixture
def spectrogram(write_model):
    """Mel bands of a power spectrum that falls by 60 dB, their logarithms, and two layers."""
    centres = np.linspace(2, 126, 32)
    bands = np.maximum(1 - np.abs(np.arange(129)[:, None] - centres) / 4, 0).astype(np.float32)
    model = write_model(
        """m (float[N, 129] x) => (float[N, 16] y) {
            power = Mul(x, x)
            [mel] a = MatMul(power, bands)
            floored = Add(a, floor)
            b = Log(floored)
            [hidden] c = Gemm(b, w1, b1)
            d = Relu(c)
            [head] y = MatMul(d, w2)
        }""",
        {"bands": bands, "floor": np.array(1e-9, np.float32)}
        | {"w1": (32, 64), "b1": (64,), "w2": (64, 16)},
    )
    falling = np.logspace(0, -3, 129, dtype=np.float32)
    falling[::32] = 1
    return model, {"x": normal(256, 129) * falling}


@pytest.mark.parametrize("has_calibration", [True, False])
@pytest.mark.parametrize("options", [{}, {"block": 32}, {"symmetric": False}, FOUR])
def test_a_layer_that_input_rounding_harms_is_spared(
    shrink, spectrogram, tmp_path, options, has_calibration
):
    np.savez(tmp_path / "held_out.npz", **spectrogram[1])
    keys = {} if has_calibration else {"data": {"eval": "held_out.npz"}}
    result = shrink(*spectrogram, options, **keys)
    spared = [name for name, layer in result.layers.items() if "stays float" in layer["detail"]]
    assert spared == ["mel"] and result.layers["mel"]["compressed"]
    assert result.count("MatMulNBits") == 2
    assert result.count("DequantizeLinear") == (1 if options else 0)
    exact = result.sqnr(optimize=False)
    assert result.sqnr() > min(exact - 1, 35)
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.1)


def test_without_sparing_the_spectrogram_would_be_ruined(shrink, spectrogram):
    """OpenVINO's file has the same weights, and nothing to keep ONNX Runtime from fusing them."""
    result = shrink(*spectrogram, target="openvino")
    assert not result.sqnr() > 15 and result.sqnr(optimize=False) > 35


def test_a_spared_layer_stays_so_through_distillation(shrink, spectrogram):
    result = shrink(*spectrogram, after=[{"distill": {"iterations": 2, "learning_rate": 1e-7}}])
    assert result.count("MatMulNBits") == 2


def test_without_data_the_graph_says_which_inputs_stay_float(shrink, write_model):
    uneven = normal(32, 8)
    uneven[3] = 0
    model = write_model(
        """m (float[N, 32] x) => (float[N, 8] y) {
            squares = Pow(x, two)
            mean = ReduceMean<axes = [-1]>(squares)
            root = Sqrt(mean)
            inverse = Reciprocal(root)
            normed = Mul(x, inverse)
            [normalized] a = MatMul(normed, u1)
            [raw] b = MatMul(x, w1)
            [choosy] c = MatMul(x, u2)
            [power] d = MatMul(squares, w2)
            [logged] e = MatMul(x, w3)
            f = Clip(e, two)
            g = Log(f)
            y = Sum(a, b, c, d, g)
        }""",
        dict.fromkeys(["w1", "w2", "w3"], (32, 8))
        | {"u1": uneven, "u2": -uneven, "two": np.array(2, np.float32)},
    )
    layers = shrink(model, {"x": normal(4, 32)}, data={}).report["runtime"]["layers"]
    assert {layer["name"] for layer in layers if layer["integer"]} == {"normalized", "raw"}


@pytest.mark.parametrize("layer", ["p = Gemm(x, w, b)", "q = MatMul(x, w) p = Add(q, b)"])
@pytest.mark.parametrize("reader", ["Relu(p)", "Clip(p, zero)", "LeakyRelu(p)", "Sigmoid(p)"])
def test_no_activation_prevents_fusion(shrink, write_model, layer, reader):
    model = write_model(
        f"m (float[N, 32] x) => (float[N, 8] y) {{ {layer} y = {reader} }}",
        {"w": (32, 8), "b": (8,), "zero": np.array(0, np.float32)},
    )
    assert shrink(model, {"x": normal(4, 32)}, FOUR).count("MatMulNBits") == 1


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("bits", "block"), [(8, 0), (4, 16)])
def test_nearest_is_within_half_a_step(shrink, write_model, bits, block, symmetric):
    weight = normal(40, 6) * np.array([1, 1e-6, 1e4, 0, 1, 1], np.float32)
    weight[:, 4] = np.abs(weight[:, 4]) + 5
    weight[3, 5] = -300
    options = {"bits": bits, "block": block, "symmetric": symmetric, "clip_weights": False}
    result = shrink(matmul_model(write_model, weight), {"x": normal(4, 40)}, options, data={})
    scale, zero = grid_of(result, "y", block)
    values = (codes_of(result, "y") - zero) * scale
    assert np.all(scale > 0) and np.all(np.abs(values - weight) <= 0.501 * scale)
    assert np.all(scale <= np.abs(weight).max(0) / (2 ** (bits - 1) - 1) * 1.001 + 1e-11)
    assert not values[:, 3].any()


def test_clipping_lessens_the_error(shrink, write_model):
    model, inputs = matmul_model(write_model, normal(256, 32)), {"x": normal(256, 256, seed=1)}
    for block, gain in [(0, 0.5), (32, 0.2)]:
        clipped, whole = (
            shrink(model, inputs, FOUR | {"block": block, "clip_weights": clips}).sqnr()
            for clips in (True, False)
        )
        assert clipped > whole + gain


def published_gptq(weight, hessian, scale, zero):
    """The paper's algorithm, in order of falling activation."""
    order = np.argsort(-hessian.diagonal())
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    moved, codes = weight.astype(np.float64), np.zeros(weight.shape)
    for place, row in enumerate(order):
        codes[row] = np.clip(np.round(moved[row] / scale[row]) + zero[row], 0, 15)
        codes[row] = np.where(weight[row] == 0, zero[row], codes[row])
        error = (moved[row] - (codes[row] - zero[row]) * scale[row]) / upper[place, place]
        moved[order[place:]] -= np.outer(upper[place, place:], error)
    return codes


@pytest.mark.parametrize(("shape", "block"), [((75, 40), 16), ((530, 24), 0), ((20, 4200), 16)])
def test_gptq_gives_the_papers_codes(shrink, write_model, shape, block):
    weight, x = normal(*shape, seed=1), correlated(1024, shape[0])
    weight[normal(*shape, seed=2) > 1] = 0
    x[:, 5] = 0  # a dead column
    result = shrink(matmul_model(write_model, weight), {"x": x}, GPTQ | {"block": block})
    scale, zero = grid_of(result, "y", block)
    codes = codes_of(result, "y")
    # One tie that falls the other way changes the rest of its output's codes.
    same = (codes == published_gptq(weight, curvature(x), scale, zero)).all(0)
    assert same.mean() > 0.8
    assert np.array_equal(codes[weight == 0], zero[weight == 0])
    assert np.abs((codes - zero) * scale - weight)[5].mean() < scale[5].mean()


def test_gptq_beats_nearest_on_other_data(shrink, dense):
    others = {"x": correlated(512, 75, seed=1) / 2}
    nearest, solved = (shrink(*dense, each).sqnr(others) for each in (FOUR, GPTQ))
    assert solved > nearest + 2


@pytest.mark.parametrize("block", [0, 16])
def test_convolutions(shrink, wring, write_model, block):
    model = write_model(
        """m (float[N, 40, 8, 8] x) => (float[N, 6, 4, 5] y) {
            [grouped] a = Conv<group = 2>(x, w1, b1)
            [depthwise] y = Conv<group = 6>(a, w2)
        }""",
        {"w1": (6, 20, 3, 2), "b1": (6,), "w2": (6, 1, 3, 3)},
    )
    inputs = {"x": smooth_images(64, 40, 8, 8)}
    assert "DepthwiseConv is not among" in shrink(model, inputs).layers["depthwise"]["detail"]
    options = {"block": block, "ops": ["Conv", "DepthwiseConv"]}
    nearest, solved = (shrink(model, inputs, each | options) for each in (FOUR, GPTQ))
    assert solved.scale("grouped", 1).shape == ((6, 2, 3, 2) if block else (6,))
    assert solved.scale("depthwise", 1).shape == (6,)
    assert solved.sqnr() > nearest.sqnr() + 3 > 15
    assert sqnr(run_in_floats(solved), predict(wring, solved)) > 100


def test_padding_counts_in_nothing(shrink, write_model):
    model = matmul_model(write_model, normal(24, 8), "N, T")
    x = correlated(32, 6, 24)
    mask = np.arange(6) < np.arange(32)[:, None] % 5 + 1

    def written(filler, **split):
        arrays = {"x": np.where(mask[..., None], x, np.float32(filler)), "real": mask}
        return shrink(model, arrays, GPTQ, split=split).path.read_bytes()

    assert written(0, mask="real") == written(50, mask="real") != written(50)


def test_inputs_that_are_not_finite_leave_nearest_rounding(shrink, write_model):
    model = write_model(
        "m (float[N, 16] x) => (float[N, 4] y) { r = Sqrt(x) y = MatMul(r, w) }", {"w": (16, 4)}
    )
    x = np.concatenate([np.abs(normal(1, 16)), normal(7, 16)])
    solved, nearest = (shrink(model, {"x": x}, each) for each in (GPTQ, FOUR))
    assert "nearest rounding, since" in solved.layers["y"]["detail"]
    assert np.array_equal(codes_of(solved, "y"), codes_of(nearest, "y"))


def test_the_same_bytes_at_any_rank_and_thread_count(shrink, dense):
    override = {"match": "plain", "rounding": "nearest", "block": 16}
    options = GPTQ | {"layers_per_round": 1, "overrides": [override]}
    files = {
        shrink(
            *dense, options, ranks=ranks, threads=threads, split={"batch_size": 50}
        ).path.read_bytes()
        for ranks, threads in [(None, 1), (2, 1), (3, 2)]
    }
    assert len(files) == 1


def test_exclude_and_overrides(shrink, dense):
    options = GPTQ | {"exclude": "pl*", "overrides": [{"match": "product", "bits": 8}]}
    result = shrink(*dense, options)
    assert {name: layer["detail"] for name, layer in result.layers.items()} == {
        "plain": "excluded by 'pl*'",
        "linear": "4-bit asymmetric weights, in blocks of 32; GPTQ",
        "product": "8-bit symmetric weights, per channel; GPTQ",
    }
    assert result.quantizer("plain", 1) is None and result.codes("product").dtype == np.int8


def test_shared_and_tied_weights_are_stored_once(shrink, write_model):
    model = write_model(
        """m (int64[N] x) => (float[N, 50] y) {
            [lookup] a = Gather(table, x)
            [once] b = MatMul(a, shared)
            [twice] c = MatMul(b, shared)
            turned = Transpose(table)
            [head] y = MatMul(c, turned)
        }""",
        {"table": (50, 32), "shared": (32, 32)},
    )
    result = shrink(model, {"x": np.arange(50)}, GPTQ)
    large = sorted(each.shape for each in result.constants.values() if each.size > 100)
    assert large == [(32, 32), (50, 32)]
    assert "shares its weights" in result.layers["twice"]["detail"]
    assert "tied to a table" in result.layers["head"]["detail"]
    assert result.sqnr() > 15


def test_a_layer_in_a_branch(shrink, write_model):
    model = write_model(
        """m (float[N, 32] x) => (float[N, 8] y) {
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[N, 8] a) { [inner] a = Gemm<transB = 1>(x, w) },
                else_branch = e () => (float[N, 8] b) { b = MatMul(x, v) }>
        }""",
        {"w": (8, 32), "v": (32, 8), "zero": np.array(0, np.float32)},
    )
    result = shrink(model, {"x": normal(16, 32) + 1}, GPTQ)
    assert "inside a branch" in result.layers["inner"]["detail"]
    assert 18 < result.sqnr() < 30


@pytest.mark.parametrize(("options", "opset"), [({}, 19), (GPTQ, 21)])
def test_a_float16_model_stays_float16(shrink, write_model, options, opset):
    model = write_model(
        "m (float16[N, 48] x) => (float16[N, 9] y) { y = Gemm(x, w, b) }",
        {"w": normal(48, 9).astype(np.float16), "b": normal(9).astype(np.float16)},
    )
    result = shrink(model, {"x": correlated(256, 48).astype(np.float16)}, options)
    assert result.scale("y", 1).dtype == np.float16
    assert result.model.opset_import[0].version == opset
    assert result.count("MatMulNBits") == 1 and result.sqnr() > 20


@pytest.mark.parametrize("options", [{}, GPTQ])
@pytest.mark.parametrize("place", ["before", "after"])
def test_it_shares_a_model_with_quantize(shrink, write_model, place, options):
    model = write_model(
        """m (float[N, 4, 4, 4] x) => (float[N, 8] y) {
            [convolution] a = Conv(x, w1)
            b = Flatten(a)
            [middle] c = Gemm<transB = 1>(b, w2, b2)
            d = Relu(c)
            [last] y = Gemm(d, w3)
        }""",
        {"w1": (4, 4, 1, 1), "w2": (32, 64), "b2": (32,), "w3": (32, 8)},
    )
    if place == "before":
        other = {"quantize": {"exclude": "middle"}}
    else:
        other, options = {"quantize": {}}, options | {"exclude": ["convolution", "last"]}
    result = shrink(model, {"x": normal(256, 4, 4, 4)}, options, **{place: [other]})
    assert [result.count(op) for op in ("QLinearConv", "MatMulNBits", "QGemm")] == [1, 1, 1]
    assert result.sqnr() > 18
    second = result.report["steps"][1]["layers"]
    assert any(layer["detail"] == "an earlier step quantized it" for layer in second)


def test_distillation_after_it_trains_on_the_same_grids(shrink, dense):
    distill = {"distill": {"iterations": 30, "learning_rate": 0.001}}
    plain, trained = (shrink(*dense, FOUR, after=after) for after in ([], [distill]))
    assert np.array_equal(trained.scale("linear", 1), plain.scale("linear", 1))
    assert not np.array_equal(codes_of(trained, "linear"), codes_of(plain, "linear"))
    assert trained.count("MatMulNBits") == 3 and trained.sqnr() > plain.sqnr()


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"bits": 6}, {}, "8 or 4 bits"),
        ({"block": 24}, {}, "give 16, 32"),
        ({"block_size": 32}, {}, "block_size"),
        ({"group_size": 32}, {}, "bits, block"),
        ({"rounding": "gptg"}, {}, "did you mean 'gptq'"),
        ({"damping": 0.1}, {}, "serves only `rounding: gptq`"),
        ({"exclude": "*"}, {}, "would quantize nothing"),
        ({"overrides": [{"match": "line", "bits": 4}]}, {}, "matches no node"),
        ({"symmetric": False}, {"target": "tensorrt"}, "takes no zero points"),
        (GPTQ, {"data": {}}, "calibration"),
    ],
)
def test_mistakes_are_named(shrink, dense, options, recipe, message):
    assert message in shrink(*dense, options, status=2, **recipe)


@pytest.mark.parametrize(
    "step",
    [{"quantize_weights": {}}, {"quantize_weights": FOUR | {"block": 16}}, {"quantize": {}}],
)
def test_exporters_copies_of_a_shared_weight_are_stored_once(quantize, write_model, step):
    model = write_model(
        """m (float[N, 64] x) => (float[N, 64] y) {
            same = Identity(w)
            turned = Transpose(w)
            again = Transpose(same)
            a = MatMul(x, w)
            b = MatMul(a, same)
            c = MatMul(b, turned)
            d = MatMul(c, again)
            e = Gemm<transB = 1>(d, v)
            y = Gemm<transB = 1>(e, v)
        }""",
        {"w": (64, 64), "v": (64, 64)},
    )
    result = quantize(model, {"x": normal(64, 64)}, steps=[step])
    assert sum(each.size == 64 * 64 for each in result.constants.values()) == 3
    assert all(layer["compressed"] for layer in result.layers.values())
    assert result.sqnr() > 15
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.1)


@pytest.mark.parametrize("options", [{}, FOUR])
@pytest.mark.parametrize(("other", "stored"), [("w", 1), ("v", 2)])
def test_layers_in_branches_are_fused(shrink, write_model, other, stored, options):
    model = write_model(
        f"""m (float[N, 64] x) => (float[N, 8] y) {{
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[N, 8] a) {{ a = MatMul(x, w) }},
                else_branch = e () => (float[N, 8] b) {{ n = Neg(x) b = MatMul(n, {other}) }}>
        }}""",
        {"w": (64, 8), other: (64, 8), "zero": np.array(0, np.float32)},
    )
    result = shrink(model, {"x": normal(16, 64) + 1}, options)
    assert result.count("MatMulNBits") == 2
    assert sum(each.size == 64 * 8 for each in result.constants.values()) == stored
    assert min(result.sqnr(), result.sqnr({"x": normal(16, 64) - 1})) > 18


def test_convolutions_may_share_blocks(shrink, write_model):
    model = write_model(
        "m (float[N, 32, 4] x) => (float[N, 32, 4] y) { a = Conv(x, w) y = Conv(a, w) }",
        {"w": (32, 32, 1)},
    )
    result = shrink(model, {"x": normal(8, 32, 4)}, FOUR | {"block": 16})
    assert [each.size for each in result.constants.values()].count(32 * 32) == 1
    assert result.sqnr() > 18


def test_pruning_afterwards_cuts_all_but_the_blocked_axis(shrink, dense):
    prune = {"prune": {"ratio": 0.25}}
    message = shrink(*dense, FOUR, after=[prune], status=2)
    assert "put `prune` before `quantize_weights`" in message

    first_alone = FOUR | {"exclude": ["linear", "product"]}
    whole, cut = (shrink(*dense, first_alone, after=after) for after in ([], [prune]))
    assert 0 < codes_of(cut, "plain").shape[1] < 70
    outputs = [
        {
            column.tobytes()
            for column in np.vstack([codes_of(each, "plain"), each.scale("plain", 1)]).T
        }
        for each in (whole, cut)
    ]
    assert outputs[1] < outputs[0]
