"""The distill step: its losses against NumPy, what it writes, what it wins back, its errors."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from quantized import normal, run_model, sqnr
from wording import lacks

NETWORK = """net (float[N, 3, 6, 6] {input}) => (float[N, 5] {output}) {{
    [conv1] a = Conv<pads = [1, 1, 1, 1]>({input}, w1)
    b = Tanh(a)
    [conv2] c = Conv<pads = [1, 1, 1, 1]>(b, w2)
    d = Flatten(c)
    [head] z = Gemm<transB = 1>(d, w3)
    {output} = {last}(z)
}}"""


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def soft_label(student, teacher, temperature=1, teacher_temperature=None):
    wanted = np.exp(log_softmax(teacher / (teacher_temperature or temperature)))
    return -(wanted * log_softmax(student / temperature)).sum(-1).mean()


def l2(student, teacher):
    return np.mean((student - teacher) ** 2)


def flow(first, second):
    return np.einsum("nihw,njhw->nij", first, second) / first[0, 0].size


def dkd(student, teacher, temperature, alpha, beta):
    is_target = np.arange(teacher.shape[1]) == teacher.argmax(1)[:, None]

    def decouple(logits):
        probabilities = np.exp(log_softmax(logits / temperature))
        target = probabilities[is_target][:, None]
        others = probabilities[~is_target].reshape(len(logits), -1)
        return np.hstack([target, 1 - target]), others / (1 - target)

    pairs = zip(decouple(student), decouple(teacher), strict=True)
    binary, others = (np.mean(wanted * np.log(wanted / given)) for given, wanted in pairs)
    return temperature**2 * (alpha * binary + beta * others)


def tensors(path, inputs):
    """Every tensor that the model computes, from ONNX Runtime, as float64."""
    model = onnx.load(path)
    del model.graph.output[:]
    names = [name for node in model.graph.node for name in node.output]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = run_model(model.SerializeToString(), inputs, optimize=False)
    return {name: value.astype(np.float64) for name, value in zip(names, values, strict=True)}


def weights(path):
    return {entry.name: numpy_helper.to_array(entry) for entry in onnx.load(path).graph.initializer}


@dataclass
class Result:
    model: Path
    curve: list
    messages: str

    @property
    def first(self):
        return next(point for point in self.curve if point.get("loss") is not None)


@pytest.fixture
def network(write_model):
    def write(name, seed, width=4, input="x", output="y", last="Identity", opset=17):
        shapes = {"w1": (width, 3, 3, 3), "w2": (2, width, 3, 3), "w3": (5, 72)}
        values = {key: 0.25 * normal(*shape, seed=seed) for key, shape in shapes.items()}
        text = NETWORK.format(input=input, output=output, last=last)
        return write_model(text, values, f"{name}.onnx", opset)

    return write


@pytest.fixture
def distill(tmp_path, wring, write_recipe):
    """Runs `before` and then one distill step. With a status, it gives the message instead."""
    numbers = itertools.count()

    def run(model, arrays, options, before=(), split=None, data=None, ranks=None, status=0):
        output = tmp_path / f"out{next(numbers)}"
        np.savez(tmp_path / "data.npz", **arrays)
        source = {"path": "data.npz", "batch_size": 7} | (split or {})
        recipe = {
            "model": model,
            "default_gate": False,
            "output": output,
            "data": dict.fromkeys(data or ["train", "calibration"][: 1 + len(before)], source),
            "steps": [*before, {"distill": options}],
        }
        result = wring("run", write_recipe(recipe), ranks=ranks, status=status)
        if status:
            assert not (output / "model.onnx").exists()
            return result.stderr
        report = json.loads((output / "report.json").read_text())
        return Result(
            output / "model.onnx", report["steps"][-1]["training"]["curve"], result.stderr
        )

    return run


IMAGES = {"x": normal(7, 3, 6, 6, seed=5)}
ONE_STEP = {"iterations": 1, "log_every": 1, "learning_rate": 0.0001}


def test_each_loss_matches_numpy_and_they_are_weighted(network, distill):
    student, teacher = network("student", 1), network("teacher", 2)
    s, t = tensors(student, IMAGES), tensors(teacher, IMAGES)
    cases = [
        ({"kind": "soft_label"}, soft_label(s["z"], t["z"])),
        (
            {"kind": "soft_label", "temperature": 2, "teacher_temperature": 4, "weight": 3},
            soft_label(s["z"], t["z"], 2, 4),
        ),
        ({"kind": "l2", "weight": 0.5}, l2(s["z"], t["z"])),
        ({"kind": "l2", "tensor": "a", "teacher_tensor": "b"}, l2(s["a"], t["b"])),
        ({"kind": "l2", "tensor": "c", "relative": True}, l2(s["c"], t["c"]) / l2(t["c"], 0)),
        (
            {"kind": "fsp", "tensor": ["a", "c"], "weight": 10},
            l2(flow(s["a"], s["c"]), flow(t["a"], t["c"])),
        ),
        ({"kind": "dkd", "temperature": 3, "alpha": 2, "beta": 8}, dkd(s["z"], t["z"], 3, 2, 8)),
    ]
    options = ONE_STEP | {"teacher": teacher, "losses": [entry for entry, _ in cases]}
    first = distill(student, IMAGES, options).first
    assert list(first["terms"].values()) == pytest.approx([value for _, value in cases], rel=1e-4)
    total = sum(entry.get("weight", 1) * value for entry, value in cases)
    assert first["loss"] == pytest.approx(total, rel=1e-4)


def test_unlike_teachers_teach_and_are_gone_from_the_result(network, distill):
    student = network("student", 1, last="Softmax", opset=13)
    wide = network("wide", 2, width=8, input="pixels", output="scores", opset=21)
    soft = network("soft", 3, last="Softmax")
    teachers = [{"model": wide, "inputs": {"pixels": "x"}}, {"model": soft, "name": "soft"}]
    losses = ["soft_label", {"kind": "l2", "tensor": "b", "teacher": "soft"}]
    result = distill(student, IMAGES, ONE_STEP | {"teacher": teachers, "losses": losses})

    s, t = tensors(student, IMAGES), tensors(soft, IMAGES)
    wide_logits = tensors(wide, {"pixels": IMAGES["x"]})["z"]
    expected = soft_label(s["z"], wide_logits) + soft_label(s["z"], t["z"]) + l2(s["b"], t["b"])
    assert result.first["loss"] == pytest.approx(expected, rel=1e-4)

    written, original = onnx.load(result.model), onnx.load(student)
    onnx.checker.check_model(written, full_check=True)
    assert [n.op_type for n in written.graph.node] == [n.op_type for n in original.graph.node]
    assert written.opset_import == original.opset_import
    before, after = weights(student), weights(result.model)
    assert after.keys() == before.keys()
    assert not any(np.array_equal(after[name], before[name]) for name in before)


@pytest.mark.parametrize("rows", ["N", 4])
def test_a_teacher_may_take_inputs_that_the_student_lacks(write_model, distill, rows):
    student = write_model(
        f"""small (int64[{rows}, T] ids) => (float[{rows}, T, 3] logits) {{
            logits = Gather(w, ids)
        }}""",
        {"w": (5, 3)},
    )
    teacher = write_model(
        """large (int64[N, T] ids, int32[N, T] types) => (float[N, T, 3] logits) {
            a = Gather(words, ids)
            b = Gather(kinds, types)
            logits = Add(a, b)
        }""",
        {"words": normal(5, 3, seed=1), "kinds": normal(2, 3, seed=2)},
        "teacher.onnx",
    )
    random = np.random.default_rng(0)
    arrays = {"ids": random.integers(0, 5, (7, 6)), "segments": random.integers(0, 2, (7, 6))}

    def run(inputs, **more):
        options = ONE_STEP | {"teacher": {"model": teacher, "inputs": inputs}}
        return distill(student, arrays, options, **more)

    for feed, types in [(1, np.ones((7, 6))), ({"array": "segments"}, arrays["segments"])]:
        result = run({"types": feed})
        wanted = tensors(teacher, {"ids": arrays["ids"], "types": types.astype(np.int32)})["logits"]
        given = weights(student)["w"][arrays["ids"]]
        assert result.first["loss"] == pytest.approx(soft_label(given, wanted), rel=1e-4)
        assert [entry.name for entry in onnx.load(result.model).graph.input] == ["ids"]
    assert "a number for a constant, or `{array: types}`" in run({}, status=2)
    assert "no array 'segment'" in run({"types": {"array": "segment"}}, status=2)
    arrays["flags"] = np.zeros((7, 6, 2))
    assert "but the input 'teacher/types' takes" in run({"types": {"array": "flags"}}, status=2)
    assert "did you mean 'types'" in run({"type": 0}, status=2)


def test_ranges_are_learned_again_after_a_distillation_that_learned_them(network, distill):
    """The first distillation changes nothing, so the second must do what it would do alone."""
    learning = {"weight_ranges": "lsq", "activation_ranges": "lsq", "iterations": 3}
    learning["learning_rate"] = 0.0001
    quantize, idle = {"quantize": {"weight_bits": 3}}, {"distill": learning | {"learning_rate": 0}}
    alone, second = (
        weights(distill(network("m", 1), IMAGES, learning, before).model)
        for before in ([quantize], [quantize, idle])
    )
    np.testing.assert_equal(second, alone)


def test_a_student_that_is_its_own_teacher_is_warned_of(network, distill):
    model = network("model", 1)
    assert "nothing to learn" in distill(model, IMAGES, ONE_STEP).messages
    assert lacks(distill(model, IMAGES, ONE_STEP, [{"quantize": {}}]).messages, "warning")


def test_a_teacher_that_relies_on_its_fixed_batch_size_is_explained(write_model, distill):
    student = write_model(
        "s (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": (4, 3)}
    )
    teacher = write_model(
        "t (float[1, 4] x) => (float[1, 3] y) { h = MatMul(x, w) y = Reshape(h, shape) }",
        {"w": (4, 3), "shape": np.array([1, -1])},
        "teacher.onnx",
    )
    message = distill(student, {"x": normal(7, 4)}, {"teacher": teacher}, status=2)
    assert "the teacher's batch size is fixed at 1" in message


def test_the_teacher_stays_as_it_was(resnet, distill):
    """Were its batch norm to follow the batch, as the student's does, the two would be equal."""
    model, inputs = resnet
    options = {"losses": "l2", "batch_norm": "sync", "iterations": 3, "log_every": 1}
    result = distill(model, inputs, options | {"learning_rate": 1e-12}, split={"batch_size": 32})
    losses = [point["loss"] for point in result.curve if point.get("loss") is not None]
    assert losses[0] > 1e-6
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)


def test_labels_count_only_where_there_are_some(network, distill):
    student, teacher = network("student", 1), network("teacher", 2)
    labels = np.array([3, -1, -1, 0, -1, 4, -1])
    options = {"teacher": teacher, "ignore_label": -1, "label_weight": 2}
    first = distill(student, IMAGES | {"labels": labels}, ONE_STEP | options).first
    s, t = tensors(student, IMAGES)["z"], tensors(teacher, IMAGES)["z"]
    label_loss = -log_softmax(s)[[0, 3, 5], [3, 0, 4]].mean()
    assert first["loss"] == pytest.approx(2 * label_loss + soft_label(s, t), rel=1e-4)


def test_padding_counts_in_no_loss(write_model, distill):
    text = """tagger (float[N, T, 4] x) => (float[N, T, 3] logits, float[N, T] start_logits) {
        logits = MatMul(x, w)
        start_logits = MatMul(x, v)
    }"""
    student, teacher = (
        write_model(text, {"w": normal(4, 3, seed=n), "v": normal(4, seed=n)}, f"{n}.onnx")
        for n in (1, 2)
    )
    x, lengths = normal(3, 6, 4), [6, 2, 4]
    mask = np.arange(6) < np.array(lengths)[:, None]
    options = {"teacher": teacher, "losses": ["soft_label", {"kind": "l2", "tensor": "logits"}]}
    result = distill(student, {"x": x, "real": mask}, ONE_STEP | options, split={"mask": "real"})
    s, t = tensors(student, {"x": x}), tensors(teacher, {"x": x})
    starts = [
        soft_label(s["start_logits"][row, :length], t["start_logits"][row, :length])
        for row, length in enumerate(lengths)
    ]
    tokens = s["logits"][mask], t["logits"][mask]
    expected = [soft_label(*tokens), np.mean(starts), l2(*tokens)]
    assert list(result.first["terms"].values()) == pytest.approx(expected, rel=1e-4)


def test_rows_that_fill_a_fixed_batch_count_in_no_loss(write_model, distill):
    text = "fixed (float[4, 6] x) => (float[4, 3] y) { y = MatMul(x, w) }"
    matrices = normal(6, 3, seed=1), normal(6, 3, seed=2)
    student, teacher = (write_model(text, {"w": w}, f"{n}.onnx") for n, w in enumerate(matrices))
    x = normal(7, 6)
    first = distill(student, {"x": x}, ONE_STEP | {"teacher": teacher}).first
    assert first["loss"] == pytest.approx(soft_label(*(x @ w for w in matrices)), rel=1e-4)


def test_with_no_keys_it_recovers_from_the_calibration_data(network, distill, quantize):
    model = network("model", 1)
    inputs, unseen = {"x": normal(512, 3, 6, 6)}, {"x": normal(256, 3, 6, 6, seed=9)}
    options = {"weight_bits": 3}
    rounded = quantize(model, inputs, options).path
    distilled = distill(model, inputs, {}, [{"quantize": options}], data=["calibration"]).model
    reference, before, after = (run_model(path, unseen)[0] for path in (model, rounded, distilled))
    # A softmax ignores what all of a sample's scores have in common.
    right, start, end = (x - x.mean(1, keepdims=True) for x in (reference, before, after))
    assert sqnr(right, end) > sqnr(right, start) + 0.5
    least, first, last = (
        -(np.exp(log_softmax(reference)) * log_softmax(logits)).sum()
        for logits in (reference, before, after)
    )
    assert last - least < 0.9 * (first - least)


def test_a_detector_learns_from_the_tensors_before_its_suppression(write_model, distill):
    model = write_model(
        """detector (float[N, 3, 4, 4] x) => (float[K, 4] detections) {
            [head] maps = Conv<pads = [1, 1, 1, 1]>(x, w)
            rows = Reshape(maps, shape)
            box_rows, class_rows = Split<axis = 1>(rows, parts)
            boxes = Transpose<perm = [0, 2, 1]>(box_rows)
            scores = Sigmoid(class_rows)
            kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, limit)
            index = Gather<axis = 1>(kept, columns)
            detections = GatherND(boxes, index)
        }""",
        {"w": (6, 3, 3, 3), "shape": np.array([0, 6, 16]), "parts": np.array([4, 2])}
        | {"limit": np.array([3]), "columns": np.array([0, 2])},
    )
    before = [{"quantize": {"weight_bits": 3}}]
    result = distill(model, {"x": normal(14, 3, 4, 4)}, ONE_STEP, before)
    terms = result.first["terms"]
    assert terms.keys() == {"l2(boxes, teacher/boxes)", "l2(scores, teacher/scores)"}
    assert all(0 < noise_over_signal < 0.2 for noise_over_signal in terms.values())
    assert run_model(result.model, {"x": normal(1, 3, 4, 4)})[0].shape[1] == 4


def test_ranks_agree_on_batches_that_do_not_divide(network, distill):
    student, teacher = network("student", 1), network("teacher", 2)
    losses = ["dkd", {"kind": "fsp", "tensor": ["a", "c"]}, {"kind": "l2", "relative": True}]
    options = {"teacher": teacher, "losses": losses, "iterations": 6}
    options |= {"optimizer": "sgd", "learning_rate": 0.02}
    inputs = {"x": normal(16, 3, 6, 6)}  # the last batch leaves one of three ranks with nothing
    alone, *others = (weights(distill(student, inputs, options, ranks=n).model) for n in (1, 2, 3))
    assert np.abs(alone["w3"] - weights(student)["w3"]).max() > 1e-3
    for other, name in itertools.product(others, alone):
        np.testing.assert_allclose(other[name], alone[name], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"losses": {"kind": "l2", "tensor": "a", "teacher_tensor": "b"}},
            [
                "steps.distill",
                "student's 'a' [",
                ", 4, 6, 6]",
                "teacher's 'b' [",
                ", 8, 6, 6]",
            ],
        ),
        ({"losses": {"kind": "fsp", "tensor": ["a", "c"]}}, ["'a' [", "'c' [", "channels"]),
        ({"losses": {"kind": "l2", "tensor": "head"}}, ["is a node", "'scores'"]),
        ({"losses": {"kind": "l2", "tensor": "score"}}, ["student", "did you mean 'scores'?"]),
        ({"losses": {"kind": "l2", "tensor": "b", "teacher_tensor": "e"}}, ["teacher computes no"]),
        ({"losses": {"kind": "l2", "tensor": "a"}, "freeze": ["conv1"]}, ["no gradient", "'a'"]),
        ({"losses": {"kind": "fsp", "tensor": "a"}}, ["a list of two tensors"]),
        ({"losses": {"kind": "l2", "temperature": 2}}, ["temperature"]),
        ({"losses": {"kind": "l2", "teacher": "techer"}}, ["did you mean 'teacher'?"]),
        ({"losses": "soft_labels"}, ["did you mean 'soft_label'?"]),
        ({"teacher": "missing.onnx"}, ["steps.distill.teacher", "missing.onnx"]),
        ({"teacher": {"model": "teacher.onnx", "inputs": {"x": "xx"}}}, ["no input 'xx'"]),
        ({"temperature": 4}, ["write `losses: {kind: soft_label, temperature"]),
        ({"label_weight": 1}, ["labels"]),
    ],
)
def test_mistakes_are_named_before_any_step_starts(network, distill, options, expected):
    student, teacher = network("student", 1, output="scores"), network("teacher", 2, width=8)
    message = distill(student, IMAGES, {"teacher": teacher} | options, [{"quantize": {}}], status=2)
    assert len(message.strip().splitlines()) == 1, message
    assert all(part in message for part in expected), message
