"""`rounding: adaround`, against NumPy and ONNX Runtime."""

import itertools

import numpy as np
import pytest
from quantized import normal, run_model
from solved import codes_of, correlated, curvature, smooth_images
from wording import lacks

NEAREST = {"weight_bits": 4}
ADAROUND = NEAREST | {"rounding": "adaround"}


def sparse(*shape):
    return normal(*shape, seed=3) * (normal(*shape, seed=4) > 0)


def test_it_beats_nearest_rounding_on_other_data(quantize, resnet):
    model, _ = resnet
    inputs, others = ({"x": smooth_images(64, 3, 16, 16, seed=seed)} for seed in (1, 2))
    nearest, solved = (quantize(model, inputs, options) for options in (NEAREST, ADAROUND))
    assert solved.sqnr(others) > nearest.sqnr(others) + 5
    assert solved.report["sqnr_db"] == pytest.approx(solved.sqnr(), abs=1)
    assert solved.kernels == nearest.kernels
    details = [layer["detail"] for layer in solved.layers.values()]
    assert len(details) == 6 and all(detail.endswith("; AdaRound") for detail in details)


@pytest.mark.parametrize("bias_correction", [True, False])
@pytest.mark.parametrize(
    ("node", "weight", "shape"),
    [
        ("Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(x, w, b)", (6, 4, 3, 3), (4, 9, 9)),
        ("Conv<group = 2, dilations = [2, 2]>(x, w)", (6, 2, 3, 3), (4, 9, 9)),
        ("Conv<group = 6>(x, w, b)", (6, 1, 3, 3), (6, 9, 9)),
        ("Conv(x, w, b)", (6, 4, 5), (4, 20)),
        ("Gemm<transB = 1, alpha = 0.5>(x, w, b)", (6, 40), (40,)),
        ("Gemm(x, w)", (40, 300), (40,)),
        ("MatMul(x, w)", (530, 6), (20, 530)),
    ],
)
def test_each_kind_of_layer_gains(quantize, write_model, node, weight, shape, bias_correction):
    output = ", ".join("?" * (len(shape) + 1))
    model = write_model(
        f"m (float[N, {str(shape)[1:-1].rstrip(',')}] x) => (float[{output}] y) {{ y = {node} }}",
        {"w": weight} | ({"b": (6,)} if "b)" in node else {}),
    )
    make = smooth_images if "Conv" in node else correlated
    inputs = {"x": make(128, *shape)}
    common = {"weight_bits": 3, "bias_correction": bias_correction}
    nearest, solved = (
        quantize(model, inputs, common | {"rounding": rounding})
        for rounding in ("nearest", "adaround")
    )
    assert solved.sqnr() > nearest.sqnr() + 0.5
    assert np.array_equal(solved.scale("y", 1), nearest.scale("y", 1))
    assert np.abs(codes_of(solved, "y") - codes_of(nearest, "y")).max() == 1


def test_no_flip_or_pair_of_flips_is_better(quantize, write_model):
    weight, x = normal(10, 32, seed=5), np.round(correlated(2000, 10) * 10)
    model = write_model(
        "m (float[N, 10] x) => (float[N, 32] y) { y = MatMul(x, w) }", {"w": weight}
    )
    exact_input = {"scales": {"x": {"scale": 1, "zero_point": 128}}}
    result = quantize(model, {"x": x}, ADAROUND | exact_input)
    steps, codes = weight / result.scale("y", 1), codes_of(result, "y")
    floor, ceiling, nearest = (np.clip(to(steps), -7, 7) for to in (np.floor, np.ceil, np.round))
    assert np.all((codes == floor) | (codes == ceiling))

    def errors(candidate):
        return np.einsum("jo,jk,ko->o", candidate - steps, curvature(x), candidate - steps)

    assert errors(codes).sum() < 0.5 * errors(nearest).sum()
    for pair in itertools.combinations_with_replacement(range(10), 2):
        flipped = np.where(np.isin(range(10), pair)[:, None], floor + ceiling - codes, codes)
        assert np.all(errors(flipped) > errors(codes) - 1e-4)


def test_a_layer_makes_up_for_the_errors_before_it(quantize, write_model):
    model = write_model(
        """m (float[N, 4] x) => (float[N, 4] y) {
            [first] h = MatMul(x, v)
            [second] y = MatMul(h, w)
        }""",
        {"v": (4, 64), "w": (64, 4)},
    )
    options = ADAROUND | {"weight_bits": 3, "layers_per_round": 1}
    in_turn, together = (
        quantize(model, {"x": normal(512, 4)}, options | {"layers_per_round": size})
        for size in (1, 2)
    )
    assert in_turn.sqnr() > together.sqnr() + 6


def test_a_round_makes_up_for_an_earlier_error_once(quantize, write_model):
    """Four layers hand on the first round's error, and each could undo it by itself."""
    names = ["x", *(f"h{i}" for i in range(1, 8)), "y"]
    layers = [f"{names[i + 1]} = Gemm({names[i]}, w{i}, b{i})" for i in range(8)]
    model = write_model(
        f"m (float[N, 32] x) => (float[N, 32] y) {{ {' '.join(layers)} }}",
        {f"w{i}": np.linalg.qr(normal(32, 32, seed=i))[0] for i in range(8)}
        | {f"b{i}": (32,) for i in range(8)},
    )
    data, options = {"x": normal(4096, 32)}, ADAROUND | {"weight_bits": 4}
    two_rounds, one_round = (
        quantize(model, data, options | {"layers_per_round": size}).sqnr() for size in (4, 8)
    )
    assert two_rounds > one_round


def test_the_bias_takes_up_the_mean_error(quantize, write_model):
    model = write_model(
        "m (float[N, 5, 24] x) => (float[N, 5, 8] y) { p = MatMul(x, w) y = Add(p, b) }",
        {"w": (24, 8), "b": (8,)},
    )
    inputs = {"x": correlated(64, 5, 24) + 3}

    def mean_error(options):
        outputs = run_model(quantize(model, inputs, options).path, inputs)[0]
        return np.abs((outputs - run_model(model, inputs)[0]).mean((0, 1))).max()

    assert mean_error(ADAROUND) < 1e-4 < mean_error(ADAROUND | {"bias_correction": False}) / 10


def test_the_same_bytes_at_any_rank_and_thread_count(quantize, resnet):
    model, inputs = resnet
    options = ADAROUND | {"layers_per_round": 2}
    files = {
        quantize(
            model, inputs, options, ranks=ranks, threads=threads, split={"batch_size": 5}
        ).path.read_bytes()
        for ranks, threads in [(None, 1), (2, 1), (3, 2)]
    }
    assert len(files) == 1


def test_overrides_choose_layers_and_zeros_stay(quantize, write_model):
    weight = sparse(24, 24)
    model = write_model(
        """m (float[N, 24] x) => (float[N, 24] y) {
            [first] h = MatMul(x, v)
            [second] y = MatMul(h, w)
        }""",
        {"v": (24, 24), "w": weight},
    )
    inputs = {"x": correlated(256, 24)}
    override = {"match": "second", "rounding": "adaround", "weight_bits": 3}
    solved = quantize(model, inputs, NEAREST | {"overrides": [override]})
    nearest = quantize(model, inputs, NEAREST | {"overrides": [override | {"rounding": "nearest"}]})
    assert np.array_equal(codes_of(solved, "first"), codes_of(nearest, "first"))
    codes = codes_of(solved, "second")
    assert np.abs(codes).max() == 3 and not np.array_equal(codes, codes_of(nearest, "second"))
    assert not codes[weight == 0].any()
    assert lacks(solved.layers["first"]["detail"], "AdaRound")


def test_other_layers_keep_nearest_rounding_and_say_why(quantize, write_model):
    model = write_model(
        """m (float[N, 4, 6, 6] x) => (float[N, 4, 6, 6] y) {
            [up] a = ConvTranspose(x, u)
            [once] b = MatMul(a, shared)
            [twice] c = MatMul(b, shared)
            [left] d = MatMul(l, c)
            [batched] y = MatMul(d, stack)
        }""",
        {"u": (4, 4, 1, 1), "shared": (6, 6), "l": (6, 6), "stack": (4, 6, 6)},
    )
    inputs = {"x": normal(8, 4, 6, 6)}
    solved, nearest = (quantize(model, inputs, each, target="arm") for each in (ADAROUND, NEAREST))
    assert solved.path.read_bytes() == nearest.path.read_bytes()
    reasons = {"up": "ConvTranspose", "once": "shares", "left": "first", "batched": "not a matrix"}
    for layer, reason in reasons.items():
        assert reason in solved.layers[layer]["detail"].partition("nearest rounding, since")[2]


def test_check_counts_the_passes(wring, write_recipe, classifier):
    recipe = classifier.recipe | {"steps": [{"quantize": ADAROUND | {"layers_per_round": 2}}]}
    plan = wring("check", write_recipe(recipe)).stdout
    assert "AdaRound" in plan and "3 calibration passes" in plan


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "adarond"}, "did you mean 'adaround'"),
        ({"damping": 0.1}, "serves only `rounding: gptq` or `adaround`"),
        (ADAROUND | {"layers_per_round": 0}, "layers_per_round"),
        (ADAROUND | {"activations": "dynamic"}, "does not go with `activations: dynamic`"),
    ],
)
def test_mistakes_are_named(quantize, resnet, options, message):
    assert message in quantize(*resnet, options, status=2)
