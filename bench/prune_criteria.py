"""Each pruning criterion and allocation, with no training, on held-out samples.

The defaults of `prune` were chosen from these tables. No evaluation set is read.
"""

from pathlib import Path

import numpy as np
from harness.results import Results, Row, run_benchmark
from harness.wring import Recipe, Wring

KEEP = {"mobilenet_v2_fashion": 0.7, "mobilenet_v2_deep_fashion": 0.5, "resnet18": 0.8}
RESNET_SAMPLES = 64  # to calibrate, and as many others to compare

CRITERIA: dict[str, Recipe] = {
    "l1": {"criterion": "l1"},
    "l2": {"criterion": "l2"},
    "fpgm": {"criterion": "fpgm"},
    "bn_scale": {"criterion": "bn_scale"},
    "taylor": {"criterion": "taylor"},
    "taylor, no labels": {"criterion": "taylor", "use_labels": False},
}
COLUMNS: dict[str, Recipe] = {
    "uniform": {"allocation": "uniform", "repair": False},
    "global": {"allocation": "global", "repair": False},
    "uniform, repaired": {"allocation": "uniform"},
    "global, repaired": {"allocation": "global"},
    "sensitivity, repaired": {"allocation": "sensitivity"},
}


def splits(folder: Path, scratch: Path) -> Recipe:
    if folder.name != "resnet18":
        train, held_out = str(folder / "train.npz"), str(folder / "held_out.npz")
        return {
            "calibration": {"path": train, "limit": 512, "batch_size": 64},
            "tune": {"path": train, "limit": 128, "batch_size": 64},
            "eval": {"path": held_out, "limit": 2000, "batch_size": 100},
        }
    images = np.load(folder / "calibration.npy", mmap_mode="r")
    for start, name in enumerate(["calibration", "eval"]):
        np.save(scratch / f"{name}.npy", images[start::3][:RESNET_SAMPLES])
    return {
        name: {"path": str(scratch / f"{name}.npy"), "batch_size": 8}
        for name in ("calibration", "eval")
    }


def measure(folder: Path, wring: Wring, results: Results) -> None:
    recipe: Recipe = {"model": str(folder / "model.onnx"), "data": splits(folder, wring.scratch)}
    recipe["evaluate"] = {"metric": "agreement"}
    is_large = folder.name == "resnet18"
    for name, criterion in CRITERIA.items():
        is_folded = folder.name != "mobilenet_v2_fashion"
        if (name == "bn_scale" and is_folded) or (name == "taylor" and is_large):
            continue
        row: Row = {"criterion": name}
        for column, options in COLUMNS.items():
            if is_large and options.get("repair", True):
                continue
            step = {"keep_macs": KEEP[folder.name]} | criterion | options
            report = wring.run("pruned", recipe | {"steps": [{"prune": step}]}).report
            row[column] = f"{100 * report['metric']['compressed']:.1f} ({report['sqnr_db']:.1f})"
        results.rows.append(row)


if __name__ == "__main__":
    run_benchmark(__doc__, KEEP, measure)
