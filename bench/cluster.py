"""A rank that is four times slower, and 32 ranks."""

import json
import os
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

SLOWDOWN = 4
TIMINGS = 5


def family_of(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def many_ranks(folder: Path, wring: Wring, results: Results) -> None:
    recipe = quantize_recipe(folder.parent / "resnet18")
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


CASES = {case.__name__: case for case in (slow_rank, many_ranks)}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, lambda *given: CASES[given[0].name](*given), prepared=False)
