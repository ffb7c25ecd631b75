"""Runs that are killed and resumed, a rank that is four times slower, and 32 ranks."""

import json
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil
from harness import REPOSITORY
from harness.results import Results, run_benchmark
from harness.wring import Recipe, Wring, quantize_recipe, split_recipe

KILLED_RUNS = 20
SLOWDOWN = 4
TIMINGS = 5
QUICKSTART = REPOSITORY / "configs/quickstart"


def family_of(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def kill_after(command: list[str], seconds: float) -> bool:
    """Whether the job was still running."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
        return False
    family = family_of(process)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    psutil.wait_procs(family, timeout=1)
    return True


def kill_and_resume(wring: Wring, recipe: Recipe, ranks: list[int], results: Results) -> None:
    recipe |= {"checkpoint": {"every": "100ms"}}
    start = time.monotonic()
    expected = wring.run("whole", recipe).model.read_bytes()
    seconds = time.monotonic() - start
    draws = random.Random(0)
    same = resumed = killed = 0
    while killed < KILLED_RUNS:
        first, second = draws.sample(ranks, 2) if len(ranks) > 1 else ranks * 2
        again = Wring(wring.scratch, second).command("killed", recipe)
        command = Wring(wring.scratch, first).command("killed", recipe)
        if not kill_after(command, draws.uniform(0, seconds)):
            continue
        killed += 1
        wring.execute("killed", again)
        messages = (wring.scratch / "killed.log").read_text()
        resumed += "resuming from" in messages or "an earlier run finished" in messages
        same += (wring.scratch / "killed/model.onnx").read_bytes() == expected
    results.rows.append({"killed": killed, "went on from a checkpoint": resumed})
    results.at_least("runs that end with the uninterrupted bytes", same, KILLED_RUNS)


def calibration_recipe(folder: Path) -> Recipe:
    return quantize_recipe(folder.parent / "resnet18")


def killed_calibration(folder: Path, wring: Wring, results: Results) -> None:
    kill_and_resume(wring, calibration_recipe(folder), [1, 2, 3, 5], results)


def killed_chain(_: Path, wring: Wring, results: Results) -> None:
    images = {"path": str(QUICKSTART / "calibration-images.idx.gz"), "batch_size": 32}
    recipe: Recipe = {"model": str(QUICKSTART / "model.onnx"), "threads": 1}
    recipe["data"] = {
        "preprocess": {"channels": "gray", "mean": [0.286], "std": [0.353]},
        "calibration": images,
        "train": images | {"labels": str(QUICKSTART / "calibration-labels.idx.gz")},
    }
    recipe["steps"] = [
        {"prune": {"keep_macs": 0.5}},
        {"distill": {"iterations": 60}},
        {"quantize": {}},
        {"train": {"iterations": 60}},
    ]
    kill_and_resume(wring, recipe, [wring.ranks], results)


def many_ranks(folder: Path, wring: Wring, results: Results) -> None:
    recipe = calibration_recipe(folder)
    one, many = (Wring(wring.scratch, ranks).run(f"on{ranks}", recipe) for ranks in (1, 32))
    same = one.model.read_bytes() == many.model.read_bytes()
    results.check("32 ranks write one rank's bytes", same, "True", same)


@contextmanager
def sharing_its_core(rank: psutil.Process) -> Iterator[None]:
    spinners = [
        psutil.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(1, SLOWDOWN)
    ]
    for spinner in spinners:
        spinner.cpu_affinity(rank.cpu_affinity())
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@contextmanager
def stopped_in_turns(rank: psutil.Process) -> Iterator[None]:
    def throttle() -> None:
        with suppress(psutil.NoSuchProcess):
            while not is_over.wait(0.02):
                rank.suspend()
                time.sleep(0.02 * (SLOWDOWN - 1))
                rank.resume()

    is_over = threading.Event()
    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


type Brake = Callable[[psutil.Process], AbstractContextManager[None]]


def time_pass(wring: Wring, recipe: Recipe, brake: Brake | None = None, slowed: int = 0) -> float:
    """The seconds of the evaluation, with each rank on a core of its own."""
    pinned = wring.scratch / "pinned"
    program = os.environ.get("WRING_PROGRAM", REPOSITORY / "build/wring")
    pinned.write_text('#!/bin/sh\nexec taskset -c "$OMPI_COMM_WORLD_RANK" "$PINNED" "$@"\n')
    pinned.chmod(0o755)
    process = subprocess.Popen(
        wring.command("pass", recipe),
        env=os.environ | {"WRING_PROGRAM": str(pinned), "PINNED": str(program)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    assert process.stderr is not None
    process.stderr.readline()  # the checks have ended
    if brake is not None:
        family = family_of(process)
        with brake(next(p for p in family if p.environ().get("PMIX_RANK") == str(slowed))):
            process.communicate()
    process.wait()
    report = json.loads((wring.scratch / "pass/report.json").read_text())
    return float(report["timings"]["evaluation"])


def slow_rank(folder: Path, wring: Wring, results: Results) -> None:
    model = folder.parent / "resnet18"
    recipe: Recipe = {"model": str(model / "model.onnx"), "threads": 1}
    recipe["data"] = {"eval": split_recipe(model, "calibration")}
    one, two = Wring(wring.scratch, 1), Wring(wring.scratch, 2)
    cases = {
        f"rank {rank} {brake.__name__.replace('_', ' ')}": (brake, rank)
        for brake in (sharing_its_core, stopped_in_turns)
        for rank in (0, 1)
    }
    ratios: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(TIMINGS):  # in turns, since a shared machine's speed drifts
        ideal = time_pass(one, recipe) / (1 + 1 / SLOWDOWN)
        for name, case in cases.items():
            ratios[name].append(time_pass(two, recipe, *case) / ideal)
    for name, each in ratios.items():
        results.rows.append({"slowed": name, "least": min(each), "most": max(each)})
        results.at_most(f"{name}, over the ideal time", statistics.median(each), 1.25)


CASES = {case.__name__: case for case in (killed_calibration, killed_chain, slow_rank, many_ranks)}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, lambda *given: CASES[given[0].name](*given), prepared=False)
