"""Smoothing, GPTQ and AdaRound serve `quantize` and `quantize_weights` alike."""

import numpy as np
import pytest
from quantized import normal
from solved import codes_of, correlated, smooth_images

FOUR_BITS = {"quantize": {"weight_bits": 4, "smooth": False}, "quantize_weights": {"bits": 4}}
TITLES = {"gptq": "GPTQ", "adaround": "AdaRound"}


@pytest.fixture
def run(quantize):
    def at_four_bits(step, model, inputs, **keys):
        return quantize(model, inputs, steps=[{step: FOUR_BITS[step] | keys}])

    return at_four_bits


@pytest.fixture
def chain(write_model):
    model = write_model(
        """m (float[N, 75] x) => (float[N, 40] y) {
            [first] a = Gemm(x, w1, b1)
            b = Relu(a)
            [second] y = Gemm<transB = 1>(b, w2, b2)
        }""",
        {"w1": (75, 70), "b1": (70,), "w2": (40, 70), "b2": (40,)},
    )
    return model, {"x": correlated(512, 75) / 2}


def one_product(write_model, weight):
    inputs, outputs = weight.shape
    return write_model(
        f"m (float[N, {inputs}] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}", {"w": weight}
    )


@pytest.mark.parametrize("step", FOUR_BITS)
def test_each_rounding_beats_the_nearest_on_other_data(run, chain, step):
    others = {"x": correlated(512, 75, seed=1) / 2}
    nearest = run(step, *chain).sqnr(others)
    for rounding, title in TITLES.items():
        result = run(step, *chain, rounding=rounding, layers_per_round=1)
        assert result.sqnr(others) > nearest + 2
        assert all(layer["detail"].endswith("; " + title) for layer in result.layers.values())


@pytest.mark.parametrize("step", FOUR_BITS)
def test_an_override_mixes_the_roundings(run, chain, step):
    overrides = [{"match": "second", "rounding": "adaround"}]
    result = run(step, *chain, rounding="gptq", overrides=overrides)
    assert result.layers["first"]["detail"].endswith("; GPTQ")
    assert result.layers["second"]["detail"].endswith("; AdaRound")
    assert result.sqnr() > run(step, *chain).sqnr() + 2


@pytest.mark.parametrize("step", FOUR_BITS)
@pytest.mark.parametrize("rounding", TITLES)
def test_grouped_filters(run, write_model, step, rounding):
    model = write_model(
        "m (float[N, 40, 8, 8] x) => (float[N, 6, 6, 6] y) { y = Conv<group = 2>(x, w, b) }",
        {"w": (6, 20, 3, 3), "b": (6,)},
    )
    keys = {"block": 16} if step == "quantize_weights" else {}
    inputs = {"x": smooth_images(64, 40, 8, 8)}
    solved = run(step, model, inputs, rounding=rounding, **keys).sqnr()
    assert solved > run(step, model, inputs, **keys).sqnr() + 1


@pytest.mark.parametrize("symmetric", [True, False])
def test_adaround_takes_a_neighbour_on_each_blocks_own_grid(run, write_model, symmetric):
    # More outputs than one task takes, and blocks of very different sizes.
    weight = normal(75, 300, seed=1) * np.repeat(np.float32([1, 8, 0.1, 3, 1]), 16)[:75, None]
    weight[normal(75, 300, seed=2) > 1] = 0
    keys = {"block": 16, "symmetric": symmetric, "clip_weights": False}
    model, inputs = one_product(write_model, weight), {"x": correlated(1024, 75)}
    nearest = run("quantize_weights", model, inputs, **keys).sqnr()
    result = run("quantize_weights", model, inputs, rounding="adaround", **keys)
    scale, *zero = (
        result.constants[name].astype(np.float64).repeat(16, 0)[:75]
        for name in result.quantizer("y", 1).input[1:]
    )
    steps = codes_of(result, "y") - (zero[0] if zero else 0)
    assert np.abs(steps - weight / scale).max() < 1.001
    assert not steps[weight == 0].any()
    assert result.sqnr() > nearest + 1


def test_gptq_keeps_zeros_while_it_makes_up_for_earlier_errors(run, write_model):
    weight = normal(70, 40, seed=1)
    weight[normal(70, 40, seed=2) > 0.5] = 0
    model = write_model(
        "m (float[N, 75] x) => (float[N, 40] y) { a = MatMul(x, v) y = MatMul(a, w) }",
        {"v": (75, 70), "w": weight},
    )
    result = run("quantize", model, {"x": correlated(512, 75)}, rounding="gptq", layers_per_round=1)
    assert np.count_nonzero(codes_of(result, "y")[weight == 0]) == 0


@pytest.mark.parametrize("normalizes", [True, False])
def test_smoothing_spares_the_weights_of_large_inputs(run, write_model, normalizes):
    sizes = np.ones(64, np.float32)
    sizes[::16] = 20
    source = "n = LayerNormalization(x, g)" if normalizes else "n = Abs(x)"
    model = write_model(
        f"m (float[N, 64] x) => (float[N, 48] y) {{ {source} y = MatMul(n, w) }}",
        {"w": (64, 48)} | ({"g": sizes} if normalizes else {}),
    )
    inputs = {"x": normal(512, 64) * (1 if normalizes else sizes)}
    plain = run("quantize_weights", model, inputs).sqnr()
    result = run("quantize_weights", model, inputs, smooth=True)
    assert result.sqnr() > plain + 2
    detail = result.layers["y"]["detail"]
    assert "smoothed with alpha" in detail
    assert detail.endswith("by a Mul") != normalizes


@pytest.mark.parametrize(
    ("step", "keys"),
    [
        ("quantize", {"rounding": "gptq"}),
        ("quantize_weights", {"rounding": "adaround", "smooth": 0.5}),
    ],
)
def test_the_same_bytes_at_any_rank_count(quantize, chain, step, keys):
    steps = [{step: FOUR_BITS[step] | keys}]
    files = {quantize(*chain, steps=steps, ranks=ranks).path.read_bytes() for ranks in (None, 2)}
    assert len(files) == 1
