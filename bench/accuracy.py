"""Classifiers: float outputs against ONNX Runtime's, and each calibrator's top-1 there."""

from dataclasses import asdict
from pathlib import Path

from harness.data import read_batches
from harness.parity import check_parity
from harness.results import Results, run_benchmark
from harness.runtime import Classifier
from harness.wring import Wring, quantize_recipe

TRAINED = ["resnet18", "resnet50", "mobilenet_v1_fashion", "ppocr_direction"]
PARITY_ONLY = [
    "resnet18_dynamo",
    "resnet18_unfolded",
    "mobilenet_v1",
    "mobilenet_v2",
    "mobilenet_v3",
]
MAX_DROP_POINTS = {
    "kl": 2.5,
    "avg": 2.5,
    "mse": 2.5,
    "hist": 3,
    "abs_max": 5,
    "min_max": 5,
    "emd": 5,
    "ptf": 5,
}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    check_parity(folder / "model.onnx", read_batches(folder, "eval"), wring, results)
    if folder.name in PARITY_ONLY:
        return
    classifier = Classifier(folder)
    float_top1 = classifier.quality(classifier.model).top1
    results.rows.append({"calibrator": "(float)", "top1": float_top1})
    for calibrator, max_drop in MAX_DROP_POINTS.items():
        output = wring.run(calibrator, quantize_recipe(folder, calibrator=calibrator))
        quality = classifier.quality(output.model)
        results.rows.append({"calibrator": calibrator} | asdict(quality))
        results.at_most(
            f"{calibrator}: top-1 drop, points", 100 * (float_top1 - quality.top1), max_drop
        )


if __name__ == "__main__":
    run_benchmark(__doc__, TRAINED + PARITY_ONLY, measure)
