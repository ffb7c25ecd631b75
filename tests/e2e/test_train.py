"""The `train` step on one rank: its optimizers, what it trains, and how it stops."""

import os
import re

import numpy as np
import onnx
import pytest
from linear_models import IN_ORDER, classes, softmax
from quantized import normal, run_model
from training import PLAIN_SGD, constants_of
from wording import lacks


def rate_at(options, step, total):
    warmup = options["warmup"]
    factor = min(1, (step + 1) / warmup) if warmup else 1
    if options["schedule"] == "cosine" and step >= warmup:
        factor = (1 + np.cos(np.pi * (step - warmup) / (total - warmup))) / 2
    if options["schedule"] == "step":
        factor *= options["gamma"] ** sum(step >= at for at in options["milestones"])
    return options["learning_rate"] * factor


def optimize(weights, batches, options):
    """Least squares, by the algorithms in PyTorch's manual."""
    weights = {name: value.astype(np.float64) for name, value in weights.items()}
    first, second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)
    for step, (x, labels) in enumerate(batches):
        error = 2 * (x @ weights["w"] + weights["b"] - labels) / labels.size
        gradients = {"w": x.T @ error, "b": error.sum(0)}
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        rate = rate_at(options, step, len(batches))
        for name, unclipped in gradients.items():
            gradient = unclipped * min(1, options.get("clip_norm", np.inf) / (norm + 1e-6))
            decay = options.get("weight_decay", 0) * (name == "w") * weights[name]
            if options["optimizer"] == "adamw":
                weights[name] = weights[name] - rate * decay
            else:
                gradient = gradient + decay
            if options["optimizer"] == "sgd":
                first[name] = options["momentum"] * first[name] + gradient
                ahead = gradient + options["momentum"] * first[name]
                direction = ahead if options.get("nesterov") else first[name]
            else:
                beta1, beta2 = options.get("beta1", 0.9), options.get("beta2", 0.999)
                first[name] = beta1 * first[name] + (1 - beta1) * gradient
                second[name] = beta2 * second[name] + (1 - beta2) * gradient**2
                size = np.sqrt(second[name] / (1 - beta2 ** (step + 1)))
                direction = first[name] / (1 - beta1 ** (step + 1))
                direction = direction / (size + options.get("epsilon", 1e-8))
            weights[name] = weights[name] - rate * direction
    return weights


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "sgd", "momentum": 0},
        {"optimizer": "sgd", "momentum": 0.9, "weight_decay": 0.1, "clip_norm": 1.5},
        {"optimizer": "sgd", "momentum": 0.8, "nesterov": True, "schedule": "cosine", "warmup": 3},
        {"optimizer": "adam", "weight_decay": 0.1, "beta1": 0.8, "beta2": 0.9, "epsilon": 0.01},
        {"optimizer": "adamw", "weight_decay": 0.1, "clip_norm": 0.5, "warmup": 2},
        {"optimizer": "adamw", "schedule": "step", "milestones": [2, 5], "gamma": 0.5},
    ],
    ids=lambda options: "-".join(options),
)
def test_optimizers_and_schedules_match_numpy(train, linear, options):
    options = {"learning_rate": 0.05, "schedule": "constant", "warmup": 0} | options
    x, labels = normal(10, 5), normal(10, 3, seed=1)
    model = linear()
    trained = train(
        model,
        {"x": x, "labels": labels},
        options | {"loss": "mse", "epochs": 3},
        split={"shuffle": False, "batch_size": 4},
    )
    batches = [(x[at : at + 4], labels[at : at + 4]) for at in (0, 4, 8)] * 3
    trained.assert_matches(optimize(constants_of(model), batches, options))
    rates = [point["learning_rate"] for point in trained.log["curve"]]
    assert rates == pytest.approx([rate_at(options, step, 9) for step in range(9)])


def test_accumulation_equals_a_larger_batch(train, resnet):
    model, inputs = resnet
    arrays = inputs | {"labels": classes(32, count=10) - 1}
    options = PLAIN_SGD | {"iterations": 4, "momentum": 0.9, "ignore_label": -1, "clip_norm": 1}
    whole = train(model, arrays, options, split={"batch_size": 32})
    parts = train(model, arrays, options | {"accumulate": 3}, split={"batch_size": 13})
    assert "w0" in whole.changed
    parts.assert_matches(whole.weights)


@pytest.mark.parametrize("lengths", [[3] * 5, [3, 1, 2, 3, 1]], ids=["whole", "padded"])
def test_synchronized_batch_norm_matches_numpy(train, write_model, lengths):
    model = write_model(
        """norm (float[N, 2, 3] x) => (float[N, 2, 3] y) {
            h = MatMul(x, w)
            y = BatchNormalization<momentum = 0.75>(h, gamma, beta, mean, variance)
        }""",
        {"w": (3, 3), "beta": (2,), "mean": (2,)}
        | dict.fromkeys(["gamma", "variance"], np.array([0.5, 2], np.float32)),
    )
    x, labels = normal(5, 2, 3) + 30, normal(5, 2, 3, seed=1)
    start = {name: value.astype(np.float64) for name, value in constants_of(model).items()}

    mask = np.arange(3) < np.array(lengths)[:, None]

    def unpadded(values):
        return values.transpose(0, 2, 1)[mask]

    def loss(w, gamma, beta):
        h = unpadded(x @ w)
        h = (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5)
        return np.mean((h * gamma + beta - unpadded(labels)) ** 2)

    parameters = {name: start[name] for name in ("w", "gamma", "beta")}
    expected = {name: value.copy() for name, value in parameters.items()}
    for name, value in parameters.items():
        for index, nudge in zip(np.ndindex(value.shape), np.eye(value.size) * 1e-6, strict=True):
            ends = [value + sign * nudge.reshape(value.shape) for sign in (1, -1)]
            high, low = (loss(**parameters | {name: end}) for end in ends)
            expected[name][index] -= 0.1 * (high - low) / 2e-6
    hidden = unpadded(x @ start["w"])
    expected["mean"] = 0.75 * start["mean"] + 0.25 * hidden.mean(0)

    options = PLAIN_SGD | {"loss": "mse", "batch_norm": "sync"}
    arrays = {"x": x, "labels": labels, "real": mask}
    trained = train(model, arrays, options, split=IN_ORDER | {"mask": "real"})
    trained.assert_matches(expected)
    variance = 0.75 * start["variance"] + 0.25 * hidden.var(0, ddof=1)
    np.testing.assert_allclose(trained.weights["variance"], variance, rtol=1e-5)


def test_frozen_layers_and_statistics_stay(train, resnet):
    model, inputs = resnet
    arrays = inputs | {"labels": classes(32, count=10)}
    rest = {"w0", "w3", "b3", "w4", "b4", "w5", "b5"}
    options = {"freeze": ["/block/*"], "weight_decay": 0.1, "learning_rate": 0.0001}
    assert train(model, arrays, options).changed == rest | {"gamma", "beta"}
    options |= {"freeze": ["/block/*", "norm"], "batch_norm": "sync", "initialize": "random"}
    assert train(model, arrays, options).changed == rest


def test_only_real_weights_are_trained(train, write_model, wring, tmp_path):
    angles = np.arange(4, dtype=np.float32)[:, None] * np.array([1, 0.1, 0.01], np.float32)
    model = write_model(
        """mixed (float[N, 4, 3] x) => (float[N, 1] y) {
            scaled = Mul(x, input_scale)
            shifted = Add(scaled, input_shift)
            named = Constant<value = float[3, 3] {0.3, 0.1, 0.2, 0.4, 0.9, 0.1, 0.7, 0.2, 0.6}>()
            a = MatMul(shifted, named)
            b = Add(a, positions)
            c = Add(b, mask)
            d = Mul(c, waves)
            e = Add(d, epsilon)
            f = PRelu(e, slope)
            g = Clip(f, low, high)
            h = Flatten(g)
            turned = Transpose(head)
            i = MatMul(h, turned)
            y = Add(i, bias)
            unused = MatMul(h, spare)
        }""",
        dict.fromkeys(["input_scale", "input_shift"], (3,))
        | {"positions": (4, 3), "slope": (1,), "head": (1, 12), "bias": (1,), "spare": (12, 2)}
        | {"mask": -np.tril(np.ones((4, 3), np.float32)), "waves": np.cos(angles)}
        | {"epsilon": np.array([1e-3], np.float32)}
        | {"low": np.array(-3.1, np.float32), "high": np.array(3.1, np.float32)},
    )
    trained = train(model, {"x": normal(8, 4, 3), "labels": classes(8, count=2)}, PLAIN_SGD)
    assert trained.changed == {"positions", "slope", "head", "bias"}
    assert trained.weights["named"][0, 0] != np.float32(0.3)
    assert list(trained.log["curve"][0]["terms"]) == ["bce"]
    assert "35 parameters in 5 tensors" in wring("check", tmp_path / "recipe.yaml").stdout


def test_random_weights_are_seeded_and_untied_and_learn(train, write_model):
    model = write_model(
        """fresh (float[N, 4] x) => (float[N, 4] y) {
            second_zeros = Identity(zeros)
            a = Gemm(x, w1, zeros)
            b = BatchNormalization(a, ones, second_zeros, zeros, ones)
            c = Relu(b)
            y = Gemm(c, w2, zeros)
        }""",
        dict.fromkeys(["w1", "w2"], np.zeros((4, 4), np.float32))
        | {"zeros": np.zeros(4, np.float32), "ones": np.ones(4, np.float32)},
    )
    x = normal(256, 4)
    arrays = {"x": x, "labels": x.argmax(1)}
    options = {"initialize": "random", "epochs": 20, "learning_rate": 0.05}
    first, again, other = (
        train(model, arrays, options, split={"batch_size": 32}, seed=seed) for seed in (1, 1, 2)
    )
    assert first.model.read_bytes() == again.model.read_bytes() != other.model.read_bytes()
    vectors = {value.tobytes() for value in first.weights.values() if value.ndim == 1}
    assert len(vectors) == 6
    onnx.checker.check_model(first.model, full_check=True)
    assert np.mean(run_model(first.model, {"x": x})[0].argmax(1) == arrays["labels"]) > 0.85


def test_a_model_exported_for_training_loses_its_dropout(train, linear, write_model):
    arrays = {"x": normal(7, 5), "labels": classes(7)}
    plain = train(linear(), arrays, PLAIN_SGD).weights
    model = write_model(
        """dropping (float[N, 5] x) => (float[N, 3] y) {
            d = Dropout(x, half, yes)
            y = Gemm(d, w, b)
        }""",
        {"w": (5, 3), "b": (3,), "half": np.array(0.5, np.float32), "yes": np.array(True)},
    )
    train(model, arrays, PLAIN_SGD).assert_matches(plain)


@pytest.mark.parametrize("metric", ["top1", "loss"])
def test_the_best_state_on_tune_is_kept(train, linear, metric):
    """`tune` is labelled by the model as it is after three steps."""
    model, x = linear(), normal(64, 5)
    goal = x @ normal(5, 3, seed=3)
    arrays = {"x": x, "labels": goal.argmax(1) if metric == "top1" else goal}
    options = PLAIN_SGD | {"learning_rate": 0.3} | ({} if metric == "top1" else {"loss": "mse"})
    early = train(model, arrays, options | {"iterations": 3}, split=IN_ORDER)
    halfway = run_model(early.model, {"x": x})[0] + 0.01 * normal(64, 3)
    tune = {"x": x, "labels": halfway.argmax(1) if metric == "top1" else halfway}
    trained = train(
        model, arrays, options | {"iterations": 30, "tune_every": 1}, split=IN_ORDER, tune=tune
    )
    scores = [point["metric"] for point in trained.log["curve"]]
    kept = trained.log["kept_iteration"]
    assert trained.log["metric"] == metric
    assert 0 < kept < 30
    assert scores[kept] == (max if metric == "top1" else min)(scores)
    shorter = train(model, arrays, options | {"iterations": kept}, split=IN_ORDER)
    assert trained.model.read_bytes() == shorter.model.read_bytes()
    (y,) = run_model(trained.model, {"x": x})
    by_hand = y.argmax(1) == tune["labels"] if metric == "top1" else (y - halfway) ** 2
    assert scores[kept] == pytest.approx(by_hand.mean(), rel=1e-4)


def test_divergence_stops_with_the_last_good_state(train, linear):
    model, arrays = linear(), {"x": normal(8, 5), "labels": normal(8, 3, seed=1)}
    options = PLAIN_SGD | {"loss": "mse", "learning_rate": 1e6}
    failed = train(model, arrays, options | {"iterations": 50}, status=1, split=IN_ORDER)
    assert "not finite" in failed.log["failure"]
    assert failed.log["failure"] in failed.messages
    kept = failed.log["kept_iteration"]
    assert 0 < kept == failed.log["iterations"] - 1 < 10
    shorter = train(model, arrays, options | {"iterations": kept}, split=IN_ORDER)
    assert failed.model.read_bytes() == shorter.model.read_bytes()


def test_a_gradient_that_is_not_finite_stops_training(train, write_model):
    model = write_model(
        "steep (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }",
        {"w": np.full((2, 2), 1e-35, np.float32)},
    )
    arrays = {
        "x": np.linspace(1e38, 2e38, 6, dtype=np.float32).reshape(3, 2),
        "labels": normal(3, 2),
    }
    failed = train(model, arrays, {"loss": "mse"}, status=1)
    assert "the gradient was not finite in step 1" in failed.log["failure"]
    assert failed.changed == set()


def test_defaults_fine_tune_a_quantized_model(train, resnet):
    model, inputs = resnet
    labels = run_model(model, inputs)[0].argmin(1)
    trained = train(model, inputs | {"labels": labels}, {"epochs": 5}, before=[{"quantize": {}}])
    losses = [point["loss"] for point in trained.log["curve"][1:]]
    assert losses[-1] < losses[0]
    assert "DequantizeLinear" in {node.op_type for node in onnx.load(trained.model).graph.node}
    assert np.isfinite(run_model(trained.model, inputs)[0]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"optimizer": "rmsprop"}, "adamw"),
        ({"momentum": 0.9}, "only with `optimizer: sgd`"),
        ({"optimizer": "sgd", "beta1": 0.9}, "only with `optimizer: adam`"),
        ({"gamma": 0.5}, "only with `schedule: step`"),
        ({"loss": "mse", "label_smoothing": 0.1}, "only with `loss: cross_entropy`"),
        ({"epochs": 1, "iterations": 5}, "not both"),
        ({"iterations": 0}, "iterations"),
        ({"freeze": ["produtc"]}, "did you mean 'product'"),
        ({"freeze": ["product"]}, "`freeze` matches every layer"),
        ({"output": "z"}, "no output 'z'"),
        ({"labels": "targets"}, "targets"),
        ({"loss": "mse"}, "labels of shape [4] do not fit output 'y' of shape [4, 3]"),
        ({"next_token": True}, "needs a sequence of labels"),
        ({"tune_every": 5}, "add `tune: PATH`"),
    ],
)
def test_bad_keys_are_named(train, linear, options, message):
    arrays = {"x": normal(7, 5), "labels": classes(7)}
    assert message in train(linear(), arrays, options, status=2)


def test_bad_data_is_named(train, linear, write_recipe, wring):
    x = normal(7, 5)
    before = [{"quantize": {}}]
    message = train(linear(), {"x": x}, {}, status=2, before=before)
    assert "the data has no 'labels'" in message
    assert lacks(message, "calibrating")
    assert "set `loss`" in train(linear(), {"x": x, "labels": normal(7, 3)}, {}, status=2)
    late = {"x": x, "labels": np.array([0, 1, 2, 0, 1, 3, 0])}
    message = train(linear(), late, {}, status=2, split=IN_ORDER)
    assert "labels[5]: label 3 is not one of the classes" in message
    ignored = {"x": x, "labels": np.full(7, 9)}
    assert "every label was ignored" in train(linear(), ignored, {"ignore_label": 9}, status=2)
    recipe = write_recipe({"model": linear(), "steps": ["train"]})
    assert "add `train: PATH`" in wring("check", recipe, status=2).stderr


@pytest.mark.parametrize(
    ("options", "labels", "bad", "message"),
    [
        ({}, classes(300), 3, "label 3 is not one of the classes"),
        ({"loss": "cross_entropy"}, softmax(normal(300, 3)), 2, "label 2 is not a probability"),
        ({"loss": "bce"}, classes(300, 3, count=2), -1, "label -1 is not a probability"),
        ({"loss": "mse"}, normal(300, 3), np.nan, "label nan is not finite"),
    ],
    ids=["class", "soft", "bce", "mse"],
)
def test_every_label_is_checked_before_any_step(train, linear, options, labels, bad, message):
    good = {"x": normal(300, 5), "labels": labels}
    spoilt = good | {"labels": labels.copy()}
    spoilt["labels"][[250, 290]] = bad
    files = [{name: array[at : at + 100] for name, array in spoilt.items()} for at in (0, 100, 200)]
    options = options | {"iterations": 1}
    cases = [
        (linear(), spoilt, None, "train.npz: labels[250]"),
        (linear(), files, None, "2.npz: labels[50]"),
    ]
    if options.get("loss") == "mse":  # with no metric to check them
        cases.append((linear(), good, spoilt, "tune.npz: labels[250]"))
    for model, arrays, tune, place in cases:
        found = train(model, arrays, options, status=2, tune=tune, before=[{"quantize": {}}])
        assert f"{place}: {message}" in found
        assert lacks(found, "calibrating")


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"activation_ranges": "pact"}, "nothing is quantized"),
        ({"batch_norm": "sync"}, "no batch norm is left"),
        ({"warmup": 100}, "ends after 3 steps, within its `warmup` of 100"),
        ({"schedule": "step", "milestones": [2, 30]}, "before its milestone at 30"),
    ],
)
def test_keys_that_do_nothing_are_warned_of(train, linear, options, warning):
    arrays = {"x": normal(7, 5), "labels": classes(7)}
    messages = train(linear(), arrays, options | {"iterations": 3}).messages
    assert messages.count("warning") == 1
    assert warning in messages


@pytest.mark.parametrize(
    ("settings", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "passive"}, "0")]
)
def test_threads_spin_briefly_unless_the_user_chooses(wring, settings, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    shown = wring("--version", env=environment | settings | {"OMP_DISPLAY_ENV": "verbose"}).stderr
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown)[-1] == spins


def test_an_operator_with_no_gradient_is_found_before_any_step(train, write_model):
    model = write_model(
        """determinant (float[N, 2, 2] x) => (float[N] y) {
            h = MatMul(x, w)
            [volume] y = Det(h)
        }""",
        {"w": (2, 2)},
    )
    arrays = {"x": normal(6, 2, 2), "labels": normal(6)}
    message = train(model, arrays, {"loss": "mse"}, status=2, before=[{"quantize": {}}])
    assert "'volume'" in message
    assert "gradient" in message
    assert lacks(message, "calibrating")
