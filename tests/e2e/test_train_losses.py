"""The `train` step's losses, against NumPy."""

import numpy as np
import pytest
from linear_models import IN_ORDER, classes, softmax
from quantized import normal
from training import PLAIN_SGD, constants_of
from wording import lacks


def cross_entropy(scores, labels, smoothing=0.0):
    """Like each loss here, it gives the mean and its gradient. Negative labels do not count."""
    count = scores.shape[-1]
    shares = np.eye(count)[np.maximum(labels, 0)] if labels.ndim < scores.ndim else labels
    counted = (labels >= 0)[..., None] if labels.ndim < scores.ndim else np.ones((len(labels), 1))
    shares = shares * (1 - smoothing) + smoothing / count
    loss = -np.sum(counted * shares * np.log(softmax(scores)))
    return loss / counted.sum(), counted * (softmax(scores) - shares) / counted.sum()


def bce(scores, labels):
    chance, counted = 1 / (1 + np.exp(-scores)), labels >= 0
    losses = -labels * np.log(chance) - (1 - labels) * np.log(1 - chance)
    return losses[counted].mean(), counted * (chance - labels) / counted.sum()


def l1(scores, labels):
    counted = labels != -1
    error = scores - labels
    return np.abs(error)[counted].mean(), counted * np.sign(error) / counted.sum()


def smoothed(scores, labels):
    return cross_entropy(scores, labels, 0.2)


def by_row(scores, labels):
    return cross_entropy(scores, np.where(labels.max(1) < 0, -1, labels.argmax(1)))


SOME_IGNORED = np.array([0, -1, 2, 1, -1, 1, 0])
ONE_HOT_OR_IGNORED = np.where(SOME_IGNORED[:, None] < 0, -1, np.eye(3)[SOME_IGNORED])
FLAGS = classes(7, 3, seed=1) - 1


@pytest.mark.parametrize(
    ("ending", "options", "labels", "reference"),
    [
        ("Identity(s)", {}, classes(7), cross_entropy),
        ("Softmax(s)", {}, classes(7), cross_entropy),
        ("LogSoftmax(s)", {"ignore_label": -1}, SOME_IGNORED, cross_entropy),
        ("Softmax(s)", {"ignore_label": -1, "label_smoothing": 0.2}, SOME_IGNORED, smoothed),
        ("Identity(s)", {"loss": "cross_entropy"}, softmax(normal(7, 3)), cross_entropy),
        ("Identity(s)", {"loss": "bce", "ignore_label": -1}, FLAGS, bce),
        ("Sigmoid(s)", {}, np.abs(FLAGS), bce),
        ("Identity(s)", {"loss": "cross_entropy", "ignore_label": -1}, ONE_HOT_OR_IGNORED, by_row),
        ("Identity(s)", {"loss": "l1", "ignore_label": -1}, FLAGS.astype(np.float32), l1),
    ],
)
def test_losses_match_numpy(train, linear, ending, options, labels, reference):
    model, x = linear(ending), normal(7, 5)
    trained = train(model, {"x": x, "labels": labels}, PLAIN_SGD | options, split=IN_ORDER)
    w, b = (constants_of(model)[name] for name in "wb")
    loss, gradient = reference(x @ w + b, labels)
    assert trained.log["curve"][0]["loss"] == pytest.approx(loss, rel=1e-5)
    trained.assert_matches({"w": w - 0.1 * x.T @ gradient, "b": b - 0.1 * gradient.sum(0)})


@pytest.mark.parametrize(
    ("ending", "options"),
    [
        ("Transpose<perm = [0, 2, 1]>(s)", {"class_axis": 1}),
        ("Transpose<perm = [0, 2, 1]>(soft)", {}),
        ("Identity(s)", {}),
    ],
)
def test_classes_may_lie_along_any_axis(train, write_model, ending, options):
    model = write_model(
        f"""tagger (float[N, 3, 5] x) => (float[N, 3, 3] y) {{
            s = MatMul(x, w)
            soft = Softmax(s)
            y = {ending}
        }}""",
        {"w": (5, 3)},
    )
    x, labels, w = normal(4, 3, 5), classes(4, 3), constants_of(model)["w"]
    trained = train(model, {"x": x, "labels": labels}, PLAIN_SGD | options, split=IN_ORDER)
    gradient = cross_entropy(x @ w, labels)[1]
    trained.assert_matches({"w": w - 0.1 * np.einsum("ntf,ntc->fc", x, gradient)})


@pytest.mark.parametrize(
    ("activation", "labels", "reference"),
    [("Softmax", classes(7), cross_entropy), ("Sigmoid", np.abs(FLAGS), bce)],
)
@pytest.mark.parametrize(
    "ending",
    [
        "Clip(p, zero, one)",
        "Mean(p, p)",
        """If(yes) <then_branch = t () => (float[N, 3] a) { a = Identity(p) },
                    else_branch = e () => (float[N, 3] b) { b = Identity(p) }>""",
    ],
    ids=["Clip", "Mean", "If"],
)
def test_probabilities_are_not_taken_for_logits(
    train, write_model, ending, activation, labels, reference
):
    model = write_model(
        f"""wrapped (float[N, 5] x) => (float[N, 3] y) {{
            s = MatMul(x, w)
            p = {activation}(s)
            y = {ending}
        }}""",
        {"w": (5, 3), "zero": np.float32(0), "one": np.float32(1), "yes": np.array(True)},
    )
    x, w = normal(7, 5), constants_of(model)["w"]
    options = PLAIN_SGD | {"loss": reference.__name__}
    trained = train(model, {"x": x, "labels": labels}, options, split=IN_ORDER)
    loss, gradient = reference(x @ w, labels)
    assert trained.log["curve"][0]["loss"] == pytest.approx(loss, rel=1e-4)
    trained.assert_matches({"w": w - 0.1 * x.T @ gradient})


def test_a_language_model_predicts_the_next_unmasked_token_with_tied_weights(train, write_model):
    model = write_model(
        """language (int64[N, T] tokens) => (float[N, T, 7] logits) {
            hidden = Gather(table, tokens)
            head = Transpose(table)
            logits = MatMul(hidden, head)
        }""",
        {"table": (7, 4)},
    )
    tokens, table = classes(3, 5, count=7), constants_of(model)["table"]
    mask = np.arange(5) < np.array([[5], [2], [4]])
    arrays = {"tokens": tokens, "real": mask}
    trained = train(model, arrays, PLAIN_SGD, split=IN_ORDER | {"mask": "real"})

    hidden = table[tokens[:, :-1]]
    loss, gradient = cross_entropy(hidden @ table.T, np.where(mask, tokens, -1)[:, 1:])
    of_table = np.einsum("ntc,ntf->cf", gradient, hidden)
    np.add.at(of_table, tokens[:, :-1], gradient @ table)
    assert trained.log["curve"][0]["loss"] == pytest.approx(loss, rel=1e-5)
    trained.assert_matches({"table": table - 0.1 * of_table})
    assert set(trained.weights) == {"table"}

    arrays |= {"labels": np.where(mask, tokens, -100)}
    split = IN_ORDER | {"mask": "real"}
    assert "set `next_token: true`" in train(model, arrays, PLAIN_SGD, split=split).messages
    shifted = train(model, arrays, PLAIN_SGD | {"next_token": True}, split=split)
    shifted.assert_matches(trained.weights)
    assert lacks(shifted.messages, "warning")
