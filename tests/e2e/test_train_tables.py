"""Training tables by the rows that were used, against a NumPy reference."""

import numpy as np
import pytest
from quantized import normal
from training import PLAIN_SGD, constants_of

ROWS, BATCH, STEPS = 60, 5, 6
OPTIMIZERS = {
    "sgd": {"optimizer": "sgd", "momentum": 0.9, "nesterov": True},
    "adam": {"optimizer": "adam"},
    "adamw": {"optimizer": "adamw"},
}
SHARED = {"learning_rate": 0.05, "weight_decay": 0.1, "clip_norm": 1.5}
SHARED |= {"schedule": "constant", "warmup": 0, "loss": "mse"}


@pytest.fixture
def recommender(write_model):
    """`deep` is read twice, some indices are negative, and the last ten rows are never used."""
    model = write_model(
        """g (int64[N, 2] ids, int64[N] item) => (float[N, 1] y) <int64[1] axis = {1}> {
            [history] rows = Gather(deep, ids)
            bag = ReduceSum<keepdims = 0>(rows, axis)
            [candidate] row = Gather(deep, item)
            both = Add(bag, row)
            score = MatMul(both, w)
            [linear] bias = Gather(wide, item)
            y = Add(score, bias)
        }""",
        {"deep": (ROWS, 4), "wide": (ROWS, 1), "w": (4, 1)},
    )
    random = np.random.default_rng(0)
    ids = random.integers(ROWS - 10, size=(BATCH * STEPS, 3))
    ids[::2] -= ROWS
    return model, {"ids": ids[:, :2], "item": ids[:, 2], "labels": normal(BATCH * STEPS, 1)}


def gradients_of(weights, ids, labels):
    both = weights["deep"][ids].sum(1)
    error = 2 * (both @ weights["w"] + weights["wide"][ids[:, 2]] - labels) / len(labels)
    gradients = {name: np.zeros_like(value) for name, value in weights.items()}
    np.add.at(gradients["deep"], ids, (error @ weights["w"].T)[:, None])
    np.add.at(gradients["wide"], ids[:, 2], error)
    return gradients | {"w": both.T @ error}


def reference(model, data, kind, batch=BATCH, lazy=True, steps=STEPS):
    weights = {name: constants_of(model)[name].astype(np.float64) for name in ("deep", "wide", "w")}
    first, second = ({name: np.zeros_like(x) for name, x in weights.items()} for _ in range(2))
    rate, decay = SHARED["learning_rate"], SHARED["weight_decay"]
    for step in range(1, steps + 1):
        samples = slice((step - 1) * batch, step * batch)
        ids = np.column_stack([data["ids"], data["item"]])[samples] % ROWS
        gradients = gradients_of(weights, ids, data["labels"][samples])
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        used = {"deep": np.unique(ids), "wide": np.unique(ids[:, 2])} if lazy else {}
        for name, value in weights.items():
            rows = used.get(name, slice(None))
            gradient = gradients[name][rows] * min(1, SHARED["clip_norm"] / (norm + 1e-6))
            if kind == "adamw":
                value[rows] *= 1 - rate * decay
            else:
                gradient += decay * value[rows]
            if kind == "sgd":
                first[name][rows] = 0.9 * first[name][rows] + gradient
                value[rows] -= rate * (gradient + 0.9 * first[name][rows])
                continue
            first[name][rows] = 0.9 * first[name][rows] + 0.1 * gradient
            second[name][rows] = 0.999 * second[name][rows] + 0.001 * gradient**2
            spread = np.sqrt(second[name][rows] / (1 - 0.999**step)) + 1e-8
            value[rows] -= rate * first[name][rows] / (1 - 0.9**step) / spread
    return weights


def in_order(batch=BATCH):
    return {"batch_size": batch, "shuffle": False}


@pytest.mark.parametrize(("kind", "ranks"), [("sgd", None), ("adam", 2), ("adamw", 3)])
def test_only_used_rows_move(train, recommender, kind, ranks):
    model, data = recommender
    result = train(model, data, SHARED | OPTIMIZERS[kind], ranks, split=in_order())
    result.assert_matches(reference(model, data, kind))
    np.testing.assert_array_equal(result.weights["deep"][-10:], constants_of(model)["deep"][-10:])


def test_a_rank_without_samples_uses_no_row(train, recommender):
    model, data = recommender
    options = SHARED | OPTIMIZERS["adamw"] | {"iterations": STEPS}
    result = train(model, data, options, ranks=3, split=in_order(2))
    result.assert_matches(reference(model, data, "adamw", batch=2))


def test_accumulated_batches_make_one_step(train, recommender):
    model, data = recommender
    result = train(model, data, SHARED | OPTIMIZERS["adam"] | {"accumulate": 2}, split=in_order())
    result.assert_matches(reference(model, data, "adam", batch=2 * BATCH, steps=STEPS // 2))


def test_dense_updates_on_request(train, recommender):
    model, data = recommender
    options = SHARED | OPTIMIZERS["adamw"] | {"sparse_tables": False}
    result = train(model, data, options, split=in_order())
    result.assert_matches(reference(model, data, "adamw", lazy=False))


def test_a_failed_step_takes_back_the_rows_of_the_last_update(train, recommender):
    model, data = recommender
    data["labels"][3 * BATCH] = 1e30
    result = train(model, data, SHARED | OPTIMIZERS["sgd"], status=1, split=in_order())
    result.assert_matches(reference(model, data, "sgd", steps=2))


def test_a_table_in_a_branch_that_only_some_ranks_take(train, write_model):
    model = write_model(
        """g (int64[N] ids) => (float[N, 4] y) <int64 limit = {30}> {
            least = ReduceMin<keepdims = 0>(ids)
            test = Less(least, limit)
            y = If(test) <
                then_branch = t () => (float[N, 4] a) { a = Gather(low, ids) },
                else_branch = e () => (float[N, 4] b) { b = Gather(high, ids) }>
        }""",
        {"low": (ROWS, 4), "high": (ROWS, 4)},
    )
    ids, labels = np.array([3, 40, 3, 5]), normal(4, 4)
    options = PLAIN_SGD | {"loss": "mse"}
    result = train(model, {"ids": ids, "labels": labels}, options, ranks=2, split=in_order(2))
    expected = {name: constants_of(model)[name].copy() for name in ("low", "high")}
    for row, label in zip(ids, labels, strict=True):
        table = expected["low" if row < 30 else "high"]
        table[row] -= 0.1 * 2 * (table[row] - label) / 8
    result.assert_matches(expected)


def test_a_large_random_table_is_not_taken_for_sinusoids(train, write_model):
    table = np.random.default_rng(0).uniform(-1, 1, (20000, 8)).astype(np.float32)
    table[-1, :3] = np.sin([1, 2, 3])
    model = write_model("g (int64[N] ids) => (float[N, 8] y) { y = Gather(t, ids) }", {"t": table})
    result = train(model, {"ids": np.arange(4), "labels": normal(4, 8)}, {"loss": "mse"})
    assert result.changed == {"t"}
