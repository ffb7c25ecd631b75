"""Reference values of wring's labelled metrics, from scikit-learn and pycocotools."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax
from sklearn import metrics

from harness.letterbox import placement

type Array = NDArray[Any]


def perplexity(labels: list[Array], outputs: list[Array]) -> float:
    vocabulary = np.arange(outputs[0].shape[-1])
    losses = [
        metrics.log_loss(tokens[1:], softmax(logits[:-1].astype(float), -1), labels=vocabulary)
        for batch in zip(labels, outputs, strict=True)
        for tokens, logits in zip(*batch, strict=True)
    ]
    return float(np.exp(np.mean(losses)))


def top_k(k: int) -> Callable[[list[Array], list[Array]], float]:
    def score(labels: list[Array], outputs: list[Array]) -> float:
        truth, scores = np.concatenate(labels), np.concatenate(outputs)
        if k == 1:
            return float(metrics.accuracy_score(truth, scores.argmax(1)))
        return float(
            metrics.top_k_accuracy_score(truth, scores, k=k, labels=range(scores.shape[1]))
        )

    return score


def elementwise(
    score: Callable[[Array, Array], float],
) -> Callable[[list[Array], list[Array]], float]:
    return lambda labels, outputs: float(
        score(np.concatenate(labels, None), np.concatenate(outputs, None))
    )


ARRAY_METRICS = {
    "top1": top_k(1),
    "top5": top_k(5),
    "perplexity": perplexity,
    "auc": elementwise(metrics.roc_auc_score),
    "rmse": elementwise(metrics.root_mean_squared_error),
    "mae": elementwise(metrics.mean_absolute_error),
    "miou": elementwise(
        lambda truth, scores: metrics.jaccard_score(truth, scores > 0.5, average="macro")
    ),
}


def decode(predictions: Array, threshold: float = 0.001, overlap: float = 0.7) -> Array:
    """Turns one image's [4 + classes, anchors] into rows of x1, y1, x2, y2, score and class."""
    centres, sizes, scores = predictions[:2].T, predictions[2:4].T, predictions[4:].T
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    rows = []
    for kind, column in enumerate(scores.T):
        waiting = np.argsort(-column, kind="stable")[: np.sum(column > threshold)]
        while waiting.size:
            best, waiting = waiting[0], waiting[1:]
            rows.append([*corners[best], column[best], kind])
            near = np.maximum(corners[best, :2], corners[waiting, :2])
            far = np.minimum(corners[best, 2:], corners[waiting, 2:])
            common = (far - near).clip(0).prod(1)
            waiting = waiting[
                common <= overlap * (sizes[best].prod() + sizes[waiting].prod(1) - common)
            ]
    return np.array(rows)


def mean_average_precision(labels: Path, outputs: list[Array]) -> float:
    """Over overlaps from 0.5 to 0.95. `outputs` has one entry an image, raw or decoded."""
    truth = COCO(labels)
    categories, detections = sorted(truth.getCatIds()), []
    images = sorted(truth.dataset["images"], key=lambda image: image["file_name"])
    for image, output in zip(images, outputs, strict=True):
        size = np.array([image["width"], image["height"]])
        left, top, width, height = placement(*size)
        for *corners, score, kind in decode(output[0]) if output.ndim == 3 else output:
            inside = (np.reshape(corners, (2, 2)) - (left, top)) * size / (width, height)
            near, far = inside.clip(0, size)
            keys = {"image_id": image["id"], "category_id": categories[int(kind)]}
            detections.append(keys | {"bbox": [*near, *(far - near)], "score": score})
    if not detections:
        return 0.0
    evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return float(evaluation.stats[0])
