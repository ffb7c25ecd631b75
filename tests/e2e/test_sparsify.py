"""The `sparsify` step, and that masks outlast the steps after it, seen in the written file."""

import itertools
import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from quantized import normal
from training import constants_of
from wording import lacks

LAYERS = ["stem", "/block/conv1", "/block/conv2", "depthwise", "pointwise", "head"]
MOMENTUM = {"optimizer": "sgd", "learning_rate": 0.01, "weight_decay": 0.01}


def weights_of(path):
    """Each layer's second input, or its integer codes."""
    graph = onnx.load(path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    weights = {}
    for node in graph.node:
        name = node.input[1] if node.op_type in ("Conv", "Gemm", "MatMul") else None
        while name in producers:
            name = producers[name].input[0]
        if name in constants:
            weights[node.name] = constants[name]
    return weights


@dataclass
class Result:
    path: object
    steps: list
    log: str

    @property
    def zeros(self):
        return {layer: values == 0 for layer, values in weights_of(self.path).items()}

    @property
    def reasons(self):
        layers = self.steps[0]["layers"]
        return {layer["name"]: layer["detail"] for layer in layers if not layer["compressed"]}


@pytest.fixture
def run(tmp_path, wring, write_recipe, resnet):
    """run(*steps, ranks=None, status=0, model=..., tune=False) gives a Result, or the message."""
    default_model, inputs = resnet
    np.savez(tmp_path / "data.npz", **inputs, labels=np.arange(32) % 10)
    numbers = itertools.count()

    def run(*steps, ranks=None, status=0, model=default_model, tune=False):
        output = tmp_path / f"out{next(numbers)}"
        splits = ["calibration", "train", *(["tune"] if tune else [])]
        recipe = {"model": model, "output": output, "threads": 1, "steps": steps}
        recipe["default_gate"] = False
        if model == default_model:
            recipe["data"] = {split: {"path": "data.npz", "batch_size": 8} for split in splits}
        if tune:
            recipe["data"]["eval"] = "data.npz"
            recipe["evaluate"] = {"metric": "sqnr"}
        done = wring("run", write_recipe(recipe), ranks=ranks, status=status)
        if status:
            return done.stderr
        onnx.checker.check_model(output / "model.onnx", full_check=True)
        onnxruntime.InferenceSession(output / "model.onnx")
        report = json.loads((output / "report.json").read_text())
        return Result(output / "model.onnx", report["steps"], done.stderr)

    return run


def smallest(values, ratio):
    order = np.argsort(np.abs(values).ravel(), kind="stable")
    zeros = np.zeros(values.size, bool)
    zeros[order[: int(ratio * values.size + 0.5)]] = True
    return zeros.reshape(values.shape)


def pattern_zeros(values, axis, kept=2, run=4):
    rows = np.moveaxis(values, axis, -1)
    zeros = np.zeros(rows.shape, bool)
    for first in range(0, rows.shape[-1], run):
        order = np.argsort(np.abs(rows[..., first : first + run]), kind="stable")
        np.put_along_axis(zeros[..., first : first + run], order[..., :-kept], True, -1)
    return np.moveaxis(zeros, -1, axis)


def test_a_ratio_zeroes_each_layers_smallest_weights_and_nothing_else(run, resnet):
    overrides = [{"match": "/block/*", "ratio": 0.9}, {"match": "pointwise", "threshold": 0.2}]
    result = run({"sparsify": {"ratio": 0.6, "exclude": "stem", "overrides": overrides}})
    expected = constants_of(resnet[0])
    for name, ratio in {"w1": 0.9, "w2": 0.9, "w3": 0.6, "w5": 0.6}.items():
        expected[name] = np.where(smallest(expected[name], ratio), 0, expected[name])
    expected["w4"] = np.where(np.abs(expected["w4"]) < 0.2, 0, expected["w4"])
    np.testing.assert_equal(constants_of(result.path), expected)
    graphs = (onnx.load(path).graph for path in (result.path, resnet[0]))
    np.testing.assert_equal(*([(node.op_type, *node.input) for node in g.node] for g in graphs))
    assert result.reasons == {"stem": "excluded by 'stem'"}
    zeros = np.concatenate([own.ravel() for own in result.zeros.values()])
    assert result.steps[0]["tables"]["sparsity"] == [
        {"elements": zeros.size, "zeros": zeros.sum(), "sparsity": zeros.mean()}
    ]


def test_a_global_ratio_ranks_the_chosen_layers_together(run, resnet):
    result = run({"sparsify": {"ratio": 0.7, "scope": "global", "ops": ["Conv", "Gemm"]}})
    assert result.reasons == {"depthwise": "DepthwiseConv is not in `ops`"}
    before, after = (
        np.concatenate([weights[layer].ravel() for layer in LAYERS if layer != "depthwise"])
        for weights in (weights_of(resnet[0]), weights_of(result.path))
    )
    np.testing.assert_array_equal(after == 0, smallest(before, 0.7))


def test_a_layer_with_no_weight_left_draws_a_warning(run):
    options = {"overrides": [{"match": "head", "threshold": 100}]}
    assert "every weight is now zero in head;" in run({"sparsify": options}).log
    assert lacks(run({"sparsify": {}}).log, "now zero")


def test_equal_magnitudes_still_give_the_exact_ratio(run, write_model):
    signs = np.sign(normal(10, 10))
    text = "g (float[N, 10] x) => (float[N, 10] y) { [dense] y = MatMul(x, w) }"
    result = run({"sparsify": {"ratio": 0.37}}, model=write_model(text, {"w": signs}, "ties.onnx"))
    np.testing.assert_array_equal(result.zeros["dense"], smallest(signs, 0.37))


@pytest.mark.parametrize(("kept", "length"), [(2, 4), (1, 3)])
def test_a_pattern_runs_along_each_kind_of_layers_inputs(run, write_model, kept, length):
    axes = {"conv": 1, "up": 0, "plain": 0, "turned": 1, "left": 1, "behind": 1, "w": 2, "r": 2}
    model = write_model(
        """g (float[N, 8, 4, 4] x, float[5, 11] v) => (float[N, 2, 5, 5] y, float[3, 1, 1, 4] z) {
            a = Conv(x, conv)
            [narrow] b = Conv<group = 12>(a, depthwise)
            y = ConvTranspose(b, up)
            c = MatMul(v, plain)
            d = Gemm<transB = 1>(c, turned)
            e = MatMul(left, d)
            t = Transpose(behind)
            f = MatMul(e, t)
            s = Unsqueeze(f, one)
            z = GRU<hidden_size = 4>(s, w, r)
        }""",
        {"conv": (12, 8, 1, 1), "depthwise": (12, 1, 1, 1), "up": (12, 2, 2, 2), "plain": (11, 8)}
        | {"turned": (6, 8), "left": (3, 5), "behind": (8, 6), "w": (1, 12, 8), "r": (1, 12, 4)}
        | {"one": np.array([1])},
        "kinds.onnx",
    )
    result = run({"sparsify": {"pattern": f"{kept}:{length}"}}, model=model)
    before, after = constants_of(model), constants_of(result.path)
    for name, axis in axes.items():
        expected = np.where(pattern_zeros(before[name], axis, kept, length), 0, before[name])
        np.testing.assert_array_equal(after[name], expected, name)
    assert result.reasons == {"narrow": f"each output has 1 inputs, fewer than {length}"}


def test_weights_that_others_need_whole_are_left_alone(run, write_model):
    model = write_model(
        """g (int64[N] tokens) => (float[N, 9] y) {
            [lookup] a = Gather(table, tokens)
            [first] b = MatMul(a, shared)
            [second] c = MatMul(b, shared)
            [own] d = MatMul(c, w)
            [tied] y = Gemm<transB = 1>(d, table)
        }""",
        {"table": (9, 4), "shared": (4, 4), "w": (4, 4)},
        "tied.onnx",
    )
    result = run({"sparsify": {"exclude": "second"}}, model=model)
    assert {layer: zeros.mean() for layer, zeros in result.zeros.items() if zeros.any()} == {
        "own": 0.5
    }
    assert "'second'" in result.reasons["first"]
    assert "'lookup'" in result.reasons["tied"]


LATER_STEPS = {
    "sgd": [{"train": MOMENTUM | {"iterations": 4, "batch_norm": "sync"}}],
    "from scratch": [{"train": {"iterations": 4, "initialize": "random"}}],
    "distill": [{"distill": {"iterations": 4, "weight_decay": 0.1, "learning_rate": 0.01}}],
    "qat": [{"quantize": {}}, {"train": {"iterations": 4, "learning_rate": 0.02}}],
    "quantize, distill": [{"quantize": {}}, {"distill": {"iterations": 4, "learning_rate": 0.02}}],
}


@pytest.mark.parametrize(
    ("later", "ranks"), [*((later, None) for later in LATER_STEPS), ("sgd", 3), ("qat", 2)]
)
def test_masks_outlast_later_steps(run, resnet, later, ranks):
    *earlier, last = [{"sparsify": {"ratio": 0.6}}, *LATER_STEPS[later]]
    before = weights_of(run(*earlier).path)
    after = weights_of(run(*earlier, last, ranks=ranks).path)
    for layer, values in weights_of(resnet[0]).items():
        held = smallest(values, 0.6)
        assert not after[layer][held].any(), layer
        assert (after[layer] != before[layer])[~held].mean() > 0.2, f"{layer} did not learn"


def test_a_mask_follows_a_weight_whose_transpose_is_folded(run, write_model, resnet):
    text = """g (float[N, 3, 16, 16] x) => (float[N, 10] y) {
        f = Flatten(x)  t = Transpose(w)  [dense] y = MatMul(f, t)
    }"""
    model = write_model(text, {"w": (10, 768)})
    result = run({"sparsify": {"pattern": "2:4"}}, *LATER_STEPS["qat"], model=model)
    assert result.zeros["dense"][pattern_zeros(constants_of(model)["w"], 1).T].all()


def test_one_shot_writes_the_same_bytes_on_several_ranks(run):
    steps = [{"sparsify": {"scope": "global"}}, {"quantize": {}}]
    assert run(*steps).path.read_bytes() == run(*steps, ranks=2).path.read_bytes()


@pytest.mark.parametrize("ranks", [None, 2])
def test_gradual_sparsity_ends_exact_whatever_the_judge_prefers(run, resnet, ranks):
    """By SQNR the dense first state is the best, and momentum pushes on newly masked weights."""
    options = MOMENTUM | {"ratio": 0.75, "iterations": 12, "tune_every": 1, "freeze": "stem"}
    result = run({"sparsify": options | {"rounds": 3}}, ranks=ranks, tune=True)
    assert {zeros.mean() for zeros in result.zeros.values()} == {0.75}
    training = result.steps[0]["training"]
    assert training["kept_iteration"] >= 6
    one_shot = smallest(weights_of(resnet[0])["head"], 0.75)
    assert (result.zeros["head"] != one_shot).any(), "the masks go by the weights as trained"


def test_zeros_grow_in_a_quantized_model(run):
    gradual = {"sparsify": {"ratio": 0.6, "iterations": 4}}
    result = run({"quantize": {}}, gradual, {"train": {"iterations": 2}})
    for layer, zeros in result.zeros.items():
        assert zeros.mean() == pytest.approx(0.6, abs=0.02), layer


@pytest.mark.parametrize(
    "step",
    [
        {"quantize": {"rounding": "adaround", "equalize": "calibrated", "smooth": True}},
        {"quantize_weights": {"rounding": "gptq"}},
        {"search": {"average_bits": 6, "trials": 2}},
    ],
    ids=["adaround", "gptq", "search"],
)
def test_a_pattern_outlasts_the_solvers(run, step):
    sparse = {"sparsify": {"pattern": "2:4"}}
    before, after = run(sparse).zeros, run(sparse, step).zeros
    assert sum(zeros.any() for zeros in before.values()) == 4
    for layer, zeros in before.items():
        held = zeros if zeros.shape == after[layer].shape else zeros.T  # a Gemm may become a MatMul
        assert after[layer][held].all(), layer


def test_a_quantized_file_is_refused_with_the_remedy(run):
    quantized = run({"quantize": {}}).path
    assert "start from the float model" in run({"sparsify": {}}, model=quantized, status=2)


def test_the_schedule_is_cubic(run):
    """With no learning, each point of the curve has the SQNR of one shot at that round's ratio."""
    options = {"ratio": 0.8, "initial_ratio": 0.2, "rounds": 2, "ramp": 1, "iterations": 2}
    gradual = run({"sparsify": options | {"learning_rate": 0, "tune_every": 1}}, tune=True)
    for point, ratio in zip(gradual.steps[0]["training"]["curve"], [0.2, 0.725, 0.8], strict=True):
        report = run({"sparsify": {"ratio": ratio}}, tune=True).path.parent / "report.json"
        assert point["metric"] == pytest.approx(json.loads(report.read_text())["sqnr_db"], abs=1e-3)


def test_a_gradual_pattern_ends_as_the_pattern(run):
    result = run({"sparsify": MOMENTUM | {"pattern": "2:4", "iterations": 6}})
    for layer in ["/block/conv1", "pointwise", "head"]:
        assert (np.moveaxis(result.zeros[layer], 1, -1).reshape(-1, 4).sum(1) == 2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 75}, "for 75%, write 0.75"),
        ({"ratio": 0}, "would zero nothing"),
        ({"ratio": 0.5, "pattern": "2:4"}, "remove one of them"),
        ({"pattern": "4:2"}, "'4:2' is no pattern"),
        ({"pattern": "2/4"}, "'2/4' is no pattern"),
        ({"threshold": 0.1, "scope": "global"}, "only with `ratio`"),
        ({"rounds": 5}, "add `epochs` or `iterations`"),
        ({"epochs": 1, "initial_ratio": 0.9}, "above `ratio`"),
        ({"exclude": "block"}, r"try '*block*'"),
        ({"overrides": [{"match": "pool", "ratio": 0.1}]}, "matches no convolution"),
        ({"overrides": [{"match": "head"}]}, "give a `ratio`"),
        ({"ration": 0.5}, "did you mean 'ratio'"),
    ],
)
def test_mistakes_are_named(run, options, message):
    assert message in run({"sparsify": options}, status=2)
