"""The search step against `prune`, under a limit on multiply-adds and with no training.

All score and repair on the same calibration images. The search looks at held-out training images;
every figure is of the written model in ONNX Runtime, on the test images. The seed draws the images.
"""

import statistics
from pathlib import Path

from harness.results import Results, run_benchmark
from harness.runtime import Classifier, Quality
from harness.wring import Recipe, Wring

SEEDS = range(5)
BUDGETS = (0.5, 0.3)
SAMPLES = 256
RUNS: dict[str, tuple[str, Recipe]] = {
    "uniform": ("prune", {"allocation": "uniform"}),
    "global": ("prune", {}),
    "search": ("search", {}),
}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    files = {"calibration": "train.npz", "tune": "held_out.npz"}
    data = {
        split: {"path": str(folder / file), "limit": SAMPLES, "batch_size": 32}
        for split, file in files.items()
    }
    classifier = Classifier(folder)
    recipe: Recipe = {"model": str(classifier.model), "threads": 1, "data": data}

    def run(name: str, keep: float) -> list[Quality]:
        kind, keys = RUNS[name]
        steps = [{kind: keys | {"keep_macs": keep}}]
        qualities, shares = [], []
        for seed in SEEDS:
            output = wring.run(name, recipe | {"steps": steps, "seed": seed})
            qualities.append(classifier.quality(output.model))
            shares.append(output.report["macs"]["compressed"] / output.report["macs"]["baseline"])
        results.rows.append(
            {
                "keep_macs": keep,
                "run": name,
                "top-1": ", ".join(f"{100 * each.top1:.2f}" for each in qualities),
                "mean": statistics.mean(100 * each.top1 for each in qualities),
                "mean SQNR, dB": statistics.mean(each.sqnr_db for each in qualities),
                "multiply-adds": statistics.mean(shares),
            }
        )
        if kind == "search":
            results.at_most("share of the multiply-adds that the search keeps", max(shares), keep)
        return qualities

    for keep in BUDGETS:
        runs = {name: run(name, keep) for name in RUNS}
        pairs = list(zip(runs["search"], runs["uniform"], strict=True))
        for figure in ("sqnr_db", "top1"):
            gain = min(getattr(own, figure) - getattr(other, figure) for own, other in pairs)
            name = f"{figure} gained on uniform pruning at {keep}, worst seed"
            results.check(name, gain, "above 0", gain > 0)


if __name__ == "__main__":
    run_benchmark(__doc__, ["mobilenet_v2_fashion"], measure)
