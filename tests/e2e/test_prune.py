"""The prune step's criteria and budgets, checked with NumPy and ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from pruning import IMAGES, LABELLED, MASK, MLP, weights_of
from quantized import normal, run_model


def assert_keeps_best(result, original, scores, count):
    best = np.sort(np.argsort(-scores)[:count])
    np.testing.assert_array_equal(result.weights["w1"], original["w1"][best])
    np.testing.assert_array_equal(result.weights["w2"], original["w2"][:, best])


@pytest.mark.parametrize("criterion", ["l1", "l2", "fpgm"])
def test_weight_criteria_match_numpy(prune, write_model, criterion):
    filters = normal(40, 6, seed=0) ** 3 + 1
    model = write_model(MLP, {"w1": filters, "b1": (40,), "w2": (4, 40), "b2": (4,)})
    scores = {
        "l1": np.abs(filters).sum(1),
        "l2": np.linalg.norm(filters, axis=1),
        "fpgm": np.linalg.norm(filters[:, None] - filters, axis=2).sum(1),
    }
    assert len({frozenset(np.argsort(own)[20:]) for own in scores.values()}) == 3
    result = prune(model, {"ratio": 0.5, "criterion": criterion, "align": 1})
    assert_keeps_best(result, weights_of(model), scores[criterion], 20)


def test_bn_scale_reads_the_gains_and_lists_groups_without_any(prune, resnet):
    model, _ = resnet
    result = prune(model, {"ratio": 0.5, "criterion": "bn_scale"})
    np.testing.assert_array_equal(result.weights["gamma"], weights_of(model)["gamma"][8:])
    assert "no batch norm" in result.details["pointwise"]


@pytest.mark.parametrize("batch_size", [1, 7])
def test_taylor_with_labels_matches_numpy(prune, mlp, batch_size):
    weights, x, labels = weights_of(mlp), normal(30, 6), np.arange(30) % 4
    hidden = np.maximum(x @ weights["w1"].T + weights["b1"], 0)
    exponentials = np.exp(hidden @ weights["w2"].T + weights["b2"])
    slopes = exponentials / exponentials.sum(1, keepdims=True) - np.eye(4)[labels]
    scores = ((slopes @ weights["w2"] * hidden) ** 2).sum(0)
    options = {"ratio": 0.5, "criterion": "taylor", "repair": False}
    result = prune(mlp, options, {"x": x, "labels": labels}, split={"batch_size": batch_size})
    assert_keeps_best(result, weights, scores, 6)


@pytest.mark.parametrize("labels", [{}, {"labels": normal(30, 3)}])
def test_taylor_without_usable_labels_finds_idle_channels(prune, write_model, labels):
    filters, biases, readers = normal(12, 6), np.zeros(12, np.float32), normal(4, 12)
    filters[:6] *= 5  # so that their norms mislead
    biases[:3] = -1000
    readers[:, 3:6] = 0
    model = write_model(MLP, {"w1": filters, "b1": biases, "w2": readers / 9, "b2": (4,)})
    result = prune(model, {"ratio": 0.5, "repair": False}, {"x": normal(30, 6)} | labels)
    np.testing.assert_array_equal(result.weights["w1"], filters[6:])
    assert ("no loss fits" in result.log) == bool(labels)


def two_heads(write_model, outputs, last_nodes):
    """Each head has a hidden layer, and half of the second one's channels are never read."""
    readers = normal(12, 4)
    readers[:6] = 0
    text = f"""heads (float[N, 6] x) => ({outputs}) {{
        [one] a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2)
        [two] c = MatMul(x, w3) d = Relu(c) e = MatMul(d, w4) {last_nodes}
    }}"""
    return write_model(text, {"w1": (6, 12), "w2": (12, 4), "w3": (6, 12), "w4": readers})


def test_labels_for_one_output_do_not_blind_taylor_to_another(prune, write_model):
    model = two_heads(write_model, "float[N, 4] y, float[N, 4] z", "z = Tanh(e)")
    data = {"x": normal(30, 6), "labels": np.arange(30) % 4}
    result = prune(model, {"keep_macs": 0.75, "repair": False}, data)
    assert (result.kept["one"], result.kept["two"]) == (12, 6)
    np.testing.assert_array_equal(result.weights["w3"], weights_of(model)["w3"][:, 6:])


def test_a_group_that_no_gradient_reaches_is_not_taken_for_worthless(prune, write_model):
    model = two_heads(
        write_model, "float[N, 4] z", "f = Neg(e) g = Less(e, f) h = Neg(y) z = Where(g, y, h)"
    )
    data = {"x": normal(30, 6)}
    result = prune(model, {}, data)
    assert "none reaches the group 'two'" in result.log
    assert (result.kept["one"], result.kept["two"]) == (6, 6)
    assert "by taylor" in prune(model, {"ratio": 0.5, "exclude": "two"}, data).step["summary"]


def test_ratios_by_pattern_and_reasons(prune, cnn):
    overrides = [
        {"match": "/block/*", "ratio": 0.1},
        {"match": "*conv1", "ratio": 0.75, "align": "5"},
    ]
    result = prune(cnn, {"ratio": 0.3, "overrides": overrides, "exclude": "/block/conv2"})
    assert result.kept == {"/stem": 32, "/block/conv1": 10, "/widen": 48, "/head": 10}
    assert result.details["/stem"] == "excluded by '/block/conv2'"
    assert "output" in result.details["/head"]
    assert run_model(result.path, IMAGES)[0].shape == (23, 10)
    assert prune(cnn, {"ratio": 0.5, "exclude_after": "a"}).kept["/widen"] == 64


@pytest.mark.parametrize("allocation", ["uniform", "global", "sensitivity"])
def test_budgets_are_met(prune, cnn, allocation):
    result = prune(cnn, {"keep_macs": 0.4, "allocation": allocation}, IMAGES)
    assert result.share("macs") == pytest.approx(0.4, rel=0.02)
    result = prune(cnn, {"keep_params": 0.6, "allocation": allocation, "repair": False}, IMAGES)
    before, after = (sum(w.size for w in weights_of(path).values()) for path in (cnn, result.path))
    assert after / before == pytest.approx(0.6, rel=0.02)


def test_a_budget_out_of_reach_is_said(prune, cnn):
    options = {"keep_macs": 0.1, "exclude": "/block/*"}
    assert "the nearest to `keep_macs: 0.1`" in prune(cnn, options, command="check")
    result = prune(cnn, options, status=3)
    assert f"{result.share('macs'):.3f}" in result.step["missed"]
    assert result.kept["/widen"] == 8


def test_multiply_adds_are_counted_at_the_size_of_the_data(prune, cnn):
    model = onnx.load(cnn)
    for axis in (2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"side{axis}"
    onnx.save(model, cnn)
    result = prune(cnn, {"criterion": "l1", "repair": False}, IMAGES)
    assert result.share("macs") == pytest.approx(0.5, rel=0.02)
    assert "dynamic axes at 64" in prune(cnn, {}).log


def test_check_counts_the_passes(prune, cnn):
    plan = prune(cnn, {"repair_passes": 2}, IMAGES, command="check")
    assert "by taylor" in plan and "3 calibration passes" in plan
    plan = prune(cnn, {}, command="check")
    assert "without repair" in plan and "0 calibration passes" in plan


# Each reads the eight channels of `h`, [N, 8, 5, 5], with a weight of this shape.


@pytest.mark.parametrize(("kind", "batch"), [("float16", "N"), ("float", 4)])
def test_half_precision_and_a_fixed_batch(prune, mlp, write_model, kind, batch):
    dtype, x = np.float16 if kind == "float16" else np.float32, normal(202, 6)
    weights = {name: weight.astype(dtype) for name, weight in weights_of(mlp).items()}
    model = write_model(MLP.replace("float[N", f"{kind}[{batch}"), weights, "variant.onnx")
    options, split = {"ratio": 0.5}, {"batch_size": 4}
    usual = prune(mlp, options, {"x": x}, split=split)
    result = prune(model, options, {"x": x.astype(dtype)}, split=split)
    for name, weight in usual.weights.items():
        np.testing.assert_allclose(result.weights[name], weight, atol=0.01)


def test_weights_serve_where_there_is_no_gradient(prune, write_model):
    einsum = """g (float[N, 6] x) => (float[N, 4] y) {
        a = MatMul(x, w1) b = Relu(a) y = Einsum<equation = "nc,oc->no">(b, w2)
    }"""
    model, data = write_model(einsum, {"w1": (6, 12), "w2": (4, 12)}), {"x": normal(9, 6)}
    result = prune(model, {"ratio": 0.5}, data)
    assert "by the weights alone" in result.log and "by l2" in result.step["summary"]
    assert "needs gradients" in prune(model, {"criterion": "taylor"}, data, status=2)


def test_sensitivity_spares_what_matters_and_is_reused(prune, write_model):
    text = """twin (float[N, 6] x) => (float[N, 4] y) {
        [loud] a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2)
        [faint] d = MatMul(x, w3) e = Relu(d) f = MatMul(e, w4)
        y = Add(c, f)
    }"""
    weights = {"w1": (6, 12), "w2": (12, 4), "w3": (6, 12), "w4": normal(12, 4) / 100}
    model, data = write_model(text, weights), {"x": normal(20, 6)}
    options = {"keep_macs": 0.75, "criterion": "l1", "repair": False}
    first = prune(model, options | {"allocation": "sensitivity"}, data)
    assert (first.kept["loud"], first.kept["faint"]) == (12, 6)

    file = first.folder / "prune.sensitivity.json"
    saved = json.loads(file.read_text())
    point = next(group for group in saved["groups"] if group["name"] == "faint")["points"][1]
    assert (saved["format"], point["kept"]) == (2, 6)
    assert -10 * np.log10(point["noise"]) == pytest.approx(first.sqnr(model, data), abs=0.01)

    again = options | {"sensitivity": file}
    assert prune(model, again).path.read_bytes() == first.path.read_bytes()
    more = options | {"sensitivity": {"file": file, "ratios": [0.5, 0.9]}}
    assert "one rank: 2" in prune(model, more, data, command="check")
    assert "`criterion: l1`, not l2" in prune(model, again | {"criterion": "l2"}, status=2)
    retrained = write_model(text, weights | {"w4": (12, 4)}, "retrained.onnx")
    assert "other weights" in prune(retrained, again, status=2)
    wider = write_model(text, weights | {"w3": (6, 14), "w4": (14, 4)}, "wider.onnx")
    assert "another model, which has a group 'faint'" in prune(wider, again, status=2)
    file.write_text(json.dumps(saved | {"format": 3}))
    assert "format 3" in prune(model, again, status=2)
    file.write_text(json.dumps(saved)[:-9])
    assert "not a whole sensitivity file" in prune(model, again, status=2)


@pytest.mark.parametrize(
    ("options", "arrays"), [({}, LABELLED), ({"allocation": "sensitivity"}, IMAGES)]
)
def test_same_bytes_at_any_rank_count(prune, cnn, options, arrays):
    launches = [{}, {"ranks": 2, "threads": 2}, {"ranks": 3}]
    folders = [prune(cnn, options, arrays, **launch).folder for launch in launches]
    for name in ["model.onnx"] + ["prune.sensitivity.json"] * len(options):
        assert len({(folder / name).read_bytes() for folder in folders}) == 1


@pytest.mark.parametrize(
    "options",
    [{}, MASK, {"sensitivity": {}}, {"align": 4, "overrides": [{"match": "/stem", "ratio": 0.5}]}],
)
def test_the_filled_in_recipe_gives_the_same_model(prune, wring, cnn, tmp_path, options):
    result = prune(cnn, options, IMAGES)
    wring("run", result.folder / "recipe.yaml", "--output", "again")
    assert (tmp_path / "again/model.onnx").read_bytes() == result.path.read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_mac": 0.5}, "did you mean 'keep_macs'"),
        ({"keep_macs": 50}, "for 50%, write 0.5"),
        ({"keep_macs": "50%"}, "from 0 to 1,"),
        ({"keep_params": 3e6}, "from 0 to 1,"),
        ({"keep_macs": 0}, "above 0"),
        ({"ratio": 1}, "below 1"),
        ({"ratio": 0.5, "keep_params": 0.5}, "remove one"),
        ({"ratio": 0.5, "allocation": "global"}, "sharing out a budget"),
        ({"ratio": 0.01}, "would prune nothing"),
        ({"criterion": "taylor"}, "needs samples"),
        ({"repair": True}, "needs samples"),
        ({"allocation": "sensitivity"}, "needs samples"),
        ({"criterion": "bn_scale"}, "fold them away"),
        ({"criterion": "l1_norm"}, "l1"),
        ({"criterion": "l1", "use_labels": False}, "only `criterion: taylor`"),
        ({"repair": False, "repair_passes": 2}, "repair is off"),
        ({"align": "eight"}, "a number of channels"),
        ({"sensitivity": True}, "allocation: sensitivity"),
        ({"sensitivity": "absent.json"}, "absent.json"),
        ({"exclude": "firs"}, "matches no node"),
        ({"exclude": "relu"}, "no layer that makes channels"),
        ({"exclude": "*"}, "would prune nothing"),
        ({"overrides": [{"match": "last", "ratio": 0.5}]}, "must stay whole"),
        ({"overrides": [{"match": "first"}]}, "required"),
        ({"masks": "cut"}, "nothing is masked"),
        ({"masks": "cut", "ratio": 0.5}, "takes no other key"),
    ],
)
def test_mistakes_are_named(prune, mlp, options, message):
    assert message in prune(mlp, options, status=2)
