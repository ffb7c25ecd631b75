"""Every target for speed and memory. Each figure is the median of five runs, taken in turns.

wring's time is its whole process, mpirun included. A peer's time leaves out Python's start and
imports, but its memory includes them.
"""

import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness import torch_qat
from harness.data import read_batches
from harness.results import Results, run_benchmark
from harness.usage import Usage, measure_command
from harness.wring import Recipe, Wring, quantize_recipe, split_recipe
from PIL import Image

RUNS = 5
FULL_SIZE = 375  # the short side of the commonest ImageNet image
QAT_BATCH, QAT_STEPS = 16, 4
PYTORCHS_TRAINING: Recipe = {
    "weight_ranges": "channel_wise_abs_max",
    "activation_ranges": "moving_average_abs_max",
    "optimizer": "sgd",
    "learning_rate": torch_qat.LEARNING_RATE,
    "momentum": torch_qat.MOMENTUM,
}

type Run = Callable[[], Usage]


def time_wring(wring: Wring, recipe: Recipe) -> Usage:
    return measure_command(wring.command("wring", recipe), wring.scratch / "wring.log")


def time_peer(peer: str, folder: Path, scratch: Path) -> Usage:
    script, log = Path(__file__).with_name("timed_peer.py"), scratch / "peer.log"
    usage = measure_command([sys.executable, str(script), peer, str(folder), str(scratch)], log)
    return replace(usage, seconds=float((scratch / "seconds.txt").read_text()))


def peer_runs(names: list[str], folder: Path, wring: Wring) -> dict[str, Run]:
    return {name: partial(time_peer, name, folder, wring.scratch) for name in names}


def medians(runs: dict[str, Run], results: Results) -> dict[str, Usage]:
    rounds = [{name: run() for name, run in runs.items()} for _ in range(RUNS)]
    usages = {}
    for name in runs:
        seconds = [each[name].seconds for each in rounds]
        memory = statistics.median(each[name].peak_private_mb for each in rounds)
        usages[name] = Usage(statistics.median(seconds), memory)
        row = {"run": name, "seconds": usages[name].seconds, "least": min(seconds)}
        results.rows.append(row | {"most": max(seconds), "peak_private_mb": round(memory) or ""})
    return usages


def quantize(most_of_forward: float, folder: Path, wring: Wring, results: Results) -> None:
    quantizers = ["ORT min-max"] + ["ORT min-max, products only"] * (folder.name == "distilbert")
    runs: dict[str, Run] = {"wring": partial(time_wring, wring, quantize_recipe(folder))}
    runs |= peer_runs([*quantizers, "NNCF", "ORT forward pass"], folder, wring)
    seconds = {name: usage.seconds for name, usage in medians(runs, results).items()}
    for peer, least in (dict.fromkeys(quantizers, 1) | {"NNCF": 2}).items():
        results.at_least(f"speed over {peer}", seconds[peer] / seconds["wring"], least)
    over_forward = seconds["wring"] / seconds["ORT forward pass"]
    results.at_most("time over the forward pass", over_forward, most_of_forward)


def verdict(folder: Path, wring: Wring, results: Results) -> None:
    """What measuring the result adds to a run that has no evaluation data."""
    shares = []
    for _ in range(RUNS):
        whole = time_wring(wring, quantize_recipe(folder) | {"default_gate": True}).seconds
        report = json.loads((wring.scratch / "wring/report.json").read_text())
        check = report["timings"]["evaluation"]
        results.rows.append({"seconds": whole, "check": check, "samples": report["eval_samples"]})
        shares.append(check / (whole - check))
    results.at_most("the check's time over the rest", statistics.median(shares), 0.05)


def jpeg(folder: Path, wring: Wring, results: Results) -> None:
    """The sample's images are stored small, so they are enlarged to ImageNet's usual size."""
    images = wring.scratch / "images"
    images.mkdir(exist_ok=True)
    lines = (folder / "jpeg/val_list.txt").read_text().splitlines()
    for number, line in enumerate(lines[: len(np.load(folder / "calibration.npy", "r"))]):
        image = Image.open(folder / "jpeg" / line.split()[0])
        size = [round(side * FULL_SIZE / min(image.size)) for side in image.size]
        image.resize(size).save(images / f"{number}.jpg", quality=96, subsampling=0)
    recipe = quantize_recipe(folder)
    preprocess = {"resize": 256, "crop": 224, "mean": 0.45, "std": 0.225}
    split = recipe["data"]["calibration"] | {"path": str(images), "preprocess": preprocess}
    recipes = {".npy": recipe, "JPEG": recipe | {"data": {"calibration": split}}}
    usages = medians({key: partial(time_wring, wring, recipes[key]) for key in recipes}, results)
    results.at_most("time over .npy", usages["JPEG"].seconds / usages[".npy"].seconds, 1.2)


def percentile(least: float, folder: Path, wring: Wring, results: Results) -> None:
    runs: dict[str, Run] = {
        name: partial(time_wring, wring, quantize_recipe(folder, calibrator=name))
        for name in ("kl", "hist")
    }
    usages = medians(runs | peer_runs(["ORT percentile"], folder, wring), results)
    peer = usages["ORT percentile"]
    for name in runs:
        results.at_least(f"{name}: speed", peer.seconds / usages[name].seconds, least)
        results.at_most(f"{name}: memory", usages[name].peak_private_mb / peer.peak_private_mb, 0.1)
        results.at_most(f"{name}: memory, MB", usages[name].peak_private_mb, 700)


def write_batch(folder: Path, wring: Wring) -> Recipe:
    batch = read_batches(folder, "calibration", QAT_BATCH)[0]
    np.savez(
        wring.scratch / "batch.npz", allow_pickle=False, **batch, labels=np.arange(QAT_BATCH) % 2
    )
    return split_recipe(wring.scratch, "batch") | {"batch_size": QAT_BATCH}


def qat_recipe(folder: Path, split: Recipe, steps: int) -> Recipe:
    recipe: Recipe = {"model": str(folder / "model.onnx"), "checkpoint": False}
    recipe["data"] = {"calibration": split | {"limit": 2, "batch_size": 1}, "train": split}
    training = PYTORCHS_TRAINING | {"iterations": steps}
    return recipe | {"steps": [{"quantize": {"repair": False}}, {"train": training}]}


def time_qat_step(folder: Path, wring: Wring, split: Recipe, **keys: object) -> Usage:
    """The difference between a longer run and a run of one step, so it includes reading data."""

    def train(steps: int) -> float:
        report = wring.run("qat", qat_recipe(folder, split, steps) | keys).report
        return float(report["steps"][-1]["seconds"])

    return Usage((train(1 + QAT_STEPS) - train(1)) / QAT_STEPS, 0)


def qat(least: float, folder: Path, wring: Wring, results: Results) -> None:
    def time_pytorch(step: torch_qat.Step) -> Usage:
        return Usage(torch_qat.seconds_a_step(step, QAT_STEPS), 0)

    split = write_batch(folder, wring)
    steps = torch_qat.pytorch_steps(folder.name, dict(np.load(split["path"])))
    runs: dict[str, Run] = {name: partial(time_pytorch, step) for name, step in steps.items()}
    usages = medians({"wring": partial(time_qat_step, folder, wring, split)} | runs, results)
    best = min(usages[name].seconds for name in steps)
    results.at_least("speed over PyTorch's best", best / usages["wring"].seconds, least)

    files = set()
    for count in (1, 2, 3, 7):
        recipe = qat_recipe(folder, split, 2)
        files.add(replace(wring, ranks=count).run("qat", recipe).model.read_bytes())
    results.at_most("different files from 1, 2, 3 and 7 ranks", len(files), 1)


def ranks(folder: Path, wring: Wring, results: Results) -> None:
    split = write_batch(folder, wring)
    runs: dict[str, Run] = {
        f"on {count}": partial(time_qat_step, folder, Wring(wring.scratch, count), split, threads=1)
        for count in (1, 2)
    }
    one, two = medians(runs, results).values()
    results.at_least("speed-up of training", one.seconds / two.seconds, 1.7)


def tenfold(recipes: list[Recipe], wring: Wring, results: Results) -> float:
    """Checks the time, and returns the growth in memory."""
    names = ("once", "ten times")
    runs = dict(zip(names, (partial(time_wring, wring, each) for each in recipes), strict=True))
    once, more = medians(dict(runs), results).values()
    results.at_most("growth in time", more.seconds / once.seconds, 10.5)
    return more.peak_private_mb / once.peak_private_mb


def samples(folder: Path, wring: Wring, results: Results) -> None:
    recipes = [quantize_recipe(folder), quantize_recipe(folder)]
    path = wring.scratch / "tenfold.npy"
    np.save(path, np.concatenate([np.load(folder / "calibration.npy")] * 10))
    recipes[1]["data"]["calibration"]["path"] = str(path)
    results.at_most("growth in memory", tenfold(recipes, wring, results), 1.1)
    path.unlink()


def write_chain(folder: Path, blocks: int) -> Path:
    """Small residual blocks, so that the work on the graph is not hidden by the arithmetic."""
    lines = [
        f"c{at} = Conv<pads = [1, 1, 1, 1]>(x{at}, w{at}) r{at} = Relu(c{at}) "
        f"x{at + 1} = Add(r{at}, x{at})"
        for at in range(blocks)
    ]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[N, 16, 8, 8] x0) => '
        f"(float[N, 16, 8, 8] x{blocks}) {{ {' '.join(lines)} }}"
    )
    random = np.random.default_rng(0)
    for at in range(blocks):
        weight = random.standard_normal((16, 16, 3, 3), np.float32) / (12 * blocks)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{at}"))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "calibration.npy", random.standard_normal((256, 16, 8, 8), np.float32))
    return folder


def layers(_: Path, wring: Wring, results: Results) -> None:
    chains = [write_chain(wring.scratch / str(blocks), blocks) for blocks in (300, 3000)]
    tenfold([quantize_recipe(chain) for chain in chains], wring, results)


CASES: dict[str, Callable[[Path, Wring, Results], None]] = {
    "quantize-resnet18": partial(quantize, 1.3),
    "quantize-resnet50": partial(quantize, 1.3),
    "quantize-mobilenet_v1": partial(quantize, 1.6),
    "quantize-distilbert": partial(quantize, 1.3),
    "verdict-resnet18": verdict,
    "jpeg-resnet50": jpeg,
    "percentile-resnet18": partial(percentile, 4),
    "percentile-mobilenet_v1": partial(percentile, 12),
    "qat-resnet18": partial(qat, 2),
    "qat-distilbert": partial(qat, 1.5),
    "qat-mobilenet_v1": partial(qat, 2),
    "ranks-resnet18": ranks,
    "samples-mobilenet_v1": samples,
    "layers": layers,
}


def measure(case: Path, wring: Wring, results: Results) -> None:
    folder = case.with_name(case.name.split("-")[-1])
    for path in (*folder.glob("model.onnx"), *folder.glob("calibration.np?")):
        path.read_bytes()  # or the first to run would pay for the disk
    CASES[case.name](folder, wring, results)


if __name__ == "__main__":
    run_benchmark(__doc__, CASES, measure, prepared=False)
