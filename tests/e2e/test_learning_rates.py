"""With no `learning_rate`, trials find one, and the result is no worse than the model given."""

import json

import numpy as np
import pytest
from linear_models import classes
from quantized import normal, run_model, sqnr
from training import PLAIN_SGD, constants_of

AUTO_SGD = PLAIN_SGD | {"learning_rate": "auto", "loss": "mse"}


def step_of(trained):
    return json.loads((trained.model.parent / "report.json").read_text())["steps"][-1]


def rate_of(trained):
    return max(point["learning_rate"] for point in trained.log["curve"])


@pytest.mark.parametrize("scale", [1, 300])
def test_the_rate_follows_the_curvature(train, linear, scale):
    """Least squares in three outputs diverge above a rate of about 3 / scale²."""
    x, goal = scale * normal(400, 5), normal(5, 3, seed=3)
    options = AUTO_SGD | {"iterations": 100}
    trained = train(linear(), {"x": x, "labels": x @ goal}, options, split={"batch_size": 32})
    assert 0.1 < rate_of(trained) * scale**2 < 3
    np.testing.assert_allclose(trained.weights["w"], goal, atol=0.01)
    step = step_of(trained)
    trials = step["tables"]["rate_trials"]
    assert f"at a rate of {rate_of(trained):g}, from {len(trials)} trials" in step["summary"]
    assert {trial["steps"] for trial in trials} == {8}


def test_a_given_rate_has_no_trials_and_every_sample(train, linear):
    trained = train(linear(), {"x": normal(40, 5), "labels": classes(40)}, PLAIN_SGD)
    assert (rate_of(trained), step_of(trained)["tables"]) == (PLAIN_SGD["learning_rate"], {})
    assert "over 40 samples" in trained.messages


@pytest.mark.parametrize(
    ("samples", "files", "aside"), [(2, 0, 1), (7, 0, 1), (64, 0, 16), (500, 0, 32), (60, 12, 15)]
)
def test_samples_set_aside_are_never_trained_on(train, write_model, samples, files, aside):
    """Each sample has its own row of the table, so the others teach it nothing."""
    model = write_model(
        "g (int64[N] id) => (float[N, 1] y) { row = Gather(table, id) y = Identity(row) }",
        {"table": (samples, 1)},
    )
    arrays = {"id": np.arange(samples), "labels": 5 + normal(samples, 1)}
    if files:
        parts = np.split(np.arange(samples), files)
        arrays = [{name: values[part] for name, values in arrays.items()} for part in parts]
    trained = train(model, arrays, {"loss": "mse", "epochs": 2})
    assert np.sum(trained.weights["table"] == constants_of(model)["table"]) == aside
    assert f" on {aside} sample" in step_of(trained)["summary"]


def test_training_that_only_harms_is_discarded(train, linear):
    """The two samples are alike, and their labels lie on either side of the model's answer."""
    model, x = linear(), np.repeat(normal(1, 5), 2, 0)
    labels = run_model(model, {"x": x})[0] + np.array([[1], [-1]], np.float32)
    trained = train(model, {"x": x, "labels": labels}, {"loss": "mse", "iterations": 3})
    assert (trained.changed, trained.log["kept_iteration"]) == (set(), 0)
    assert "kept the model as it started" in step_of(trained)["summary"]


def test_one_sample_judges_itself(train, linear):
    trained = train(linear(), {"x": normal(1, 5), "labels": classes(1)}, {"iterations": 3})
    assert trained.changed == {"w", "b"}
    assert "on 1 training sample" in step_of(trained)["summary"]


def test_three_steps_do_not_harm_a_quantized_model(tmp_path, wring, write_recipe, resnet):
    model, inputs = resnet
    np.savez(tmp_path / "data.npz", **inputs)
    unseen = {"x": normal(64, 3, 16, 16, seed=9)}

    def quality(*steps):
        recipe = {"model": model, "output": "out", "data": {"calibration": "data.npz"}}
        wring("run", write_recipe(recipe | {"steps": ["quantize", *steps], "default_gate": False}))
        return sqnr(*(run_model(path, unseen)[0] for path in (model, tmp_path / "out/model.onnx")))

    given = quality()
    assert quality({"distill": {"iterations": 3, "learning_rate": 0.001}}) < given - 3
    assert quality({"distill": {"iterations": 3}}) > given - 0.5


@pytest.mark.parametrize(
    ("before", "options"),
    [
        ([], {"batch_norm": "sync"}),
        ([{"quantize": {}}], {"activation_ranges": "moving_average_abs_max"}),
        ([{"quantize": {}}], {"activation_ranges": "range_abs_max"}),
    ],
    ids=["batch_norm", "moving_average", "window"],
)
def test_trials_leave_no_trace(train, resnet, before, options):
    """With `tune` the run has every sample, so it is the one that its rate gives."""
    model, inputs = resnet
    arrays = inputs | {"labels": np.arange(32) % 10}
    options = options | {"iterations": 2, "schedule": "constant"}
    found = train(model, arrays, options, before=before, tune=arrays)
    options["learning_rate"] = rate_of(found)
    given = train(model, arrays, options, before=before, tune=arrays)
    assert (found.log, found.model.read_bytes()) == (given.log, given.model.read_bytes())


@pytest.mark.parametrize("rows", ["N", "3"])
def test_ranks_find_the_same_rate(train, linear, rows):
    model, x = linear(shape=f"{rows}, 3", rows=rows), normal(50, 5)
    arrays = {"x": x, "labels": (x @ normal(5, 3, seed=3)).argmax(1)}
    one, two = (
        train(model, arrays, {"iterations": 12}, ranks=ranks, split={"batch_size": 7})
        for ranks in (None, 2)
    )
    assert rate_of(one) == rate_of(two)
    two.assert_matches(one.weights, tolerance=1e-4)
