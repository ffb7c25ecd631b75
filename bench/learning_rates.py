"""Default `distill` against five fixed learning rates, after `prune` and after 4-bit `quantize`.

The error is the KL divergence from the original, on Fashion-MNIST's test images, of the written
model in ONNX Runtime. Runs at a fixed rate train on every sample, and keep their last state.
"""

from pathlib import Path
from typing import Any

import numpy as np
from harness.data import labels_of, read_batches
from harness.results import Results, Row, run_benchmark
from harness.runtime import first_outputs
from harness.wring import Recipe, Wring
from numpy.typing import NDArray

MODELS = ["cnn_fashion", "transformer_fashion", "mobilenet_v2_fashion"]
RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
STEPS: dict[str, Recipe] = {"prune": {"keep_macs": 0.5}, "quantize": {"weight_bits": 4}}
BATCH_SIZE = 16


def measure(folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "eval", 250)
    source = {"path": str(folder / "train.npz"), "batch_size": BATCH_SIZE}
    data = {"calibration": source | {"limit": 256}, "train": source}
    recipe: Recipe = {"model": str(folder / "model.onnx"), "threads": 1, "data": data}

    def log_probabilities(model: Path) -> NDArray[Any]:
        logits = np.concatenate(first_outputs(model, batches)).astype(np.float64)
        return np.asarray(logits - np.logaddexp.reduce(logits, 1, keepdims=True))

    original = log_probabilities(folder / "model.onnx")

    def run(kind: str, keys: Recipe) -> tuple[float, float]:
        output = wring.run(kind, recipe | {"steps": [{kind: STEPS[kind]}, {"distill": keys}]})
        student = log_probabilities(output.model)
        divergence = float(np.mean(np.sum(np.exp(original) * (original - student), 1)))
        wrong = float(100 * np.mean(student.argmax(1) != labels_of(batches)))
        step = output.report["steps"][-1]
        row: Row = {
            "after": kind,
            "rate": keys.get("learning_rate", "auto"),
            "KL": divergence,
            "top-1 error, %": wrong,
            "CPU seconds": output.cpu_seconds,
        }
        results.rows.append(row if keys else row | {"summary": step["summary"]})
        return divergence, wrong

    for kind in STEPS:
        best = np.min([run(kind, {"learning_rate": rate}) for rate in RATES], axis=0)
        for name, own, least in zip(("KL", "top-1 error"), run(kind, {}), best, strict=True):
            results.at_most(f"{name} after {kind}, over the best rate's", float(own / least), 1.1)


if __name__ == "__main__":
    run_benchmark(__doc__, MODELS, measure)
