"""Time and memory to calibrate on 256 samples and write the model, against the peers.

wring's time is its whole process, mpirun included. A peer's time leaves out Python's start and
imports, but its memory includes them.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness.results import Results, run_benchmark
from harness.usage import Usage, measure_command
from harness.wring import Recipe, Wring, WringError, quantize_recipe

IMAGE_PEERS = [
    "ORT forward pass",
    "ORT min-max",
    "NNCF",
    "ORT percentile",
    "ORT percentile, strided",
]
TEXT_QUANTIZERS = ["ORT min-max", "ORT min-max, products only"]
TEXT_PEERS = ["ORT forward pass", "ORT min-max, ranges only", *TEXT_QUANTIZERS]
SPEEDUP_OVER_PERCENTILE = {"resnet18": 3, "mobilenet_v1": 8}


def time_wring(wring: Wring, name: str, recipe: Recipe) -> Usage:
    log = wring.scratch / f"{name}.log"
    usage = measure_command(wring.command(name, recipe), log)
    if usage.status != 0:
        raise WringError(f"exit status {usage.status}; see {log}")
    return usage


def time_peer(peer: str, folder: Path, scratch: Path) -> Usage:
    script, log = Path(__file__).with_name("timed_peer.py"), scratch / "peer.log"
    usage = measure_command([sys.executable, str(script), peer, str(folder), str(scratch)], log)
    if usage.status != 0:
        raise SystemExit(f"{peer} failed with status {usage.status}; see {log}")
    return replace(usage, seconds=float((scratch / "seconds.txt").read_text()))


def time_tenfold(folder: Path, wring: Wring) -> Usage:
    recipe = quantize_recipe(folder, calibrator="hist")
    with tempfile.NamedTemporaryFile(suffix=".npy", dir=wring.scratch) as file:
        np.save(file.name, np.concatenate([np.load(folder / "calibration.npy")] * 10))
        recipe["data"]["calibration"]["path"] = file.name
        return time_wring(wring, "tenfold", recipe)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    for path in (folder / "model.onnx", *folder.glob("calibration.np?")):
        path.read_bytes()  # or the first to run would pay for the disk
    is_image_model = folder.name in SPEEDUP_OVER_PERCENTILE
    options: Recipe = {"calibrator": "hist"} if is_image_model else {}
    ours = time_wring(wring, "once", quantize_recipe(folder, **options))
    usages = {"wring hist" if is_image_model else "wring": ours}
    for peer in IMAGE_PEERS if is_image_model else TEXT_PEERS:
        usages[peer] = time_peer(peer, folder, wring.scratch)
    for name, usage in usages.items():
        figures = {"seconds": usage.seconds, "times_ours": usage.seconds / ours.seconds}
        results.rows.append(
            {"run": name, **figures, "peak_private_mb": round(usage.peak_private_mb)}
        )

    for peer in ["ORT percentile"] if is_image_model else TEXT_QUANTIZERS:
        speedup = usages[peer].seconds / ours.seconds
        results.at_least(
            f"speed-up over {peer}", speedup, SPEEDUP_OVER_PERCENTILE.get(folder.name, 1)
        )
    if is_image_model:
        results.at_most("peak private memory, all ranks, MB", ours.peak_private_mb, 700)
        growth = time_tenfold(folder, wring).peak_private_mb / ours.peak_private_mb - 1
        results.at_most("memory growth with ten times the samples, %", 100 * growth, 10)


if __name__ == "__main__":
    run_benchmark(__doc__, [*SPEEDUP_OVER_PERCENTILE, "distilbert"], measure)
