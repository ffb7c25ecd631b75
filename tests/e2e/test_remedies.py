"""Equalization and smoothing."""

import re

import numpy as np
import pytest
from quantized import normal
from wording import lacks

BOUNDS = {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}
PER_TENSOR = {"per_channel": False}


@pytest.fixture
def quantize(quantize):
    """With no repair, which would make up for the method that a test leaves out."""

    def run(model, inputs, options=None, **rest):
        options = options or {}
        unchecked = {} if options.get("activations") == "dynamic" else {"repair": False}
        return quantize(model, inputs, unchecked | options, **rest)

    return run


def uneven(channels, seed=0):
    return np.exp(np.random.default_rng(seed).uniform(-4, 0, channels)).astype(np.float32)


@pytest.fixture
def mobilenet(write_model):
    """mobilenet(activation) has channels whose sizes differ fifty-fold from layer to layer."""

    def write(activation="Relu({})", gain=0.25):
        first, second = uneven(16)[:, None, None, None], uneven(16, 1)[:, None, None, None]
        weights = {
            "w1": normal(16, 4, 1, 1) * first * gain,
            "w2": normal(16, 1, 3, 3, seed=1) / first * second / 3,
            "w3": normal(8, 16, 1, 1, seed=2) / second.reshape(1, -1, 1, 1),
        }
        model = write_model(
            f"""net (float[N, 4, 8, 8] x) => (float[N, 8, 8, 8] y) {{
                [expand] a = Conv(x, w1)
                b = {activation.format("a")}
                [depthwise] c = Conv<group = 16, pads = [1, 1, 1, 1]>(b, w2)
                d = {activation.format("c")}
                [project] y = Conv(d, w3)
            }}""",
            weights | (BOUNDS if "six" in activation else {}),
        )
        return model, {"x": normal(32, 4, 8, 8)}

    return write


@pytest.fixture
def transformer(write_model):
    """Two channels are far larger than the rest: before Q and K, and on a residual branch."""
    gamma = np.ones(32, np.float32)
    gamma[[3, 17]] = 60
    weights = {"g1": gamma, "g2": gamma, "b1": (32,), "b2": (32,), "bias": (32,)}
    for seed, name in enumerate(["wq", "wk", "wf"]):
        weights[name] = normal(32, 32, seed=seed) / np.sqrt(gamma)[:, None] / 6
    model = write_model(
        """net (float[N, T, 32] x) => (float[N, T, 32] y, float[N, T, 32] z) {
            n = LayerNormalization(x, g1, b1)
            [q] q = MatMul(n, wq)
            [k] k = MatMul(n, wk)
            y = Add(q, k)
            m = LayerNormalization(x, g2, b2)
            [feed] f = MatMul(m, wf)
            biased = Add(f, bias)
            z = Add(biased, m)
        }""",
        weights,
    )
    return model, {"x": normal(16, 12, 32)}


def random_chain(write_model, seed):
    """Layers joined by whatever a factor can or cannot cross, beside one layer to quantize."""
    random = np.random.default_rng(seed)
    weights = {"side": (2, 4, 1, 1)} | BOUNDS
    lines, tensor, channels = ["[side] s = Conv(x, side)"], "x", 4

    def add(text, **constants):
        nonlocal tensor
        names = {key: f"{key}{len(lines)}" for key in constants}
        weights.update({names[key]: value for key, value in constants.items()})
        name = f"t{len(lines)}"
        lines.append(f"[chain{len(lines)}] {name} = " + text.format(t=tensor, **names))
        tensor = name

    for _ in range(4):
        groups = random.choice([1, 2, channels])
        outputs = int(groups * random.choice([2, 3])) if groups < 12 else channels
        outputs += outputs % 2 * groups
        shape = (outputs, channels // groups, 3, 3)
        weight = normal(*shape, seed=seed) * uneven(outputs, len(lines))[:, None, None, None]
        weight[0] *= random.integers(2)  # a dead filter
        add(
            f"Conv<group = {groups}, pads = [1, 1, 1, 1]>({{t}}, {{w}}, {{b}})",
            w=weight,
            b=(outputs,),
        )
        channels = outputs
        for choice in random.choice(9, 2):
            if choice == 0:
                add("PRelu({t}, {slope})", slope=(channels, 1, 1))
            elif choice == 1:
                add("Add({t}, {shift})", shift=(channels, 1, 1))
            else:
                pool = "<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>({t})"
                others = ["Relu({t})", "LeakyRelu({t})", "MaxPool" + pool, "AveragePool" + pool]
                add([*others, "Clip({t}, zero)", "Clip({t}, zero, six)", "Tanh({t})"][choice - 2])
    add("GlobalAveragePool({t})")
    add("Flatten({t})")
    add("Gemm<transB = 1>({t}, {w})", w=(5, channels))
    add("Relu({t})")
    add("MatMul({t}, {w})", w=(5, 3))
    body = "\n".join([*lines, f"y = Identity({tensor})"])
    text = f"net (float[N, 4, 6, 6] x) => (float[N, 3] y, float[N, 2, 6, 6] s) {{ {body} }}"
    return write_model(text, weights), weights


@pytest.mark.parametrize("seed", range(8))
def test_equalizing_changes_no_float_output(quantize, write_model, seed):
    model, weights = random_chain(write_model, seed)
    inputs = {"x": normal(16, 4, 6, 6) * 3}
    is_exact = seed % 2 == 0
    options = {"equalize": is_exact or "calibrated", "exclude": "chain*"}
    result = quantize(model, inputs, options)
    kept = [
        name for name in weights if name.startswith("w") and not isinstance(weights[name], tuple)
    ]
    assert any(not np.array_equal(result.constants[name], weights[name]) for name in kept)
    assert result.sqnr({"x": normal(16, 4, 6, 6, seed=9) * 30} if is_exact else inputs) > 90


def test_equalizing_rescues_weights_with_one_scale(quantize, mobilenet):
    plain = quantize(*mobilenet(), PER_TENSOR)
    equalized = quantize(*mobilenet(), PER_TENSOR | {"equalize": True})
    assert equalized.sqnr() > max(plain.sqnr() + 15, 25)
    assert equalized.float_convolutions == 0
    # The paper's fixed point: each channel spans the same share of both layers' ranges.
    first = np.abs(equalized.codes("depthwise")).max((1, 2, 3)) / 127
    second = np.abs(equalized.codes("project")).max((0, 2, 3)) / 64
    np.testing.assert_allclose(first, second, atol=0.06)


def test_only_calibrated_equalizing_crosses_relu6(quantize, mobilenet):
    model, inputs = mobilenet("Clip({}, zero, six)")
    plain = quantize(model, inputs, PER_TENSOR)
    exact = quantize(model, inputs, PER_TENSOR | {"equalize": True})
    assert exact.path.read_bytes() == plain.path.read_bytes()
    assert "equalize: calibrated" in exact.layers["expand"]["detail"]
    calibrated = quantize(model, inputs, PER_TENSOR | {"equalize": "calibrated"})
    assert calibrated.sqnr({"x": normal(32, 4, 8, 8, seed=5)}) > plain.sqnr() + 12


def test_channels_that_reach_the_ceiling_keep_it(quantize, mobilenet):
    model, inputs = mobilenet("Clip({}, zero, six)", gain=6)
    result = quantize(model, inputs, {"equalize": "calibrated", "exclude": ["expand", "depthwise"]})
    assert result.sqnr() > 25


@pytest.mark.parametrize(("pads", "moved"), [(0, True), (1, False)])
def test_a_high_bias_moves_unless_the_next_layer_pads(quantize, write_model, pads, moved):
    model = write_model(
        f"""net (float[N, 4, 8, 8] x) => (float[N, 4, H, W] y) {{
            a = Conv(x, w1, b1)
            b = Relu(a)
            y = Conv<pads = {[pads] * 4}>(b, w2)
        }}""",
        {"w1": (8, 4, 1, 1), "b1": np.full(8, 100, np.float32), "w2": (4, 8, 3, 3)},
    )
    result = quantize(model, {"x": normal(16, 4, 8, 8)}, {"equalize": "calibrated"})
    assert (result.tensors["b"]["observed_max"] < 50) == moved
    assert result.sqnr() > 30


def test_smoothing_is_the_default_and_stays_in_integers(quantize, transformer):
    plain, smoothed = quantize(*transformer, {"smooth": False}), quantize(*transformer)
    unseen = {"x": normal(16, 12, 32, seed=3)}
    for output in (0, 1):
        assert smoothed.sqnr(unseen, output) > plain.sqnr(unseen, output) + 4
    assert smoothed.integer_products == 3
    (mul,) = smoothed.of_type("Mul")
    assert mul.input[0] == "m"
    assert re.search(r"smoothed with alpha [\d.]+$", smoothed.layers["q"]["detail"])
    assert smoothed.layers["feed"]["detail"].endswith("by a Mul")


def test_an_alpha_gives_the_papers_factors(quantize, write_model):
    x, weight = normal(64, 8) * np.arange(1, 9, dtype=np.float32), normal(8, 6, seed=1)
    model = write_model(
        "net (float[N, 8] x) => (float[N, 6] y) { y = MatMul(x, w) }", {"w": weight}
    )
    result = quantize(
        model, {"x": x}, PER_TENSOR | {"smooth": 0.75, "calibrator": "min_max", "full": True}
    )
    factors = np.abs(x).max(0) ** 0.75 / np.abs(weight).max(1) ** 0.25
    (mul,) = result.of_type("Mul")
    assert mul.input[0] == "x"
    np.testing.assert_allclose(result.constants[mul.input[1]], 1 / factors, rtol=1e-5)
    tensor = result.tensors["x/smoothed"]
    assert tensor["observed_max"] == pytest.approx((x / factors).max())
    assert tensor["scale"] == pytest.approx(np.ptp(x / factors) / 255)


def test_even_channels_get_no_mul(quantize, write_model):
    model = write_model(
        "net (float[N, 32] x) => (float[N, 8] y) { y = MatMul(x, w) }", {"w": (32, 8)}
    )
    assert not quantize(model, {"x": normal(512, 32)}).of_type("Mul")


def bursts(samples, seed):
    """Noise, but that in each sample four tokens are large in 8 of the 256 channels."""
    random = np.random.default_rng(seed)
    x = random.normal(0, 0.1, (samples, 64, 256)).astype(np.float32)
    for sample in x:
        sample[:4, random.choice(256, 8, replace=False)] = random.lognormal(1.5, 0.3, (4, 8))
    return x


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("outlier", [False, True])
def test_channels_that_were_quiet_by_chance_keep_their_room(quantize, write_model, sign, outlier):
    seen, unseen, weight = sign * bursts(32, 0), sign * bursts(32, 1), normal(256, 16, seed=1)
    if outlier:
        for x in (seen, unseen):
            x[..., 0] = normal(32, 64) * 50
        weight[0] /= 50
    model = write_model(
        "net (float[N, 64, 256] x) => (float[N, 64, 16] y) { y = MatMul(x, w) }", {"w": weight}
    )
    plain = quantize(model, {"x": seen}, {"smooth": False}).sqnr({"x": unseen})
    smoothed = quantize(model, {"x": seen}).sqnr({"x": unseen})
    assert smoothed >= plain + (10 if outlier else 0)


def test_convolutions_are_smoothed_on_request(quantize, mobilenet):
    plain, smoothed = quantize(*mobilenet()), quantize(*mobilenet(), {"smooth": True})
    assert smoothed.sqnr() > plain.sqnr() + 10
    assert smoothed.float_convolutions == 0
    assert not smoothed.of_type("Mul")


def test_padding_has_no_say_in_the_factors(quantize, transformer):
    model, inputs = transformer
    mask = np.arange(12) < np.arange(16)[:, None] % 8 + 4
    results = [
        quantize(
            model,
            {"x": np.where(mask[..., None], inputs["x"], padding), "mask": mask},
            {"calibrator": "auto"},
            split={"mask": "mask"},
        )
        for padding in (inputs["x"], np.eye(32, dtype=np.float32)[5])
    ]
    assert results[0].path.read_bytes() == results[1].path.read_bytes()


def test_a_tensor_with_a_given_scale_is_left_as_it_is(quantize, transformer):
    result = quantize(*transformer, {"scales": {"n": 2}})
    assert lacks(result.layers["q"]["detail"], "smoothed")
    assert result.constants["g1"].max() == 60
    assert "smoothed" in result.layers["feed"]["detail"]


@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"equalize": True, "smooth": True}, 1),
        ({"equalize": "calibrated", "calibrator": "auto", "smooth": 0.5}, 2),
    ],
)
def test_same_bytes_and_passes_at_any_rank_count(quantize, mobilenet, wring, options, passes):
    model, inputs = mobilenet()
    results = [
        quantize(model, inputs, options, ranks=ranks, split={"batch_size": 12})
        for ranks in (1, 2, 4)
    ]
    assert len({result.path.read_bytes() for result in results}) == 1
    assert f"{passes} to calibrate" in wring("check", "recipe.yaml").stdout


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"smooth": 50}, "from 0 to 1"),
        ({"smooth": 0}, "write `false`"),
        ({"smooth": "0.5"}, "with no quotes"),
        ({"smooth": {"alpha": 0.5}}, "or an alpha"),
        ({"smooth": "auto"}, "true, false, products, or an alpha"),
        ({"equalize": "calibrate"}, "true, false or calibrated"),
        ({"equalise": True}, "equalize"),
        ({"activations": "dynamic", "smooth": True}, "calibrates nothing"),
        ({"activations": "dynamic", "equalize": "calibrated"}, "calibrates nothing"),
    ],
)
def test_mistakes(quantize, transformer, options, words):
    assert words in quantize(*transformer, options, status=2)


def test_data_that_is_never_finite_is_bad_input(quantize, resnet):
    model, inputs = resnet
    message = quantize(model, {"x": inputs["x"] * np.nan}, status=2)
    assert "data.calibration" in message
    assert "NaN or infinite" in message


def test_the_last_residual_and_its_pooling_run_in_integers(quantize, write_model):
    model = write_model(
        """net (float[N, 4, 8, 8] x) => (float[N, 3] y) {
            a = Conv(x, w1)
            b = Conv(a, w2)
            c = Add(a, b)
            d = Relu(c)
            e = GlobalAveragePool(d)
            f = Flatten(e)
            y = Gemm<transB = 1>(f, w3)
        }""",
        {"w1": (8, 4, 1, 1), "w2": (8, 8, 1, 1), "w3": (3, 8)},
    )
    result = quantize(model, {"x": normal(16, 4, 8, 8)})
    assert result.count("QLinearAdd") == result.count("QLinearGlobalAveragePool") == 1
    assert result.sqnr() > 30
