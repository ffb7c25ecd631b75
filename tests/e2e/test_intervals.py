"""The paired 95% interval of each drop, against SciPy on ONNX Runtime's outputs."""

import json

import numpy as np
import pytest
from quantized import normal, run_model
from scipy import stats
from sklearn.metrics import roc_auc_score

SAMPLES = 200


@pytest.fixture
def compared(quantize, write_model):
    """compared(metric, labels_of) gives the metric's report, both outputs and the labels."""

    def run(metric, labels_of, outputs=4, ranks=None):
        model = write_model(
            f"m (float[N, 16] x) => (float[N, {outputs}] y) {{ y = MatMul(x, w) }}",
            {"w": (16, outputs)},
        )
        inputs = {"x": normal(SAMPLES, 16)}
        before = run_model(model, inputs)[0]
        labels = labels_of(before + 0.5 * before.std() * normal(*before.shape, seed=1))
        result = quantize(
            model,
            inputs | {"labels": labels},
            {"weight_bits": 3},
            ranks,
            split={"batch_size": 48},
            evaluate=metric,
        )
        after = run_model(result.path, inputs, optimize=False)[0]
        return result.report["metric"], before, after, labels

    return run


def half_width(metric):
    low, high = metric["drop_interval"]
    assert (low + high) / 2 == pytest.approx(metric["drop"])
    return (high - low) / 2


def test_mean_error_has_the_paired_t_interval(compared):
    metric, before, after, labels = compared("mae", lambda noisy: noisy)
    errors = [np.abs(outputs - labels).mean(1) for outputs in (after, before)]
    expected = stats.ttest_rel(*errors).confidence_interval()
    assert metric["drop_interval"] == pytest.approx(list(expected), rel=1e-3)


def test_accuracy_counts_the_answers_that_changed_at_any_rank_count(compared):
    metric, before, after, labels = compared("top1", lambda noisy: noisy.argmax(1))
    change = (before.argmax(1) == labels).astype(float) - (after.argmax(1) == labels)
    assert np.count_nonzero(change) > 5
    variance = stats.sem(change) ** 2 + 2 / SAMPLES**2
    assert half_width(metric) == pytest.approx(stats.t.ppf(0.975, 199) * variance**0.5, rel=1e-3)
    assert compared("top1", lambda noisy: noisy.argmax(1), ranks=3)[0] == metric


def test_auc_agrees_with_a_paired_bootstrap(compared):
    metric, before, after, labels = compared("auc", lambda noisy: (noisy > 0).astype(int)[:, 0], 1)
    drops = [
        roc_auc_score(labels[rows], before[rows, 0]) - roc_auc_score(labels[rows], after[rows, 0])
        for rows in np.random.default_rng(0).integers(0, SAMPLES, (300, SAMPLES))
    ]
    assert half_width(metric) == pytest.approx(1.96 * np.std(drops), rel=0.2)


@pytest.mark.parametrize(("max_drop", "is_too_small"), [(0.01, True), (0.5, False)])
def test_summary_warns_of_too_few_samples(
    wring, write_recipe, write_model, tmp_path, max_drop, is_too_small
):
    model = write_model("m (float[N, 8] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": (8, 3)})
    np.savez(tmp_path / "data.npz", x=normal(20, 8))
    recipe = {
        "model": model,
        "output": "out",
        "data": {"calibration": "data.npz", "eval": "data.npz"},
        "steps": ["quantize"],
        "evaluate": {"metric": "agreement", "max_drop": max_drop},
    }
    summary = wring("run", write_recipe(recipe)).stdout
    metric = json.loads((tmp_path / "out/report.json").read_text())["metric"]
    assert ("with 20 samples, is too small for the gate on agreement" in summary) == is_too_small
    assert metric["conclusive"] != is_too_small
    assert metric["drop_interval"][0] == 0


def test_two_samples_give_no_interval_past_what_is_possible(quantize, write_model):
    model = write_model("m (float[N, 8] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": (8, 3)})
    result = quantize(model, {"x": normal(2, 8), "labels": np.arange(2)}, {}, evaluate="top1")
    assert result.report["metric"]["drop_interval"] == [-1, 1]
