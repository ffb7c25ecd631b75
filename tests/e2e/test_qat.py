"""Training a quantized model, against NumPy and ONNX Runtime."""

import itertools
from functools import partial

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qat_rules import Grid, descend
from quantized import normal, run_model

PLAIN_SGD = {"optimizer": "sgd", "momentum": 0, "schedule": "constant", "warmup": 0}
MOVING = "moving_average_abs_max"
METHODS = [MOVING, "range_abs_max", "abs_max", "pact", "lsq"]


@pytest.fixture
def qat(quantize, tmp_path):
    """qat(model, arrays, options, *trainings, batch_size=8, **recipe) gives a Quantized.

    It calibrates on the first batch of `arrays`, and trains on all of them, in order.
    """
    numbers = itertools.count()

    def run(model, arrays, options, *trainings, batch_size=8, **recipe):
        paths = [tmp_path / f"{split}{next(numbers)}.npz" for split in ("calibration", "train")]
        np.savez(paths[0], x=arrays["x"][:batch_size])
        np.savez(paths[1], **arrays)
        data = {
            "calibration": paths[0],
            "train": {"path": paths[1], "batch_size": batch_size, "shuffle": False},
        }
        steps = [{"quantize": options}, *({"train": {"loss": "mse"} | keys} for keys in trainings)]
        return quantize(model, {"x": arrays["x"]}, data=data, steps=steps, threads=1, **recipe)

    return run


@pytest.fixture
def chain(write_model):
    """Two products, and six batches whose sizes swing."""
    weights = {"w1": normal(6, 5, seed=1) / 2, "w2": normal(5, 3, seed=2) / 2}
    model = write_model(
        """chain (float[N, 6] x) => (float[N, 3] y) {
            [first] h = MatMul(x, w1)
            [second] y = MatMul(h, w2)
        }""",
        weights,
    )
    sizes = np.repeat(np.float32([1, 2, 0.7, 1.5, 0.5, 0.3]), 8)[:, None]
    return model, {"x": (normal(48, 6) + 0.4) * sizes, "labels": normal(48, 3, seed=3)}, weights


def grid_of(result, layer, position=0):
    return result.scale(layer, position).tolist(), result.zero_point(layer, position).tolist()


@pytest.mark.parametrize(
    "activations, weights, symmetry",
    [
        (MOVING, "channel_wise_abs_max", "asymmetric"),
        (MOVING, "fixed", "symmetric"),
        ("range_abs_max", "abs_max", "asymmetric"),
        ("range_abs_max", "lsq", "symmetric"),
        ("abs_max", "channel_wise_abs_max", "asymmetric"),
        ("pact", "abs_max", "asymmetric"),
        ("lsq", "lsq", "asymmetric"),
        ("fixed", "fixed", "asymmetric"),
    ],
)
def test_each_method_follows_its_rule(qat, chain, activations, weights, symmetry):
    model, arrays, values = chain
    options = {"activation_bits": 4, "weight_bits": 5, "activations": symmetry}
    keys = PLAIN_SGD | {"learning_rate": 0.1, "epochs": 1}
    keys |= {"activation_ranges": activations, "weight_ranges": weights}
    keys |= {MOVING: {"moving_rate": 0.7}, "range_abs_max": {"window_size": 3}}.get(activations, {})
    before, after = qat(model, arrays, options), qat(model, arrays, options, keys)

    layers = {
        name: (
            Grid(*grid_of(before, name), (0, 15), activations, symmetry == "symmetric", 0.7, 3),
            Grid(before.scale(name, 1), 0, (-15, 15), weights),
            values[weight].astype(np.float64),
        )
        for name, weight in [("first", "w1"), ("second", "w2")]
    }
    batches = zip(np.split(arrays["x"], 6), np.split(arrays["labels"], 6), strict=True)
    descend(list(layers.values()), batches, 0.1)
    for name, (inputs, grid, trained) in layers.items():
        assert_allclose(grid_of(after, name), (inputs.scale, inputs.zero), rtol=2e-5)
        grid.round_weights(trained)
        assert_allclose(after.scale(name, 1), grid.scale, rtol=2e-5)
        assert_array_equal(after.codes(name), grid.clamped)
        moved = abs(after.scale(name, 0) / before.scale(name, 0) - 1)
        assert moved == 0 if activations == "fixed" else moved > 1e-3


@pytest.mark.parametrize("method", [MOVING, "lsq"])
def test_ranks_agree_even_when_one_has_no_sample(qat, chain, method):
    model, arrays, _ = chain
    arrays = {name: array[:16] for name, array in arrays.items()}  # batches of 7, 7 and 2
    keys = {"epochs": 2, "learning_rate": 0.01, "activation_ranges": method, "weight_ranges": "lsq"}
    one, three = (qat(model, arrays, {}, keys, batch_size=7, ranks=n) for n in (None, 3))
    for layer, position in itertools.product(["first", "second"], [0, 1]):
        assert_allclose(grid_of(three, layer, position), grid_of(one, layer, position), rtol=1e-4)


def test_dynamic_activations_train_alike_on_any_ranks(qat, chain):
    model, arrays, _ = chain
    keys = {"epochs": 8, "learning_rate": 0.03}
    options = {"activations": "dynamic"}
    before = qat(model, arrays, options)
    one, three = (qat(model, arrays, options, keys, batch_size=23, ranks=n) for n in (None, 3))
    outputs = [run_model(result.path, result.inputs)[0] for result in (before, one, three)]
    assert_allclose(outputs[2], outputs[1], atol=1e-4)
    errors = [np.mean((output - arrays["labels"]) ** 2) for output in outputs]
    assert errors[1] < 0.7 * errors[0]
    assert one.count("DynamicQuantizeMatMul") == 2


def test_values_that_are_not_finite_or_all_zero_move_no_range(qat, chain):
    model, arrays, _ = chain
    x = arrays["x"]
    x[33, 1], x[34, 2], x[40:] = np.inf, -np.inf, 0
    keys = {"epochs": 1, "learning_rate": 0, "activation_ranges": "abs_max"}
    finite = x[32:40][np.isfinite(x[32:40])]
    assert_allclose(qat(model, arrays, {}, keys).scale("first", 0), np.ptp(finite) / 255, rtol=1e-6)


def test_padding_moves_no_range(train, write_model):
    model = write_model(
        "tagger (float[N, T, 4] x) => (float[N, T, 3] y) { y = MatMul(x, w) }", {"w": (4, 3)}
    )
    mask = np.arange(5) < np.array([[5], [2], [3]])
    x = np.where(mask[..., None], normal(3, 5, 4), np.float32(100))
    arrays = {"x": x, "labels": normal(3, 5, 3), "real": mask}
    keys = {"loss": "mse", "activation_ranges": "abs_max"}
    trained = train(model, arrays, keys, split={"mask": "real"}, before=[{"quantize": {}}])
    (rounding,) = (node for node in onnx.load(trained.model).graph.node if node.input[0] == "x")
    assert_allclose(trained.weights[rounding.input[1]], np.ptp(x[mask]) / 255, rtol=1e-6)


def test_training_starts_from_the_model_that_it_is_given(qat, resnet):
    model, inputs = resnet
    arrays = {"x": inputs["x"], "labels": normal(32, 10)}
    options = {"weight_bits": 3, "activation_bits": 4}
    given, idle = (qat(model, arrays, options, *keys) for keys in ([], [{"learning_rate": 0}]))
    assert_array_equal(*(run_model(result.path, inputs)[0] for result in (idle, given)))


def test_some_keys_imply_methods_that_follow_the_extremes(qat, chain):
    keys = {"learning_rate": 0.01}
    for given, implied in [
        ({"moving_rate": 0.5}, {"activation_ranges": MOVING}),
        ({"window_size": 2}, {"activation_ranges": "range_abs_max"}),
        (
            {"initialize": "random"},
            {"activation_ranges": MOVING, "weight_ranges": "channel_wise_abs_max"},
        ),
    ]:
        short, full = (qat(*chain[:2], {}, keys | given | more) for more in ({}, implied))
        assert short.path.read_bytes() == full.path.read_bytes()


@pytest.mark.parametrize("method", [MOVING, "lsq"])
def test_tied_given_and_frozen_grids(qat, chain, method):
    model, arrays, _ = chain
    keys = {"epochs": 1, "learning_rate": 0.01, "activation_ranges": method}
    before = qat(model, arrays, {"tie": ["x", "h"]})
    tied = qat(model, arrays, {"tie": ["x", "h"]}, keys, keys)
    assert grid_of(tied, "first") == grid_of(tied, "second") != grid_of(before, "first")

    given = qat(model, arrays, {"scales": {"h": {"scale": 0.25, "zero_point": 9}, "w2": 0.5}}, keys)
    assert (grid_of(given, "second"), given.scale("second", 1)) == ((0.25, 9), 0.5)

    before = qat(model, arrays, {"weight_bits": 5})
    frozen = qat(model, arrays, {"weight_bits": 5}, keys | {"freeze": ["first"]})
    for position in (0, 1):
        assert grid_of(frozen, "first", position) == grid_of(before, "first", position)
        assert grid_of(frozen, "second", position) != grid_of(before, "second", position)


def training_graph_sqnr(qat, model, arrays, options, keys, saved):
    """Of the graph that training ends with, against `saved`: the loss of one more, idle step."""
    size = len(saved)
    idle = keys | {"iterations": 1, "learning_rate": 0, "labels": "saved"}
    result = qat(model, arrays | {"saved": saved}, options, keys, idle, batch_size=size)
    loss = result.report["steps"][-1]["training"]["curve"][-1]["loss"]
    return 10 * np.log10(np.mean(saved**2) / max(loss, 1e-30))


@pytest.mark.parametrize("method", METHODS)
def test_the_saved_model_is_the_trained_one_and_still_fuses(qat, resnet, wring, tmp_path, method):
    model, inputs = resnet
    arrays = {"x": inputs["x"][:8] * 6, "labels": normal(8, 10, seed=1) * 20}
    keys = {"iterations": 8, "learning_rate": 0.003, "activation_ranges": method}
    keys |= {"weight_ranges": "channel_wise_abs_max"}
    before, after = qat(model, arrays, {}), qat(model, arrays, {}, keys)
    assert (
        after.kernels
        == before.kernels
        == qat(model, arrays, {}, keys | {"weight_ranges": "lsq"}).kernels
    )
    assert (after.float_convolutions, after.count("Relu", "Clip")) == (0, 0)
    assert 5 < after.scale("pointwise", 0) * np.float64(255) <= 6
    assert grid_of(after, "pool") == grid_of(after, "/block/conv1") != grid_of(before, "pool")

    np.savez(tmp_path / "x.npz", x=arrays["x"])
    wring("predict", after.path, "x.npz", "y.npz")
    saved = np.load(tmp_path / "y.npz")["y"]
    assert_allclose(run_model(after.path, after.inputs)[0], saved, atol=0.01 * np.abs(saved).max())
    assert training_graph_sqnr(qat, model, arrays, {}, keys, saved) > 45
    (untrained,) = run_model(before.path, after.inputs)
    assert np.mean((saved - arrays["labels"]) ** 2) < np.mean((untrained - arrays["labels"]) ** 2)


def test_with_float_biases_the_saved_model_is_exactly_the_trained_one(qat, resnet, wring, tmp_path):
    model, inputs = resnet
    arrays = {"x": inputs["x"][:8] * 6, "labels": normal(8, 10, seed=1) * 20}
    keys, for_tensorrt = {"iterations": 8, "learning_rate": 0.003}, partial(qat, target="tensorrt")
    np.savez(tmp_path / "x.npz", x=arrays["x"])
    wring("predict", for_tensorrt(model, arrays, {}, keys).path, "x.npz", "y.npz")
    saved = np.load(tmp_path / "y.npz")["y"]
    assert training_graph_sqnr(for_tensorrt, model, arrays, {}, keys, saved) > 100


def test_a_convolution_with_replicate_padding(qat, write_model):
    model = write_model(
        """g (float[N, 2, 6, 6] x) => (float[N, 3, 6, 6] y) {
            [inner] a = Conv(x, w1, b1)
            b = Relu(a)
            c = Pad<mode = "edge">(b, pads)
            [padded] y = Conv(c, w2, b2)
        }""",
        {"w1": (8, 2, 1, 1), "b1": (8,), "w2": (3, 8, 3, 3), "b2": (3,)}
        | {"pads": np.array([0, 0, 1, 1] * 2)},
    )
    x = normal(16, 2, 6, 6)
    shifted = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")[:, [0, 1, 0], :6, 2:]
    result = qat(model, {"x": x, "labels": shifted}, {}, {"epochs": 100, "learning_rate": 0.03})
    (y,) = run_model(result.path, {"x": x})
    assert result.float_convolutions == 0
    assert np.mean((y - shifted)[:, :, 0] ** 2) < 0.02  # in the row that only the padding explains


@pytest.mark.parametrize("method", ["abs_max", "lsq"])
def test_quantizers_in_branches_train(qat, write_model, method):
    model = write_model(
        """g (float[1, 8] x) => (float[1, 4] y) {
            top = ReduceMax<keepdims = 0>(x)
            is_small = Less(top, limit)
            y = If(is_small) <
                then_branch = t () => (float[1, 4] a) { [small] a = MatMul(x, w1) },
                else_branch = e () => (float[1, 4] b) { [large] b = MatMul(x, w2) }
            >
        }""",
        {"w1": (8, 4), "w2": (8, 4), "limit": np.array(4, np.float32)},
    )
    x = normal(9, 8)
    x[[1, 5]] = np.abs(x[[1, 5]]) * [[10], [20]]  # the last batch leaves this branch out
    arrays = {"x": x, "labels": normal(9, 4, seed=1)}
    keys = {"epochs": 1, "learning_rate": 0.03, "activation_ranges": method}
    unsmoothed = {"smooth": False}  # so that the ranges are those of x itself
    before = qat(model, arrays, unsmoothed, batch_size=3)
    one, two = (qat(model, arrays, unsmoothed, keys, batch_size=3, ranks=n) for n in (None, 2))
    for layer in ("small", "large"):
        assert grid_of(one, layer) != grid_of(before, layer)
        assert not np.array_equal(one.codes(layer), before.codes(layer))
        assert_allclose(grid_of(two, layer), grid_of(one, layer), rtol=1e-4)
    if method == "abs_max":
        scales = [two.scale(layer, 0) for layer in ("small", "large")]
        assert_allclose(scales, [np.ptp(x[6:]) / 255, x[5].max() / 255], rtol=1e-6)
    assert two.integer_products == 2


def test_a_key_of_another_method_is_refused(qat, chain):
    message = qat(*chain[:2], {}, {"activation_ranges": "lsq", "window_size": 5}, status=2)
    assert "window_size: this applies only with activation_ranges: range_abs_max" in message


def test_from_random_weights_through_a_batch_norm(quantize, resnet, tmp_path):
    model, inputs = resnet
    labels = np.arange(32) % 3
    x = inputs["x"] + np.eye(3, dtype=np.float32)[labels, :, None, None]
    np.savez(tmp_path / "train.npz", x=x, labels=labels)
    train = {"path": tmp_path / "train.npz", "batch_size": 8, "augment": ["crop", "flip"]}
    steps = [
        {"train": {"initialize": "random", "iterations": 2}},
        {"quantize": {}},
        {"train": {"iterations": 40, "learning_rate": 0.003}},
    ]
    data = {"calibration": train["path"], "train": train}
    result = quantize(model, {"x": x}, data=data, steps=steps, threads=1)
    assert result.float_convolutions == result.count("BatchNormalization") == 0
    assert_array_equal(run_model(result.path, {"x": x})[0].argmax(1), labels)
