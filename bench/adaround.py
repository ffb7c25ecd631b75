"""AdaRound against nearest rounding at W4A8, in ONNX Runtime."""

import math
from dataclasses import asdict
from pathlib import Path

from harness.data import labels_of
from harness.results import Results, run_benchmark
from harness.runtime import Classifier
from harness.wring import Wring, quantize_recipe

LEAST_GAIN_DB = {"resnet18": 6, "mobilenet_v1_fashion": 0, "mobilenet_v2_fashion": 0}


def top1_drop(classifier: Classifier, model: Path) -> str:
    """In points, with its 95% interval from each sample's own difference."""
    labels = labels_of(classifier.batches)
    float_right, right = (
        logits.argmax(1) == labels for logits in (classifier.float_logits, classifier.logits(model))
    )
    lost = 100 * (float_right.astype(float) - right)
    return f"{lost.mean():.2f} ± {1.96 * lost.std(ddof=1) / math.sqrt(lost.size):.2f}"


def measure(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    results.rows.append({"rounding": "(float)", "top1": classifier.quality(classifier.model).top1})
    sqnr = {}
    for rounding in ("nearest", "adaround"):
        output = wring.run(rounding, quantize_recipe(folder, weight_bits=4, rounding=rounding))
        quality = classifier.quality(output.model)
        sqnr[rounding] = quality.sqnr_db
        results.rows.append(
            {"rounding": rounding}
            | asdict(quality)
            | {"top-1 drop": top1_drop(classifier, output.model), "CPU seconds": output.cpu_seconds}
        )
    gain = sqnr["adaround"] - sqnr["nearest"]
    results.at_least("SQNR gained, dB", gain, LEAST_GAIN_DB[folder.name])


if __name__ == "__main__":
    run_benchmark(__doc__, LEAST_GAIN_DB, measure)
