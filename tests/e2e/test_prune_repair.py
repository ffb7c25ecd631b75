"""Repair after pruning, checked with NumPy and ONNX Runtime."""

import numpy as np
import pytest
from prunable_graphs import STRUCTURES, PrunableGraph
from pruning import IMAGES
from quantized import normal, run_model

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
