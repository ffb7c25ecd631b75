"""The search step against `prune`, at half the multiply-adds and with no training.

All score and repair on the same calibration images. The search looks at held-out training images;
every figure is of the written model in ONNX Runtime, on the test images. The seed draws the images.
"""

import statistics
from pathlib import Path

from harness.results import Results, run_benchmark
from harness.wring import Recipe, Wring
from recovery import top1_percent

SEEDS = range(5)
KEEP = 0.5
SAMPLES = 256
STEPS: dict[str, Recipe] = {
    "uniform": {"prune": {"keep_macs": KEEP, "allocation": "uniform"}},
    "global": {"prune": {"keep_macs": KEEP}},
    "search": {"search": {"keep_macs": KEEP}},
}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    files = {"calibration": "train.npz", "tune": "held_out.npz"}
    data = {
        split: {"path": str(folder / file), "limit": SAMPLES, "batch_size": 32}
        for split, file in files.items()
    }
    top1: dict[str, list[float]] = {}
    macs: dict[str, list[float]] = {}
    for number, (name, step) in enumerate(STEPS.items()):
        recipe = {"model": str(folder / "model.onnx"), "threads": 1, "data": data, "steps": [step]}
        runs = [wring.run(f"run{number}_{seed}", recipe | {"seed": seed}) for seed in SEEDS]
        top1[name] = [top1_percent(run.model, folder, "eval") for run in runs]
        counts = [run.report["macs"] for run in runs]
        macs[name] = [count["compressed"] / count["baseline"] for count in counts]
        results.rows.append(
            {
                "run": name,
                "top-1": ", ".join(f"{value:.2f}" for value in top1[name]),
                "mean": statistics.mean(top1[name]),
                "multiply-adds": statistics.mean(macs[name]),
            }
        )
    results.rows.append(
        {"run": "original", "mean": top1_percent(folder / "model.onnx", folder, "eval")}
    )
    results.at_most("share of the multiply-adds that the search keeps", max(macs["search"]), KEEP)
    gain = min(own - other for own, other in zip(top1["search"], top1["uniform"], strict=True))
    results.check("points gained on uniform pruning, worst seed", gain, "above 0", gain > 0)


if __name__ == "__main__":
    run_benchmark(__doc__, ["mobilenet_v2_fashion"], measure)
