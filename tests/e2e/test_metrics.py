"""Each metric against scikit-learn, pycocotools or NumPy, on the same predictions."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics as sk
from sklearn.metrics.pairwise import paired_cosine_distances

ONNX_TYPES = {"float32": "float", "int64": "int64"}


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def run(wring, write_recipe, tmp_path):
    """run(data, metrics, ranks, **recipe) evaluates model.onnx, and gives the metrics' reports."""

    def run_recipe(data, metrics, ranks=3, **rest):
        recipe = {"model": "model.onnx", "output": "out", "data": data, "metrics": metrics} | rest
        recipe["default_gate"] = False  # the labels are random
        wring("run", write_recipe(recipe), ranks=ranks)
        return json.loads((tmp_path / "out" / "report.json").read_text())["metrics"][: len(metrics)]

    return run_recipe


@pytest.fixture
def write_predictions(write_model, tmp_path):
    """Saves data.npz, and a model whose output `NAME_out` is the array NAME of `predictions`."""

    def write(predictions, batch="N", **arrays):
        def declare(suffix):
            return ", ".join(
                f"{ONNX_TYPES[value.dtype.name]}[{', '.join(map(str, [batch, *value.shape[1:]]))}]"
                f" {name}{suffix}"
                for name, value in predictions.items()
            )

        nodes = "\n".join(f"{name}_out = Identity({name})" for name in predictions)
        write_model(f"g ({declare('')}) => ({declare('_out')}) {{ {nodes} }}")
        np.savez(tmp_path / "data.npz", **predictions, **arrays)

    return write


def baselines(reports):
    return [report["baseline"] for report in reports]


def npz(batch_size=4, **options):
    return {"eval": {"path": "data.npz", "batch_size": batch_size} | options}


def normal(random, *shape):
    return random.standard_normal(shape).astype(np.float32)


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


@pytest.mark.parametrize(("batch", "batch_size", "ranks"), [("N", 1, 2), ("N", 50, 3), (8, 8, 2)])
def test_classification_and_regression(run, write_predictions, random, batch, batch_size, ranks):
    labels, binary = random.integers(0, 9, 50), random.integers(0, 2, 50)
    scores = normal(random, 50, 9) + np.eye(9, dtype=np.float32)[labels]
    tied = np.round(normal(random, 50, 1) + binary[:, None].astype(np.float32))
    pair = normal(random, 50, 2)
    targets = random.standard_normal((50, 9))
    write_predictions(
        {"scores": scores, "tied": tied, "pair": pair, "chances": softmax(pair)},
        batch,
        labels=labels,
        one_hot=np.eye(9)[labels],
        binary=binary,
        targets=targets,
    )
    pair_auc = sk.roc_auc_score(binary, softmax(pair)[:, 1])
    values = targets.ravel(), scores.ravel().astype(np.float64)
    cases = [
        ("top1", "scores", "labels", sk.accuracy_score(labels, scores.argmax(1))),
        ("top1", "scores", "one_hot", sk.accuracy_score(labels, scores.argmax(1))),
        ("top5", "scores", "labels", sk.top_k_accuracy_score(labels, scores, k=5)),
        ("auc", "tied", "binary", sk.roc_auc_score(binary, tied)),
        ("auc", "pair", "binary", pair_auc),
        ("auc", "chances", "binary", pair_auc),
        ("rmse", "scores", "targets", sk.root_mean_squared_error(*values)),
        ("mae", "scores", "targets", sk.mean_absolute_error(*values)),
    ]
    metrics = [{"metric": m, "output": f"{y}_out", "labels": array} for m, y, array, _ in cases]
    reports = run(npz(batch_size), metrics, ranks)
    assert baselines(reports) == pytest.approx([case[-1] for case in cases], rel=1e-12)


def test_miou(run, write_predictions, random):
    labels = random.choice([0, 1, 2, 255], (7, 12, 10)).astype(np.uint8)
    logits = normal(random, 7, 6, 12, 10)
    logits[:, 5] = -9  # a class that is neither labelled nor predicted
    small = normal(random, 7, 6, 5, 3)  # no label lies halfway between two predictions
    enlarged = [
        Image.fromarray(classes.astype(np.uint8)).resize((10, 12), Image.Resampling.NEAREST)
        for classes in small.argmax(1)
    ]
    outputs = {
        "logits": (logits, logits.argmax(1)),
        "nhwc": (logits.transpose(0, 2, 3, 1), logits.argmax(1)),
        "classes": (logits.argmax(1), logits.argmax(1)),
        "binary": (logits[:, :1], logits[:, 0] > 0),
        "small": (small, np.array(enlarged)),
    }
    truths = {"labels": labels, "two": np.where(labels == 2, 1, labels)}
    write_predictions({name: output for name, (output, _) in outputs.items()}, **truths)

    metrics, expected = [], []
    kept = labels != 255
    for name, (_, classes) in outputs.items():
        array = "two" if name == "binary" else "labels"
        metrics.append(
            {"metric": "miou", "output": f"{name}_out", "labels": array, "ignore_label": 255}
        )
        expected.append(sk.jaccard_score(truths[array][kept], classes[kept], average="macro"))
    assert baselines(run(npz(2), metrics)) == pytest.approx(expected, rel=1e-12)


def test_perplexity(run, write_predictions, random):
    tokens = random.integers(0, 30, (9, 6))
    logits = 3 * normal(random, 9, 6, 30) + 100
    mask = np.arange(6) < random.integers(2, 7, (9, 1))
    mask[0] = [0, 0, 1, 1, 1, 1]
    answers = np.where(mask & (np.arange(6) >= 2), tokens, -100)
    write_predictions({"logits": logits, "tokens": tokens}, mask=mask, answers=answers)

    def expected(labels):
        kept = mask[:, :-1] & mask[:, 1:] & (labels[:, 1:] >= 0)
        chances = softmax(logits[:, :-1][kept].astype(np.float64))
        return np.exp(sk.log_loss(labels[:, 1:][kept], chances, labels=range(30)))

    metrics = [
        {"metric": "perplexity"},
        {"metric": "perplexity", "labels": "answers", "ignore_label": -100},
    ]
    reports = run(npz(mask="mask"), metrics)
    assert baselines(reports) == pytest.approx([expected(tokens), expected(answers)], rel=1e-5)


def test_likeness_to_the_original_ignores_padding_and_rank_count(
    run, write_model, random, tmp_path
):
    model = write_model(
        """g (float[N, T, 16] x) => (float[N, T, 12] y, float[N, 12] pooled) {
            y = MatMul(x, w)
            pooled = ReduceMean<axes = [1], keepdims = 0>(y)
        }""",
        {"w": (16, 12)},
    )
    x = normal(random, 21, 5, 16)
    mask = np.arange(5) < random.integers(1, 6, (21, 1))
    x[~mask] *= 20
    np.savez(tmp_path / "data.npz", x=x, mask=mask)
    data = npz(mask="mask")
    data["calibration"] = data["eval"]
    metrics = [{"metric": name} for name in ["agreement", "cosine", "sqnr"]]
    metrics.append({"metric": "cosine", "output": "pooled"})
    steps = [{"quantize": {"weight_bits": 3, "repair": False}}]
    reports = run(data, metrics, steps=steps)
    assert run(data, metrics, ranks=None, steps=steps) == reports

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (y, pooled), (new_y, new_pooled) = (
        onnxruntime.InferenceSession(path, options).run(None, {"x": x})
        for path in [model, tmp_path / "out" / "model.onnx"]
    )
    old, new = np.concatenate([y[mask], pooled]), np.concatenate([new_y[mask], new_pooled])
    best = new_y[mask] == new_y[mask].max(-1, keepdims=True)
    expected = [
        np.mean((best.sum(-1) == 1) & (best.argmax(-1) == y[mask].argmax(-1))),
        1 - paired_cosine_distances(y[mask], new_y[mask]).mean(),
        10 * np.log10(np.square(old).sum() / np.square(new - old).sum()),
        1 - paired_cosine_distances(pooled, new_pooled).mean(),
    ]
    assert 0.3 < expected[0] < 1
    assert [report["compressed"] for report in reports] == pytest.approx(expected, rel=1e-4)


class Scenes:
    """Six 128 x 96 images with COCO labels, which a 64 x 64 letterbox halves and shifts by 8."""

    CATEGORIES = (1, 3, 7, 9)  # the last has no objects

    def __init__(self, folder, random):
        self.random = random
        (folder / "images").mkdir()
        images, self.objects = [], []
        for index in range(6):
            Image.new("RGB", (128, 96), (index,) * 3).save(folder / "images" / f"{index}.png")
            images.append({"id": index, "file_name": f"{index}.png", "width": 128, "height": 96})
            for _ in range(0 if index == 4 else 8):
                box = [*random.integers(0, 56, 2).tolist(), *random.integers(8, 40, 2).tolist()]
                self.objects.append(
                    {
                        "id": len(self.objects) + 1,
                        "image_id": index,
                        "category_id": self.CATEGORIES[random.integers(3)],
                        "bbox": box,
                        "area": box[2] * box[3],
                        "iscrowd": int(random.random() < 0.2),
                    }
                )
        self.labels = folder / "labels.json"
        categories = [{"id": number, "name": str(number)} for number in self.CATEGORIES]
        content = {"images": images, "annotations": self.objects, "categories": categories}
        self.labels.write_text(json.dumps(content | {"info": {}}))

    def guesses(self, image, count):
        """Corners near the image's objects, in the model's pixels, and mostly right classes."""
        own = [item for item in self.objects if item["image_id"] == image] or self.objects
        picks = self.random.choice(own, count)
        boxes = np.array([item["bbox"] for item in picks], np.float64)
        boxes[:, 2:] += boxes[:, :2]
        boxes += self.random.integers(-3, 4, boxes.shape)
        classes = np.array([self.CATEGORIES.index(item["category_id"]) for item in picks])
        wrong = self.random.random(count) < 0.2
        classes[wrong] = self.random.integers(0, 4, wrong.sum())
        return boxes / 2 + [0, 8, 0, 8], classes

    def coco_map(self, detections, clip):
        """`detections` holds, for each image, rows of corners, score and class."""
        results = []
        for image, rows in enumerate(detections):
            for *corners, score, category in np.asarray(rows, np.float64):
                box = (np.array(corners) - [0, 8, 0, 8]) * 2
                box = box.clip(0, [128, 96, 128, 96]) if clip else box
                results.append(
                    {
                        "image_id": image,
                        "category_id": self.CATEGORIES[int(category)],
                        "bbox": [*box[:2], *(box[2:] - box[:2])],
                        "score": score,
                    }
                )
        truth = COCO(self.labels)
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return evaluation.stats[0]


def test_map(run, write_model, random, tmp_path):
    scenes = Scenes(tmp_path, random)
    # Enough boxes to pass 100 of one class in an image, with many tied scores.
    decoded = []
    for image in range(6):
        boxes, classes = scenes.guesses(image, 400)
        decoded.append(np.column_stack([boxes, random.integers(1, 60, 400) / 64, classes]))
    assert max(np.bincount(rows[:, 5].astype(int)).max() for rows in decoded) > 100

    corners, classes = map(np.array, zip(*(scenes.guesses(i, 40) for i in range(6)), strict=True))
    centred = np.concatenate(
        [(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]], -1
    )
    scores = (random.random((6, 40, 4)) * (np.eye(4)[classes] + 0.002)).astype(np.float32)
    objectness = 2.0 ** -random.integers(0, 3, (6, 40, 1))
    tables = {
        "decoded": np.array(decoded),
        "yolo": np.concatenate([centred, scores], -1).transpose(0, 2, 1),
        "yolov5": np.concatenate([centred, objectness, scores / objectness], -1),
    }
    # An image's grey level picks its predictions.
    write_model(
        """g (float[N, 3, 64, 64] image)
            => (float[N, 400, 6] decoded, float[N, 8, 40] yolo, float[N, 40, 9] yolov5) {
            level = ReduceMax<axes = [1, 2, 3], keepdims = 0>(image)
            index = Cast<to = 7>(level)
            decoded = Gather(decoded_table, index)
            yolo = Gather(yolo_table, index)
            yolov5 = Gather(yolov5_table, index)
        }""",
        {f"{name}_table": table.astype(np.float32) for name, table in tables.items()},
    )
    suppressor = write_model(
        """g (float[N, A, 4] boxes, float[N, C, A] scores) => (int64[K, 3] kept)
            <int64[1] most = {300}, float[1] overlap = {0.7}, float[1] least = {0.001}> {
            kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
        }""",
        name="suppressor.onnx",
    )
    (kept,) = onnxruntime.InferenceSession(suppressor).run(
        None, {"boxes": centred.astype(np.float32), "scores": scores.transpose(0, 2, 1).copy()}
    )
    suppressed = [
        [[*corners[i, anchor], scores[i, anchor, c], c] for i, c, anchor in kept if i == image]
        for image in range(6)
    ]
    raw = scenes.coco_map(suppressed, clip=True)
    expected = [scenes.coco_map(decoded, clip=False), raw, raw]
    assert all(0.05 < value < 0.95 for value in expected)

    data = {
        "preprocess": {"resize": [64, 64], "fit": "letterbox", "pad_value": 0, "scale": 1},
        "eval": {"path": "images", "labels": "labels.json", "batch_size": 2},
    }
    reports = run(data, [{"metric": "map", "output": name} for name in tables], ranks=2)
    assert baselines(reports) == pytest.approx(expected, rel=1e-12)


def test_command_runs_once_and_outside_the_mpi_job(run, write_predictions, random, tmp_path):
    write_predictions({"x": normal(random, 2, 3)})
    (tmp_path / "score.py").write_text(
        "import os, sys\n"
        "assert not {'OMPI_COMM_WORLD_RANK', 'PMIX_RANK'} & set(os.environ)\n"
        "open('calls', 'a').write('x')\n"
        "print('scoring', os.path.getsize(sys.argv[1]), sep='\\n')\n"
    )
    reports = run(npz(), [{"metric": "command", "command": [sys.executable, "score.py"]}])
    assert baselines(reports) == [(tmp_path / "model.onnx").stat().st_size]
    assert (tmp_path / "calls").read_text() == "x"


@pytest.mark.parametrize(
    ("metric", "data", "status", "message"),
    [
        ({"metric": "top1"}, npz(2), 2, "labels[8]: label 3 is out of range"),
        ({"metric": "command", "command": ["no-such-program"]}, {}, 2, "cannot find"),
        ({"metric": "command", "command": ["false"]}, {}, 1, "failed with status 1"),
    ],
)
def test_a_failure_is_one_message_from_the_launcher(
    wring, write_recipe, write_predictions, random, metric, data, status, message
):
    write_predictions({"x": normal(random, 9, 3)}, labels=np.array([0] * 8 + [3]))
    recipe = {"model": "model.onnx", "output": "out", "data": data, "evaluate": metric}
    command = "check" if status == 2 else "run"
    stderr = wring(command, write_recipe(recipe), ranks=3, status=status).stderr
    assert stderr.count("error:") == 1
    assert message in stderr.splitlines()[-1]
