"""Each step's collectives, bytes and serial share, and from them a projection to many ranks.

Times are measured on one rank of one thread, and traffic on two. The projection is no measurement.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness.data import BATCH_SIZE, read_batches
from harness.results import Results, Row, run_benchmark
from harness.usage import measure_command
from harness.wring import Recipe, Wring, split_recipe

RANKS = (8, 64, 1024)
SAMPLES = 50_000
TRAINING_STEPS = 1000
MEASURED_STEPS = 3
HOP_SECONDS = 50e-6  # a network's latency, and a waiting rank's sleep
BYTES_A_SECOND = 3e9  # 25 Gbit/s

TRAINING = {"iterations": MEASURED_STEPS, "learning_rate": 1e-5}
STEPS: dict[str, list[Recipe]] = {
    "quantize": [{"quantize": {}}],
    "prune": [{"prune": {"keep_macs": 0.5}}],
    "train": [{"train": TRAINING}],
    "train, after quantize": [{"quantize": {}}, {"train": TRAINING}],
    "distill, after quantize": [{"quantize": {}}, {"distill": TRAINING}],
}


@dataclass(frozen=True)
class Work:
    """Of a recipe's last step."""

    collectives: int
    message_bytes: int
    batch_seconds: float
    serial_seconds: float  # with all that the process does outside steps


def run(wring: Wring, recipe: Recipe) -> Work:
    usage = measure_command(wring.command("job", recipe), wring.scratch / "messages.log")
    log = (wring.scratch / "job/wring.log").read_text()
    *earlier, last = re.findall(r"(\d+) collectives of (\d+) bytes; (\S+) of (\S+) s on b", log)
    others = sum(float(step[3]) for step in earlier)
    return Work(int(last[0]), int(last[1]), float(last[2]), usage.seconds - others - float(last[2]))


def network_seconds(traffic: Work, ranks: int) -> float:
    """A tree for the latency and a ring for the bytes. Nothing overlaps the computing."""
    waiting = traffic.collectives * 2 * math.log2(ranks) * HOP_SECONDS
    return waiting + 2 * traffic.message_bytes / BYTES_A_SECOND


def pass_efficiency(one: Work, two: Work, batches: int, ranks: int) -> float:
    """`SAMPLES` are divided among the ranks. The rounds of a pass grow only with its time."""
    whole, a_batch = SAMPLES // BATCH_SIZE, one.batch_seconds / batches
    seconds = one.serial_seconds + a_batch * math.ceil(whole / ranks) + network_seconds(two, ranks)
    return (one.serial_seconds + a_batch * whole) / (ranks * seconds)


def training_efficiency(one: Work, two: Work, ranks: int) -> float:
    """Each rank has a batch of its own, so a step does `ranks` times the work."""
    repeats = TRAINING_STEPS / MEASURED_STEPS
    useful = one.batch_seconds * repeats
    return useful / (one.serial_seconds + useful + network_seconds(two, ranks) * repeats)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "calibration")
    labelled = wring.scratch / "labelled.npz"
    np.savez(labelled, allow_pickle=False, **batches[0], labels=np.arange(BATCH_SIZE) % 2)
    calibration = split_recipe(folder, "calibration")
    for name, steps in STEPS.items():
        trains = name.startswith(("train", "distill"))
        data = {"calibration": calibration}
        if trains:
            data = {"calibration": calibration | {"limit": BATCH_SIZE}}
            data["train"] = split_recipe(wring.scratch, "labelled")
        recipe = {"model": str(folder / "model.onnx"), "threads": 1, "data": data, "steps": steps}
        one, two = (run(Wring(wring.scratch, ranks), recipe) for ranks in (1, 2))
        row: Row = {"step": name, "collectives": two.collectives, "MB": two.message_bytes / 1e6}
        row |= {"seconds on batches": one.batch_seconds, "serial seconds": one.serial_seconds}
        row["serial share"] = one.serial_seconds / (one.serial_seconds + one.batch_seconds)
        for ranks in RANKS:
            row[f"projected at {ranks}"] = (
                training_efficiency(one, two, ranks)
                if trains
                else pass_efficiency(one, two, len(batches), ranks)
            )
        results.rows.append(row)


if __name__ == "__main__":
    run_benchmark(__doc__, ["resnet18", "resnet50", "distilbert"], measure)
