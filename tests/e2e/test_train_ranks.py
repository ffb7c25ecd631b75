"""Training writes the same bytes at any count of ranks and threads."""

import numpy as np
import pytest
from checkout import BUILD
from quantized import normal
from training import PLAIN_SGD

SGD = PLAIN_SGD | {"iterations": 20, "momentum": 0.9, "learning_rate": 0.02}
TEAMS = ({"ranks": 2}, {"ranks": 3, "threads": 2})


def assert_ranks_agree(train, model, arrays, options, split, teams=TEAMS, **recipe):
    alone = train(model, arrays, options, split=split, **recipe)
    for team in teams:
        together = train(model, arrays, options, split=split, **recipe, **team)
        assert together.model.read_bytes() == alone.model.read_bytes(), team
        assert together.log == alone.log
    return alone


@pytest.mark.parametrize(
    ("precision", "ranges"),
    [
        ("float32", {"activation_ranges": "lsq", "weight_ranges": "lsq"}),
        ("bfloat16", {"activation_ranges": "moving_average_abs_max", "weight_ranges": "abs_max"}),
    ],
)
def test_quantization_aware_training_on_1_2_3_and_7_ranks(train, resnet, precision, ranges):
    model, inputs = resnet
    arrays = inputs | {"labels": np.arange(32) % 10}
    options = ranges | {"iterations": 6, "learning_rate": 1e-3, "clip_norm": 1, "micro_batch": 1}
    teams = [*TEAMS, {"ranks": 7}, {"threads": 3}]
    recipe = {"before": [{"quantize": {}}], "precision": precision}
    split = {"batch_size": 9, "augment": ["flip"]}
    assert_ranks_agree(train, model, arrays, options, split, teams, **recipe)


@pytest.mark.parametrize("ranges", ["abs_max", "range_abs_max", "pact"])
def test_every_method_for_ranges(train, resnet, ranges):
    model, inputs = resnet
    arrays = inputs | {"labels": np.arange(32) % 10}
    options = {"iterations": 4, "learning_rate": 1e-3, "activation_ranges": ranges}
    split, before = {"batch_size": 6}, [{"quantize": {}}]
    assert_ranks_agree(train, model, arrays, options, split, TEAMS[1:], before=before)


def test_micro_batches_change_the_result_only_by_rounding(train, resnet):
    model, inputs = resnet
    arrays = inputs | {"labels": np.arange(32) % 10}
    whole, *cut = (
        train(
            model,
            arrays,
            SGD | {"batch_norm": "sync", "micro_batch": size},
            split={"batch_size": 8},
        )
        for size in (8, 3, 1)
    )
    for trained in cut:
        trained.assert_matches(whole.weights, 1e-4)
        assert trained.model.read_bytes() != whole.model.read_bytes()


def test_bfloat16_keeps_float32_weights_and_nearly_the_same_losses(train, resnet):
    model, inputs = resnet
    arrays = inputs | {"labels": np.arange(32) % 10}
    exact, narrow = (train(model, arrays, SGD, precision=each) for each in ("float32", "bfloat16"))
    assert narrow.model.read_bytes() != exact.model.read_bytes()
    losses = ([point["loss"] for point in run.log["curve"]] for run in (narrow, exact))
    np.testing.assert_allclose(*losses, rtol=0.01)
    assert (narrow.weights["w1"].view(np.uint32) & 0xFFFF != 0).mean() > 0.99


@pytest.mark.parametrize(("offset", "is_exact"), [(0, False), (1000, True)])
def test_auto_keeps_float32_for_a_model_that_needs_it(
    monkeypatch, train, write_model, offset, is_exact
):
    """The model takes an offset off its input only after the first product."""
    monkeypatch.setenv("WRING_PROGRAM", str(BUILD / "tests/emulated_wring"))  # it has bfloat16
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    first = normal(16, 1500)
    model = write_model(
        """offset (float[N, 16] x) => (float[N, 1500] y) {
            h = Gemm(x, first, bias)
            y = MatMul(h, second)
        }""",
        {"first": first, "bias": -offset * first.sum(0), "second": (1500, 1500)},
    )
    arrays = {"x": normal(2, 16, seed=1) + offset, "labels": normal(2, 1500)}
    options = PLAIN_SGD | {"iterations": 1, "loss": "mse", "learning_rate": 1e-9}
    auto, exact = (train(model, arrays, options, precision=each) for each in ("auto", "float32"))
    assert (auto.log["curve"] == exact.log["curve"]) == is_exact
    assert ("products stay float32" in auto.messages) == is_exact


def test_a_batch_norm_that_the_loss_does_not_reach_keeps_its_statistics(train, write_model):
    model = write_model(
        """heads (float[N, 4] x) => (float[N, 3] y, float[N, 3] z) {
            h = MatMul(x, w)
            a = Relu(h)
            y = BatchNormalization(a, gain, bias, mean, variance)
            b = Tanh(h)
            z = BatchNormalization(b, gain, bias, other_mean, other_variance)
        }""",
        {"w": (4, 3), "bias": (3,), "mean": (3,), "other_mean": (3,)}
        | {name: np.ones(3, np.float32) for name in ("gain", "variance", "other_variance")},
    )
    trained = train(model, samples(8), SGD | {"batch_norm": "sync"}, ranks=2)
    assert trained.changed - {"gain"} == {"w", "bias", "mean", "variance"}


def test_ranks_that_get_no_micro_batch_are_told_of(train, write_model):
    options, split = SGD | {"micro_batch": 4}, {"batch_size": 8}
    trained = train(dense(write_model, "N"), samples(16), options, split=split, ranks=3)
    assert "2 micro-batches of up to 4, for 3 ranks; to use all, lower" in trained.messages


def test_uneven_batches_with_synchronized_batch_norm_and_ignored_labels(train, resnet):
    """Batches of 5 and, last in each epoch, of 2: fewer than the ranks."""
    model, inputs = resnet
    arrays = inputs | {"labels": np.random.default_rng(0).integers(-1, 4, 32)}
    options = SGD | {"batch_norm": "sync", "ignore_label": -1, "weight_decay": 0.01}
    alone = assert_ranks_agree(train, model, arrays, options, {"batch_size": 5})
    assert {"w0", "gamma", "mean", "variance", "b5"} <= alone.changed


def test_many_buckets_with_accumulation_clipping_and_masks(train, write_model):
    model = write_model(
        """language (int64[N, T] tokens) => (float[N, T, 9] logits) {
            a = Gather(table, tokens)
            b = MatMul(a, wide)
            c = Tanh(b)
            d = MatMul(c, square)
            e = LayerNormalization(d, gain, bias)
            logits = MatMul(e, head)
        }""",
        {"table": (9, 8), "wide": (8, 1030), "square": (1030, 1030), "head": (1030, 9)}
        | dict.fromkeys(["gain", "bias"], (1030,)),
    )
    random = np.random.default_rng(0)
    arrays = {
        "tokens": random.integers(0, 9, (9, 6)),
        "real": np.arange(6) < random.integers(1, 7, (9, 1)),
    }
    options = SGD | {"accumulate": 2, "clip_norm": 1, "iterations": 6}
    split = {"batch_size": 4, "mask": "real"}
    assert len(assert_ranks_agree(train, model, arrays, options, split, TEAMS[1:]).changed) == 6


def test_a_branch_that_a_rank_did_not_take_counts_as_zero(train, write_model):
    """Each micro-batch has one sample, and takes its own branch."""
    model = write_model(
        """branching (float[N, 3] x) => (float[N, 2] y) {
            h = MatMul(x, first)
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = up () => (float[N, 2] a) { a = MatMul(h, outer) },
                else_branch = down () => (float[N, 2] b)
                    <float[3, 2] inner = {0.1, 0.2, 0.3, -0.4, 0.6, 0.7}> { b = MatMul(h, inner) }
            >
        }""",
        {"first": (3, 3), "outer": (3, 2), "zero": np.array(0, np.float32)},
    )
    signs = np.array([[1], [-1], [-1], [1], [1], [1]], np.float32)
    arrays = {"x": np.abs(normal(6, 3)) * signs, "labels": normal(6, 2)}
    options = SGD | {"loss": "mse"}
    one_by_one = train(
        model, arrays, options | {"accumulate": 2}, split={"batch_size": 1, "shuffle": False}
    )
    assert one_by_one.changed == {"first", "outer", "inner"}
    in_pairs = train(model, arrays, options, split={"batch_size": 2, "shuffle": False}, ranks=2)
    in_pairs.assert_matches(one_by_one.weights)


def dense(write_model, rows):
    return write_model(
        f"""dense (float[{rows}, 4] x) => (float[{rows}, 3] y) {{
            a = Gemm(x, w1, b1)
            b = BatchNormalization(a, gamma, b1, b1, gamma)
            c = Tanh(b)
            y = Gemm(c, w2)
        }}""",
        {"w1": (4, 6), "b1": (6,), "w2": (6, 3), "gamma": np.ones(6, np.float32)},
        name=f"dense{rows}.onnx",
    )


def samples(count, seed=0):
    x = normal(count, 4, seed=seed)
    return {"x": x, "labels": x[:, :3].argmax(1)}


def test_a_fixed_batch_size_gives_what_a_dynamic_one_does(train, write_model):
    split = {"batch_size": 7}
    dynamic = train(dense(write_model, "N"), samples(16), SGD, split=split)
    fixed = dense(write_model, 3)
    for ranks in (None, 2):
        train(fixed, samples(16), SGD, split=split, ranks=ranks).assert_matches(dynamic.weights)


@pytest.mark.parametrize("batch_size", [5, 18])
def test_a_fixed_batch_size_synchronizes_batches_of_any_size(train, write_model, batch_size):
    options, split = SGD | {"batch_norm": "sync"}, {"batch_size": batch_size}
    dynamic = train(dense(write_model, "N"), samples(18), options, split=split)
    fixed = assert_ranks_agree(train, dense(write_model, 5), samples(18), options, split, TEAMS[:1])
    fixed.assert_matches(dynamic.weights, 1e-4)


def test_a_batch_of_one_value_is_normalized_by_the_running_statistics(train, write_model):
    model, split = dense(write_model, "N"), {"batch_size": 1}
    frozen = train(model, samples(8), SGD, split=split)
    synchronized = train(model, samples(8), SGD | {"batch_norm": "sync"}, split=split, ranks=2)
    synchronized.assert_matches(frozen.weights)


def test_a_folder_of_batches_and_the_choice_on_tune(train, write_model):
    model = dense(write_model, "N")
    batches = [samples(count, seed=count) for count in (5, 3, 8)]
    options = SGD | {"batch_norm": "sync"}
    alone = assert_ranks_agree(train, model, batches, options, None, TEAMS[:1], tune=batches)
    assert alone.log["kept_iteration"] > 0


def test_one_rank_failing_in_a_step_stops_them_all(train, write_model):
    model = write_model(
        "lookup (int64[N] x) => (float[N, 3] y) { [find] y = Gather(table, x) }", {"table": (5, 3)}
    )
    arrays = {"x": np.array([1] * 23 + [9]), "labels": np.zeros(24, np.int64)}
    split = {"batch_size": 6, "shuffle": False}
    message = train(model, arrays, SGD, split=split, ranks=3, status=2)
    assert "training: 20 steps" in message
    assert message.count("'find'") == 1


@pytest.mark.parametrize(("array", "value", "status"), [("labels", 7, 2), ("x", np.nan, 1)])
def test_one_rank_meeting_a_bad_sample_stops_them_all(train, write_model, array, value, status):
    arrays = samples(24)
    arrays[array][23] = value
    result = train(
        dense(write_model, "N"),
        arrays,
        SGD | {"batch_norm": "sync"},
        split={"batch_size": 6, "shuffle": False},
        ranks=3,
        status=status,
    )
    if status == 2:
        assert result.count("labels[23]: label 7") == 1
    else:
        assert "the loss was not finite in step 4" in result.log["failure"]
        assert all(np.isfinite(value).all() for value in result.weights.values())
