"""`quantize` with a budget, and layer sensitivity. ONNX Runtime judges the written models."""

import json
import re

import numpy as np
import pytest
from quantized import Quantized, normal, run_model, sqnr

WIDTH = 32
PLAIN = {"smooth": False, "equalize": False}


def chain(write_model, weights):
    return write_model(
        f"""m (float[N, {WIDTH}] x) => (float[N, 8] y) {{
            [first] a = MatMul(x, w0)
            b = Relu(a)
            [second] c = MatMul(b, w1)
            d = Tanh(c)
            [third] e = MatMul(d, w2)
            f = Tanh(e)
            ["head: \\"=#1"] y = MatMul(f, w3)
        }}""",
        {f"w{i}": normal(WIDTH, WIDTH, seed=i + 1) / 6 for i in range(3)}
        | {"w3": normal(WIDTH, 8, seed=4)}
        | weights,
    )


@pytest.fixture
def outlier(write_model):
    """One weight of `third` is so large that one scale leaves the rest of them nothing."""
    weight = normal(WIDTH, WIDTH, seed=3) / 6
    weight[0, 0] = 300
    return chain(write_model, {"w2": weight})


@pytest.fixture
def uneven(write_model):
    """The channels between `first` and `second` differ a thousandfold, to no effect in float."""
    gains = np.logspace(0, 3, WIDTH, dtype=np.float32)
    first, second = (normal(WIDTH, WIDTH, seed=seed) / 6 for seed in (1, 2))
    return chain(write_model, {"w0": first * gains, "w1": second / gains[:, None]})


@pytest.fixture
def search(tmp_path, wring, write_recipe):
    """search(model, options, ...) runs `quantize`; the labels are the float model's answers."""

    def run(model, options, ranks=None, status=0, name="out", labelled=True, **recipe):
        data = {}
        for seed, split in enumerate(["calibration", "tune", "eval"]):
            inputs = {"x": normal(256, WIDTH, seed=10 + seed + recipe.pop(f"{split}_seed", 0))}
            labels = {"labels": run_model(model, inputs)[0].argmax(1)} if labelled else {}
            np.savez(tmp_path / f"{split}.npz", **inputs, **labels)
            data[split] = {"path": f"{split}.npz", "batch_size": 32}
        for split in recipe.pop("without", []):
            del data[split]
        content = {"model": model, "output": name, "data": data, "steps": [{"quantize": options}]}
        content["default_gate"] = False
        done = wring("run", write_recipe(content | recipe), ranks=ranks, status=status)
        if status == 2:
            return done.stderr
        tune = {"x": np.load(tmp_path / "tune.npz")["x"]}
        result = Quantized(model, tmp_path / name, tune, done.stdout)
        result.step = result.report["steps"][0]
        return result

    return run


def disagreement(result):
    before, after = (run_model(path, result.inputs)[0] for path in (result.original, result.path))
    return np.mean(before.argmax(1) != after.argmax(1))


def raised(result):
    return {row["layer"]: row["to"] for row in result.step["tables"]["raised"]}


def assert_plain_recipe_reproduces(result, wring):
    plain = result.path.with_name("plain.yaml")
    assert "max_drop" not in plain.read_text()
    wring("run", plain)
    again = result.path.parent.with_name(result.path.parent.name + "-plain")
    assert (again / "model.onnx").read_bytes() == result.path.read_bytes()
    assert json.loads((again / "report.json").read_text())["steps"][0]["tables"] == {}


def test_only_the_harmful_layer_is_left_float(search, outlier, wring):
    options = {"per_channel": False, "max_drop": 0.05, "remedies": []}
    result = search(outlier, options | PLAIN)
    assert result.step["tables"]["trials"][0]["drop"] > 0.5
    assert raised(result) == {"third": "float"}
    assert disagreement(result) <= 0.05
    assert result.integer_products == 3
    assert_plain_recipe_reproduces(result, wring)

    # Other ranks and other evaluation data change nothing.
    other = search(outlier, options | PLAIN, ranks=3, name="other", eval_seed=50)
    assert other.path.read_bytes() == result.path.read_bytes()
    assert other.step["tables"] == result.step["tables"]


def test_a_remedy_comes_before_any_float_layer(search, uneven, wring):
    result = search(uneven, {"per_channel": False, "max_drop": 0.08} | PLAIN)
    trials = result.step["tables"]["trials"]
    assert trials[0]["drop"] > 0.3
    assert trials[-2]["trial"] in ("adding smooth", "adding equalize")
    assert raised(result) == {}
    assert disagreement(result) <= 0.08
    assert_plain_recipe_reproduces(result, wring)


@pytest.mark.parametrize("remedies", [[], ["adaround"]])
def test_narrow_layers_go_to_eight_bits_first(search, write_model, wring, remedies):
    overrides = [{"match": ["head*", "second"], "weight_bits": 2}]
    options = {"overrides": overrides, "max_drop": 0.06, "remedies": remedies}
    result = search(chain(write_model, {}), options | PLAIN)
    assert raised(result) == {'head: "=#1': "8 bits", "second": "8 bits"}
    assert disagreement(result) <= 0.06
    assert_plain_recipe_reproduces(result, wring)


def test_a_model_within_its_budget_is_left_as_given(search, write_model):
    model = chain(write_model, {})
    result = search(model, {"max_drop": 0.2}, without=["tune"])
    assert result.path.read_bytes() == search(model, {}, name="plain").path.read_bytes()
    assert "no remedy and no layer raised" in result.log


def test_the_metric_of_a_budget_needs_no_evaluation_set(search, write_model):
    model, options = chain(write_model, {}), {"max_drop": 0.2}
    result = search(model, options, without=["eval"], evaluate="cosine")
    assert "cosine drops by" in result.step["summary"]
    assert result.report["measured_on"] == "calibration"
    gate = {"metric": "cosine", "max_drop": 0.2}
    assert "add `eval: PATH`" in search(model, options, status=2, without=["eval"], evaluate=gate)


def test_a_budget_that_cannot_be_met_is_said_so(search, outlier):
    options = {"per_channel": False, "max_drop": 0.05, "remedies": [], "max_float": 0.1}
    result = search(outlier, options | PLAIN, status=3)
    assert "MISSED: max_drop 0.05 cannot be met" in result.log
    assert "third" not in raised(result)


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"max_drop": 0.1}, {"labelled": False, "evaluate": "rmse", "without": ["eval"]}, "rmse"),
        ({"max_drop": 0.1}, {"labelled": False}, "name a metric"),
        ({"max_drop": "1%"}, {}, "max_drop"),
        ({"max_drop": 0.1, "remedies": ["smoth"]}, {}, "did you mean 'smooth'"),
        ({"max_float": 0.1}, {}, "max_drop"),
        ({"max_drop": 0.1, "tie": ["x", "b"]}, {}, "`max_drop`"),
    ],
)
def test_a_budget_that_cannot_be_computed_is_bad_input(search, outlier, options, recipe, message):
    assert message in search(outlier, options, status=2, **recipe)


def test_sensitivity_is_each_layers_effect_alone(search, outlier):
    options = {"per_channel": False, "bias_correction": False} | PLAIN
    result = search(outlier, options | {"sensitivity": True, "sensitivity_samples": 256})
    rows = result.step["tables"]["sensitivity"]
    assert rows[0]["layer"] == "third"
    assert len(rows) == 4
    assert result.path.read_bytes() == search(outlier, options, name="none").path.read_bytes()

    first = next(row for row in rows if row["layer"] == "first")
    alone = search(outlier, options | {"exclude": ["second", "third", "head*"]}, name="alone")
    assert first["output_sqnr_db"] == pytest.approx(alone.sqnr(optimize=False), abs=0.1)

    x, weight = alone.inputs["x"], normal(WIDTH, WIDTH, seed=1) / 6
    scale, zero = alone.scale("first", 0), float(alone.zero_point("first", 0))
    rounded = (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale
    product = rounded @ (alone.codes("first") * alone.scale("first", 1))
    assert first["own_sqnr_db"] == pytest.approx(sqnr(x @ weight, product), abs=0.1)


def test_a_trials_rounding_makes_up_for_no_layer_that_it_raised(search, write_model):
    """Rounded against the errors of a 2-bit `first`, the later layers would keep those errors."""
    options = {
        "weight_bits": 6,
        "rounding": "adaround",
        "layers_per_round": 1,
        "overrides": [{"match": "first", "weight_bits": 2}],
        "max_drop": 0.1,
        "remedies": [],
    }
    result = search(chain(write_model, {}), options | PLAIN)
    assert raised(result) == {"first": "8 bits"}
    *_, estimate, confirmed = result.step["tables"]["trials"]
    assert estimate["sqnr_db"] == pytest.approx(confirmed["sqnr_db"], abs=4)


def test_the_summary_gives_the_drops_interval(search, write_model):
    result = search(chain(write_model, {}), {"weight_bits": 4, "max_drop": 0.5})
    drop, margin = map(float, re.search(r"drops by (\S+) ± (\S+) on 256", result.log).groups())
    assert drop > 0
    assert margin == pytest.approx(1.97 * np.sqrt(drop * (1 - drop) / 255), rel=0.1)


def test_the_whole_interval_of_the_drop_is_within_the_budget(search, write_model):
    model, options = chain(write_model, {}), {"weight_bits": 4, "remedies": []}

    def drop_and_margin(budget, name):
        result = search(model, options | {"max_drop": budget}, name=name)
        return map(float, re.search(r"drops by (\S+) ± (\S+) on", result.log).groups())

    plain, margin = drop_and_margin(0.9, "loose")
    budget = plain + margin / 2
    assert sum(drop_and_margin(budget, "tight")) <= budget


def test_a_dynamic_step_can_be_written_with_the_layers_that_it_spared(search, uneven, wring):
    options = {"activations": "dynamic", "max_drop": 0.05, "remedies": []}
    result = search(uneven, options, without=["calibration"])
    assert raised(result)["second"] == "float"
    assert_plain_recipe_reproduces(result, wring)


def test_a_budget_in_points_draws_a_warning(wring, write_recipe, classifier):
    recipe = classifier.recipe | {"steps": [{"quantize": {"max_drop": 1}}]}
    assert "for 1%, write 0.01" in wring("run", write_recipe(recipe)).stderr
