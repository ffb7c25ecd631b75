"""The prune step, checked with NumPy and ONNX Runtime."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from prunable_graphs import STRUCTURES, PrunableGraph
from quantized import normal, run_model, sqnr


def weights_of(path):
    return {item.name: numpy_helper.to_array(item) for item in onnx.load(path).graph.initializer}


class Pruned:
    def __init__(self, folder, log):
        self.folder, self.path, self.log = folder, folder / "model.onnx", log
        onnx.checker.check_model(self.path, full_check=True)
        self.weights = weights_of(self.path)
        self.report = json.loads((folder / "report.json").read_text())
        self.step = self.report["steps"][0]
        self.details = {layer["name"]: layer["detail"] for layer in self.step["layers"]}
        self.kept = {row["name"]: row["kept"] for row in self.step["tables"].get("groups", [])}

    def share(self, figure):
        return self.report[figure]["compressed"] / self.report[figure]["baseline"]

    def sqnr(self, original, inputs):
        outputs = (run_model(path, inputs) for path in (original, self.path))
        return sqnr(*(np.concatenate(own, axis=None) for own in outputs))


@pytest.fixture
def prune(tmp_path, wring, write_recipe):
    """prune(model, options, arrays=None, then=[], ...) gives a Pruned, or status 2's message."""
    numbers = itertools.count()

    def run(model, options, arrays=None, then=(), split=None, command="run", threads=1, **launch):
        name = f"run{next(numbers)}"
        recipe = {"model": model, "output": name, "threads": threads}
        if arrays is not None:
            np.savez(tmp_path / f"{name}.npz", **arrays)
            source = {"path": f"{name}.npz", "batch_size": 5} | (split or {})
            recipe["data"] = {"calibration": source}
        steps = [{"prune": options}, *then]
        result = wring(command, write_recipe(recipe | {"steps": steps}), **launch)
        if command == "check":
            return result.stdout
        return result.stderr if result.returncode == 2 else Pruned(tmp_path / name, result.stderr)

    return run


MLP = """mlp (float[N, 6] x) => (float[N, 4] y) {
    [first] a = Gemm<transB = 1>(x, w1, b1)
    [relu] b = Relu(a)
    [last] y = Gemm<transB = 1>(b, w2, b2)
}"""


@pytest.fixture
def mlp(write_model):
    return write_model(MLP, {"w1": (12, 6), "b1": (12,), "w2": (4, 12), "b2": (4,)})


@pytest.fixture
def cnn(write_model):
    text = """cnn (float[N, 3, 8, 8] x) => (float[N, 10] y) {
        ["/stem"] s0 = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
        s = Relu(s0)
        ["/block/conv1"] a0 = Conv<pads = [1, 1, 1, 1]>(s, w1)
        a1 = Relu(a0)
        ["/block/conv2"] a2 = Conv(a1, w2)
        a = Add(a2, s)
        ["/widen"] c0 = Conv<strides = [2, 2]>(a, w3)
        c = Relu(c0)
        g = GlobalAveragePool(c)
        f = Flatten(g)
        ["/head"] y = Gemm<transB = 1>(f, w4, b4)
    }"""
    shapes = {"w0": (32, 3, 3, 3), "b0": (32,), "w1": (48, 32, 3, 3), "w2": (32, 48, 1, 1)}
    return write_model(text, shapes | {"w3": (64, 32, 1, 1), "w4": (10, 64), "b4": (10,)})


IMAGES = {"x": normal(23, 3, 8, 8)}
LABELLED = IMAGES | {"labels": np.arange(23) % 10}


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
READERS = {
    "conv": ("y = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(h, w, b)", (6, 8, 3, 3)),
    "no bias": ("y = Conv<dilations = [2, 2]>(h, w)", (6, 8, 2, 2)),
    "norm": ("c = Conv(h, w) y = BatchNormalization(c, gain, b, mean, variance)", (6, 8, 1, 1)),
    "flatten": ("f = Flatten(h) y = Gemm<alpha = 2.0, beta = 0.5>(f, w, b)", (200, 6)),
    "matmul": (
        "t = Transpose<perm = [0, 2, 3, 1]>(h) v = Transpose(w) m = MatMul(t, v) y = Add(b, m)",
        (6, 8),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_repair_recovers_channels_that_others_determine(prune, write_model, reader):
    nodes, shape = READERS[reader]
    filters = normal(4, 4, 1, 1, seed=2) + 3 * np.eye(4, dtype=np.float32)[..., None, None]
    biases = normal(8, seed=4)
    if reader == "conv":  # a shift cannot be made up for beside padding
        biases[4:] = biases[:4] / 4
    output = "[N, 6]" if reader == "flatten" else "[N, A, B, C]"
    model = write_model(
        f"twins (float[N, 4, 5, 5] x) => (float{output} y) {{ h = Conv(x, w1, b1) {nodes} }}",
        {"w1": np.concatenate([filters, filters / 4]), "b1": biases, "w": shape, "b": (6,)}
        | {"gain": (6,), "mean": (6,), "variance": np.linspace(1, 2, 6, dtype=np.float32)},
    )
    options, fresh = {"ratio": 0.5, "criterion": "l2"}, {"x": normal(20, 4, 5, 5, seed=9)}
    data = {"x": normal(4000, 4, 5, 5)}
    assert prune(model, options).sqnr(model, fresh) < 15
    assert prune(model, options, data, split={"batch_size": 500}).sqnr(model, fresh) > 40


@pytest.mark.parametrize("group", [1, 2])
def test_few_samples_suffice_to_substitute_channels(prune, write_model, group):
    """Each group's last channels are copies of its first. A refit would have too few rows."""
    filters = normal(group, 4 // group, 4, 1, 1, seed=2)
    model = write_model(
        f"""twins (float[N, 4, 9, 9] x) => (float[N, 6, A, B] y) {{
            h = Conv(x, w1)
            r = Relu(h)
            y = Conv<group = {group}, pads = [2, 2, 2, 2], strides = [2, 2]>(r, w2)
        }}""",
        {"w1": np.concatenate([filters, filters / 50], 1).reshape(8, 4, 1, 1)}
        | {
            "w2": normal(6, 8 // group, 5, 5, seed=3)
            * np.repeat([1, 50], 4 // group)[:, None, None].astype(np.float32)
        },
    )
    options, fresh = {"ratio": 0.5, "criterion": "l2"}, {"x": normal(20, 4, 9, 9, seed=9)}
    result = prune(model, options, {"x": normal(3, 4, 9, 9)})
    assert result.step["tables"]["repair"][0]["substituted"]
    assert prune(model, options).sqnr(model, fresh) < 10
    assert result.sqnr(model, fresh) > 35


def test_a_budget_is_met_where_repair_has_the_rows(prune, write_model):
    """Two branches are equal but for their readers, of which one has 25 times the unknowns."""
    taps = np.zeros((4, 32, 5, 5), np.float32)
    taps[:, :, 2:3, 2:3] = normal(4, 32, 1, 1, seed=3)
    model = write_model(
        """branches (float[N, 500, 6, 6] x) => (float[N, 4, 6, 6] y) {
            [narrow] a = Conv(x, w1)
            [wide] b = Conv(x, w2)
            c = Conv(a, w3)
            d = Conv<pads = [2, 2, 2, 2]>(b, w4)
            y = Add(c, d)
        }""",
        {name: normal(32, 500, 1, 1, seed=2) for name in ("w1", "w2")}
        | {"w3": taps[:, :, 2:3, 2:3], "w4": taps},
    )
    data = {"x": normal(64, 500, 6, 6)}

    def lead_of_wide(repair):
        result = prune(model, {"keep_macs": 0.7, "align": 1, "repair": repair}, data)
        kept = {group["name"]: group["kept"] for group in result.step["tables"]["groups"]}
        return kept["wide"] - kept["narrow"]

    assert lead_of_wide(repair=False) <= 0 < lead_of_wide(repair=True)


def test_repair_matches_least_squares(prune, mlp):
    x = normal(20000, 6)
    result = prune(mlp, {"ratio": 0.5, "criterion": "l1"}, {"x": x}, split={"batch_size": 500})
    hidden = np.maximum(x @ result.weights["w1"].T + result.weights["b1"], 0)
    solution = np.linalg.lstsq(np.c_[hidden, np.ones(len(x))], run_model(mlp, {"x": x})[0])[0]
    fitted = np.c_[result.weights["w2"], result.weights["b2"]]
    np.testing.assert_allclose(fitted, solution.T, atol=3e-3)


def test_repair_helps_in_little_memory_and_with_few_samples(prune, cnn):
    options, fresh = {"ratio": 0.25, "criterion": "l1"}, {"x": normal(50, 3, 8, 8, seed=5)}
    plain = prune(cnn, options).sqnr(cnn, fresh)
    plenty = {"x": normal(400, 3, 8, 8)}
    tight = prune(cnn, options | {"align": 15, "repair_memory": 1}, plenty)
    layer = tight.step["tables"]["repair"][0]
    assert 0 < layer["refitted"] < layer["inputs"]
    assert tight.sqnr(cnn, fresh) > plain + 6
    assert prune(cnn, options, {"x": IMAGES["x"][:1]}).sqnr(cnn, fresh) > plain


def test_inputs_that_are_not_finite_spoil_no_weight(prune, mlp):
    x = normal(20, 6)
    x[3, 0] = np.inf
    result = prune(mlp, {"ratio": 0.5}, {"x": x})
    assert all(np.isfinite(weight).all() for weight in result.weights.values())
    assert "not finite" in result.step["tables"]["repair"][0]["skipped_because"]


def test_padding_changes_nothing(prune, write_model):
    text = """tokens (float[N, T, 6] x) => (float[N, T, 4] y) {
        a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) y = Add(c, b2)
    }"""
    model = write_model(text, {"w1": (6, 12), "w2": (12, 4), "b2": (4,)})
    x, mask = normal(20, 7, 6), np.arange(7) < np.arange(20)[:, None] % 5 + 2
    results = [
        prune(model, {"ratio": 0.5}, {"x": inputs, "mask": mask}, split={"mask": "mask"})
        for inputs in (x, np.where(mask[..., None], x, 50 * x + 9))
    ]
    assert results[0].path.read_bytes() == results[1].path.read_bytes()


@pytest.mark.parametrize("seed", range(len(STRUCTURES) // 2))
def test_repair_helps_on_every_structure(prune, write_model, seed):
    graph = PrunableGraph(seed, 18, STRUCTURES[seed :: len(STRUCTURES) // 2])
    model = write_model(graph.text, graph.weights, opset=18)
    data = {name: normal(300, *array.shape[1:]) for name, array in graph.inputs().items()}
    rows = 100 if graph.batch == "N" else graph.batch
    fresh = {name: normal(rows, *array.shape[1:], seed=1) for name, array in data.items()}
    options, split = {"ratio": 0.4, "criterion": "taylor", "align": 1}, {"batch_size": rows}
    plain, repaired = (
        prune(model, options | {"repair": repair}, data, split=split).sqnr(model, fresh)
        for repair in (False, True)
    )
    assert repaired > plain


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
    assert (saved["format"], point["kept"]) == (1, 6)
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
    file.write_text(json.dumps(saved | {"format": 2}))
    assert "format 2" in prune(model, again, status=2)
    file.write_text(json.dumps(saved)[:-9])
    assert "not a whole sensitivity file" in prune(model, again, status=2)


MASK = {"ratio": 0.5, "criterion": "l1", "mode": "mask"}
DISTILL = {"distill": {"iterations": 3, "learning_rate": 0.01}}


def unmask(how):
    return {"prune": {"name": "unmask", "masks": how}}


def test_masks_hold_through_training_and_are_cut(prune, resnet):
    model, inputs = resnet
    masked = prune(model, MASK, inputs)
    trained = prune(model, MASK, inputs, [DISTILL])
    cut = prune(model, MASK, inputs, [DISTILL, unmask("cut")])
    zeros = masked.weights["w1"] == 0
    assert zeros.mean() == 0.75
    np.testing.assert_array_equal(trained.weights["w1"] == 0, zeros)
    assert not np.array_equal(trained.weights["w1"], masked.weights["w1"])
    assert cut.weights["w1"].shape == (8, 8, 3, 3)
    assert cut.sqnr(trained.path, inputs) > 100


def test_masks_are_restored(prune, resnet):
    model, inputs = resnet
    assert prune(model, MASK, inputs, [unmask("restore")]).sqnr(model, inputs) > 200


def test_masks_are_cut_after_quantization(prune, resnet):
    model, inputs = resnet
    masked = prune(model, MASK, inputs, [{"quantize": {}}])
    cut = prune(model, MASK, inputs, [{"quantize": {}}, unmask("cut")])
    assert cut.share("macs") < 0.5
    assert cut.sqnr(masked.path, inputs) > 40


def test_single_zeros_cannot_be_cut(prune, mlp):
    later = [{"sparsify": {}}, unmask("cut")]
    assert "nothing to cut" in prune(mlp, {"ratio": 0}, then=later, status=2)


def test_masks_that_were_cut_do_not_hinder_repair(prune, mlp):
    again = {"prune": {"name": "again", "ratio": 0.5}}
    result = prune(mlp, MASK, {"x": normal(40, 6)}, [unmask("cut"), again])
    assert result.report["steps"][2]["tables"]["repair"][0]["refitted"] == 3


def test_a_quantized_model_is_cut_and_not_repaired(prune, cnn):
    later = [{"quantize": {}}, {"prune": {"name": "later"}}]
    result = prune(cnn, {"ratio": 0}, IMAGES, later)
    assert result.share("macs") == pytest.approx(0.5, rel=0.02)
    assert "quantized" in result.report["steps"][2]["tables"]["repair"][0]["skipped_because"]


def test_masking_with_repair_equals_cutting(prune, cnn):
    cut = prune(cnn, {}, LABELLED)
    assert prune(cnn, {"mode": "mask", "repair": True}, LABELLED).sqnr(cut.path, IMAGES) > 100


def test_a_second_pruning_takes_masked_channels_first(prune, mlp):
    second = {"prune": {"name": "second", "ratio": 0.5, "criterion": "fpgm"}}
    result = prune(mlp, MASK | {"ratio": 0.25}, then=[second])
    assert np.abs(result.weights["w1"]).sum(1).min() > 0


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
