"""Real models at half their multiply-adds: how near they come, and their speed in ONNX Runtime.

They are pruned with the step's defaults, on a few samples, and are not trained.
Needs an idle machine.
"""

from pathlib import Path

import numpy as np
from harness.data import inputs_of, read_batches, split_path
from harness.results import Results, run_benchmark
from harness.runtime import first_outputs, median_latencies_ms
from harness.wring import Recipe, Wring

KEEP = 0.5
CALIBRATION: dict[str, Recipe] = {
    "resnet18": {"limit": 32, "batch_size": 8},
    "resnet50": {"limit": 32, "batch_size": 8},
    "mobilenet_v2": {"limit": 32, "batch_size": 8},
    "vit": {"limit": 8, "batch_size": 2},
    "distilbert": {"limit": 64, "batch_size": 8, "mask": "attention_mask"},
}
LEAST_SPEEDUP = {"resnet50": 1.5}


def time_one_sample(folder: Path, pruned: Path) -> dict[str, float]:
    inputs = {
        name: array[:1] for name, array in inputs_of(read_batches(folder, "calibration")[0]).items()
    }
    return median_latencies_ms({"original": folder / "model.onnx", "pruned": pruned}, inputs)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    calibration = {"path": str(split_path(folder, "calibration"))} | CALIBRATION[folder.name]
    recipe: Recipe = {"model": str(folder / "model.onnx"), "data": {"calibration": calibration}}
    output = wring.run("pruned", recipe | {"steps": [{"prune": {"keep_macs": KEEP}}]})
    macs, size = (
        output.report[figure]["compressed"] / output.report[figure]["baseline"]
        for figure in ("macs", "size_bytes")
    )
    results.at_most("relative distance from the budget", abs(macs / KEEP - 1), 0.02)
    finite = bool(
        np.isfinite(first_outputs(output.model, read_batches(folder, "calibration")[:1])).all()
    )
    results.check("outputs in ONNX Runtime are finite", finite, "True", finite)

    times = time_one_sample(folder, output.model)
    speedup = times["original"] / times["pruned"]
    results.rows.append({"multiply-adds": macs, "size": size} | times | {"speedup": speedup})
    if folder.name in LEAST_SPEEDUP:
        results.at_least("speedup", speedup, LEAST_SPEEDUP[folder.name])


if __name__ == "__main__":
    run_benchmark(__doc__, CALIBRATION, measure)
