"""The number of ranks changes the `train` step's result only by rounding."""

import numpy as np
import pytest
from quantized import normal
from training import PLAIN_SGD

SGD = PLAIN_SGD | {"iterations": 20, "momentum": 0.9, "learning_rate": 0.02}


def assert_ranks_agree(train, model, arrays, options, split, ranks=(2, 3)):
    alone = train(model, arrays, options, split=split)
    for count in ranks:
        together = train(model, arrays, options, split=split, ranks=count)
        together.assert_matches(alone.weights, 1e-4)
        losses = ([point["loss"] for point in run.log["curve"]] for run in (together, alone))
        np.testing.assert_allclose(*losses, atol=1e-4)
    return alone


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
    assert len(assert_ranks_agree(train, model, arrays, options, split, [3]).changed) == 6


def test_a_branch_that_a_rank_did_not_take_counts_as_zero(train, write_model):
    """With one sample in a batch, one rank trains, and the other only stands in."""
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


def test_a_fixed_batch_size_synchronizes_batches_that_fit_it(train, write_model):
    options, split = SGD | {"batch_norm": "sync"}, {"batch_size": 5}
    dynamic = train(dense(write_model, "N"), samples(18), options, split=split)
    fixed = dense(write_model, 5)
    for ranks in (None, 2):
        trained = train(fixed, samples(18), options, split=split, ranks=ranks)
        trained.assert_matches(dynamic.weights, 1e-4)
    message = train(fixed, samples(18), options, status=2)
    assert "dynamic batch axis, give data.train `batch_size: 5`" in message


def test_a_batch_of_one_value_is_normalized_by_the_running_statistics(train, write_model):
    model, split = dense(write_model, "N"), {"batch_size": 1}
    frozen = train(model, samples(8), SGD, split=split)
    synchronized = train(model, samples(8), SGD | {"batch_norm": "sync"}, split=split, ranks=2)
    synchronized.assert_matches(frozen.weights)


def test_a_folder_of_batches_and_the_choice_on_tune(train, write_model):
    model = dense(write_model, "N")
    batches = [samples(count, seed=count) for count in (5, 3, 8)]
    options = SGD | {"batch_norm": "sync"}
    alone, together = (
        train(model, batches, options, tune=batches, ranks=ranks) for ranks in (None, 2)
    )
    together.assert_matches(alone.weights, 1e-4)
    assert together.log["kept_iteration"] == alone.log["kept_iteration"] > 0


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
