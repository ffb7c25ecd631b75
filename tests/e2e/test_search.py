"""The `search` step."""

import itertools
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from quantized import normal
from wording import lacks

PRUNING = {"keep_macs": 0.5, "trials": 10, "round": 4, "prune": {"align": 1}}
BITS = {"average_bits": 5.5, "trials": 10, "round": 4, "controller": "lstm"}
BOTH = PRUNING | {"keep_size": 0.14, "controller": "random", "prune": {"criterion": "l1"}}

# The usual tune data is twice as loud as the calibration data, so that clipping hides the weights.
UNCLIPPED = {"calibration": "calibration.npz", "eval": "calibration.npz"}


class Found:
    def __init__(self, folder):
        self.folder = folder
        self.model = (folder / "model.onnx").read_bytes()
        self.report = json.loads((folder / "report.json").read_text())
        self.tables = self.report["steps"][0]["tables"]

    def share(self, key):
        return self.report[key]["compressed"] / self.report[key]["baseline"]


@pytest.fixture
def run(tmp_path, wring, write_recipe, resnet):
    """run(steps, ranks=None, status=0, **recipe) gives a Found, or the message."""
    model, inputs = resnet
    np.savez(tmp_path / "calibration.npz", **inputs)
    np.savez(tmp_path / "tune.npz", x=2 * inputs["x"][:12], labels=np.arange(12) % 10)
    np.savez(tmp_path / "other.npz", x=normal(4, 3, 16, 16), labels=np.arange(4))
    numbers = itertools.count()

    def run(steps, ranks=None, status=0, evaluated_on="tune.npz", **recipe):
        output = tmp_path / f"out{next(numbers)}"
        data = {"calibration": "calibration.npz", "tune": "tune.npz", "eval": evaluated_on}
        content = {"model": model, "output": output, "threads": 1, "data": data}
        content["default_gate"] = False
        content["steps"] = [{"search": steps}] if isinstance(steps, dict) else steps
        done = wring("run", write_recipe(content | recipe), ranks=ranks, status=status)
        return done.stderr if status else Found(output)

    return run


@pytest.mark.parametrize(
    "options", [PRUNING, BITS, BOTH, {"keep_macs": 1}], ids=["pruning", "bits", "both", "uncut"]
)
def test_any_rank_count_and_the_plain_steps_write_the_same_bytes(run, wring, options):
    found = run(options)
    onnx.checker.check_model(found.folder / "model.onnx", full_check=True)
    onnxruntime.InferenceSession(found.model)
    together = run(options, ranks=3, threads=2, evaluated_on="other.npz")
    assert (together.model, together.tables) == (found.model, found.tables)
    wring("run", found.folder / "plain.yaml", "--output", "plain")
    assert Found(found.folder.parent / "plain").model == found.model
    recipe, steps = (
        yaml.safe_load((found.folder / name).read_text())
        for name in ("plain.yaml", "search.steps.yaml")
    )
    assert [list(step) for step in recipe["steps"]] == [list(step) for step in steps]


@pytest.mark.parametrize(("options", "limit"), [(PRUNING, "keep_macs"), (BITS, "average_bits")])
def test_the_best_of_distinct_trials_within_the_limit_is_what_is_written(run, options, limit):
    found = run(options)
    trials = found.tables["trials"]
    assert [trial["round"] for trial in trials] == [1] * 4 + [2] * 4 + [3] * 2
    assert len({tuple(trial["choices"]) for trial in trials}) == 10
    assert all(trial[limit] <= options[limit] for trial in trials)
    best = max(trials, key=lambda trial: trial["sqnr_db"])
    assert best["choices"] == [choice["chosen"] for choice in found.tables["choices"]]
    assert found.report["sqnr_db"] == pytest.approx(best["sqnr_db"], abs=0.2)
    assert found.share("macs") == pytest.approx(best.get("keep_macs", 1))

    def is_beaten(trial):
        own = (trial["sqnr_db"], -trial[limit])
        others = ((other["sqnr_db"], -other[limit]) for other in trials)
        return any(other != own and other[0] >= own[0] and other[1] >= own[1] for other in others)

    front = [trial for trial in trials if not is_beaten(trial)]
    assert found.tables["pareto_front"] == sorted(front, key=lambda trial: -trial["sqnr_db"])


def test_it_starts_uniform_and_the_seed_decides_the_rest(run):
    first, second = (run(BITS, seed=seed).tables["trials"] for seed in (0, 1))
    assert first[0]["choices"] == second[0]["choices"] == [5] * 6
    assert first[1:] != second[1:]
    choices = run(PRUNING | {"trials": 1}).tables["choices"]
    shares = [choice["chosen"] / choice["options"][-1] for choice in choices]
    assert max(shares) - min(shares) <= 1 / 16


def test_the_size_limit_counts_the_bytes_that_are_stored(run):
    found = run({"keep_size": 0.22, "trials": 4}, data=UNCLIPPED)
    source = onnx.load(found.folder.parent / "model.onnx").graph.initializer
    floats = sum(len(tensor.raw_data) for tensor in source)
    written = onnx.load_from_string(found.model).graph.initializer
    codes = [tensor for tensor in written if len(tensor.dims) > 1]
    assert {tensor.data_type for tensor in codes} == {onnx.TensorProto.INT4, onnx.TensorProto.INT8}
    others = floats - 4 * sum(np.prod(tensor.dims) for tensor in codes)
    share = (sum(len(tensor.raw_data) for tensor in codes) + others) / floats
    assert found.tables["pareto_front"][0]["keep_size"] == pytest.approx(share)


def test_exclusions_and_overrides_are_not_searched(run):
    prune = {"exclude": "pointwise", "overrides": [{"match": "/block/conv1", "ratio": 0.75}]}
    quantize = {"exclude": "stem", "overrides": [{"match": "/block/*", "weight_bits": 7}]}
    found = run(PRUNING | {"average_bits": 7, "trials": 2, "prune": prune, "quantize": quantize})
    assert [(choice["name"], choice["of"]) for choice in found.tables["choices"]] == [
        ("stem", "units"),
        ("depthwise", "bits"),
        ("pointwise", "bits"),
        ("head", "bits"),
    ]
    kept = {group["name"]: group["kept"] for group in found.tables["groups"]}
    assert (kept["/block/conv1"], kept["pointwise"]) == (4, 32)


def test_the_metric_can_be_the_objective(run):
    tables = run(PRUNING | {"objective": "metric"}, evaluate={"metric": "cosine"}).tables
    best = max(tables["trials"], key=lambda trial: trial["score"])
    assert best["metric"] == "cosine"
    assert best["choices"] == [choice["chosen"] for choice in tables["choices"]]


def test_groups_that_the_criterion_cannot_score_count_as_whole(run):
    prune = {"criterion": "bn_scale", "overrides": [{"match": "/block/conv1", "ratio": 0.75}]}
    found = run(PRUNING | {"keep_macs": 0.6, "trials": 1, "prune": prune})
    assert found.share("macs") == pytest.approx(found.tables["trials"][0]["keep_macs"])


@pytest.mark.parametrize("per_channel", [True, False])
def test_pruned_candidates_are_rounded_as_the_winner_will_be(run, per_channel):
    quantize = {"per_channel": per_channel, "bias_correction": False, "smooth": False}
    options = {"keep_macs": 1, "average_bits": 3, "weight_bits": [3, 8], "trials": 1}
    found = run(options | {"quantize": quantize}, data=UNCLIPPED)
    assert found.tables["trials"][0]["sqnr_db"] == pytest.approx(found.report["sqnr_db"], abs=0.3)


def test_a_model_that_gives_only_classes_is_searched_by_agreement(run, resnet):
    model = onnx.load(resnet[0])
    model.graph.node.append(onnx.helper.make_node("ArgMax", ["y"], ["class"], axis=1, keepdims=0))
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("class", onnx.TensorProto.INT64, ["N"])
    )
    onnx.save(model, resnet[0])
    found = run(PRUNING | {"trials": 4})
    assert {(row["metric"], row["sqnr_db"]) for row in found.tables["trials"]} == {
        ("agreement", None)
    }
    assert lacks(found.report["steps"][0]["summary"], "SQNR")


def test_the_filled_in_recipe_runs_again(run, wring):
    found = run(BOTH | {"trials": 2})
    wring("run", found.folder / "recipe.yaml", "--output", "again")
    assert Found(found.folder.parent / "again").model == found.model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_macs": 0.01}, "the least that any candidate reaches"),
        ({"keep_macs": 50}, "for 50%, write 0.5"),
        ({"controller": "anealing"}, "did you mean 'annealing'"),
        ({"learning_rate": 0.1}, "only with `controller: lstm`"),
        ({"quantize": {"calibrator": "kl"}}, "nothing limits the bits"),
        ({"average_bits": 6, "prune": {"align": 1}}, "nothing limits the channels"),
        ({"average_bits": 6, "weight_bits": 4}, "at least two widths"),
        ({"prune": {"ratio": 0.5}}, "chooses how many itself"),
        ({"prune": {"keep_macs": 0.5}}, "move it up a level"),
        ({"average_bits": 6, "quantize": {"weight_bits": 4}}, "list the widths"),
        ({"average_bits": 6, "quantize": {"max_drop": 0.01}}, "step of its own"),
        ({"prune": {"exclude": "*"}}, "no group of channels is open"),
        ({"trails": 5}, "did you mean 'trials'"),
    ],
)
def test_mistakes_are_named(run, options, message):
    assert message in run(options, status=2)


def test_a_target_with_one_width_is_named(run):
    assert "tensorrt takes only 8 bits" in run({"keep_size": 0.3}, target="tensorrt", status=2)
