"""Jobs that are killed at seeded moments and go on at other rank counts, against unbroken ones.

Each job is killed once in each of its phases, with SIGKILL to all its processes. It needs Linux.
"""

import random
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from harness import REPOSITORY
from harness.results import Results, run_benchmark
from harness.seeded_llama import seeded_llama
from harness.wring import Recipe, Wring

KILLS_OF_CASE = 100
RANKS = (1, 2, 3, 5)
QUICKSTART = REPOSITORY / "configs/quickstart"
# By the start of the line with which a phase begins.
MARKS = {"calibrating": "calibration", "solving": "solving", "training": "training"}
MARKS |= {"writing the model's own text": "own text", "evaluating": "evaluating"}


def image_recipe(_: Path) -> Recipe:
    images = {"path": str(QUICKSTART / "calibration-images.idx.gz"), "batch_size": 8, "limit": 256}
    labelled = images | {"labels": str(QUICKSTART / "calibration-labels.idx.gz"), "batch_size": 32}
    preprocess = {"channels": "gray", "mean": [0.286], "std": [0.353]}
    training = {"iterations": 16, "learning_rate": 1e-4, "micro_batch": 4}
    return {
        "model": str(QUICKSTART / "model.onnx"),
        "data": {"preprocess": preprocess, "calibration": images, "train": labelled},
        "steps": [{"quantize": {"rounding": "gptq", "repair": False}}, {"train": training}],
    }


def language_recipe(work: Path) -> Recipe:
    model = seeded_llama(work, "llama-tiny")
    text = {"path": str(model / "text.txt"), "sequence_length": 64, "limit": 40, "batch_size": 5}
    training = {"iterations": 8, "learning_rate": 1e-4, "micro_batch": 1, "own_text": False}
    return {
        "model": str(model),
        "format": "gguf",
        "precision": "bfloat16",
        "data": {"calibration": text},
        "steps": [{"quantize_weights": {"type": "q4_k", "own_text": 1024}}, {"distill": training}],
    }


@dataclass(frozen=True)
class Job:
    process: psutil.Popen
    log: Path
    output: Path

    @staticmethod
    def start(wring: Wring, name: str, recipe: Recipe, resumes: bool) -> "Job":
        log = wring.scratch / f"{name}.log"
        with log.open("w") as file:
            command = wring.command(name, recipe, resumes)
            process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=file)
        return Job(process, log, wring.scratch / name)

    def phase(self) -> str:
        starts = (line.split(":")[0] for line in reversed(self.log.read_text().splitlines()))
        last = next((MARKS[start] for start in starts if start in MARKS), "starting")
        is_writing = any(self.output.glob(".wring-staging/model.*"))
        return "writing" if is_writing and last not in ("starting", "evaluating") else last

    def time_phases(self) -> dict[str, float]:
        seconds: dict[str, float] = {}
        while self.process.poll() is None:
            before, phase = time.monotonic(), self.phase()
            time.sleep(0.001)
            seconds[phase] = seconds.get(phase, 0) + time.monotonic() - before
        return seconds

    def kill_in(self, phases: list[str], delay: float) -> str | None:
        """So long after any of those has begun. Gives the phase that it died in, if it did."""
        family: list[psutil.Process] = []
        while self.process.poll() is None and (phase := self.phase()) not in phases:
            if phase != "starting" and not family:
                family = self.process.children(recursive=True)
            time.sleep(0.001)
        time.sleep(delay)
        if self.process.poll() is not None:
            return None
        family = [*(family or self.process.children(recursive=True)), self.process]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, timeout=0.2)
        return None if (self.output / "report.json").exists() else self.phase()


def result_of(output: Path) -> bytes:
    return next(output.glob("model.*")).read_bytes()


def measure(case: Path, wring: Wring, results: Results) -> None:
    recipe = CASES[case.name](case.parent) | {"threads": 1, "checkpoint": {"every": "50ms"}}
    seconds = Job.start(wring, "whole", recipe, resumes=False).time_phases()
    expected = result_of(wring.scratch / "whole")
    phases = [phase for phase in seconds if phase not in ("starting", "evaluating")]
    draws, killed = random.Random(0), Counter[str]()
    jobs = same = 0
    while killed.total() < KILLS_OF_CASE:
        ranks = draws.choice(RANKS)
        for place, phase in enumerate(phases):
            job = Job.start(replace(wring, ranks=ranks), "killed", recipe, resumes=place > 0)
            if died_in := job.kill_in(phases[place:], draws.uniform(0, seconds[phase])):
                killed[died_in] += 1
            ranks = draws.choice([count for count in RANKS if count != ranks])
        replace(wring, ranks=ranks).run("killed", recipe, resumes=True)
        jobs += 1
        same += result_of(wring.scratch / "killed") == expected
    results.rows.append({"jobs": jobs, "kills": killed.total(), **killed})
    results.at_least("jobs that end with the unbroken one's bytes", same, jobs)
    for phase in phases:
        results.at_least(f"kills in {phase}", killed[phase], 5)


CASES = {"images": image_recipe, "language": language_recipe}

if __name__ == "__main__":
    run_benchmark(__doc__, CASES, measure, prepared=False)
