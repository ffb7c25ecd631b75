"""Two ranks against one; and projections to many ranks, from a trace of one.

Each rank has one thread. harness/projection.py has the model, which is checked on two ranks of this
machine, and on two hosts with a slow link between them. That needs root and iproute2. A projection
is no measurement.
"""

import json
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from harness.data import BATCH_SIZE, read_batches
from harness.language import download, run_language_benchmark
from harness.projection import Network, Trace
from harness.results import Results, Row
from harness.seeded_llama import seeded_llama
from harness.slow_link import two_hosts
from harness.usage import measure_command
from harness.wring import Recipe, Wring, split_recipe

CLUSTER = Network(hop_seconds=50e-6, bytes_a_second=25e9 / 8)
SHARED_MEMORY = Network(hop_seconds=20e-6, bytes_a_second=10e9)
SLOW_LINK = Network(hop_seconds=2e-3, bytes_a_second=2e9 / 8)
TURNS = 3
LEAST_SPEED_UP = 1.85
MOST_ERROR = 0.15

IMAGES = 1024
SAMPLES = {"50,000 samples": 50_000, "1,281,167, as ImageNet has": 1_281_167}
LENGTH = 512
TRACED_SEQUENCES = 3
SEQUENCES = {"65,536 tokens, the default": 128, "1,048,576, as llm-compressor's examples": 2048}
PASSES_OF_PACKING = ("running a segment", "observing layers", "summing products")


def record(wring: Wring, recipe: Recipe) -> Trace:
    return Trace.record(replace(wring, ranks=1).command("traced", recipe), wring.scratch)


def validate(wring: Wring, recipe: Recipe, results: Results) -> Trace:
    """Gives the trace of the median run on one rank."""

    def time_two(launcher: list[str] | None = None) -> float:
        command = replace(wring, ranks=2).command("two", recipe)
        command = launcher + command[command.index("run") :] if launcher else command
        return measure_command(command, wring.scratch / "two.log").seconds

    def judging(name: str) -> float:
        report = json.loads((wring.scratch / name / "report.json").read_text())
        return float(report["timings"]["evaluation"])

    def time_side_by_side() -> float:
        """Two whole jobs at once show how much this machine's cores slow each other."""
        commands = {name: replace(wring, ranks=1).command(name, recipe) for name in ("a", "b")}
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(run_alone, each, name) for name, each in commands.items()]
            return statistics.mean(run.result() for run in runs)

    def run_alone(command: list[str], name: str) -> float:
        start = time.perf_counter()
        with (wring.scratch / f"{name}.log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True)
        return time.perf_counter() - start

    turns, written = [], []
    for _ in range(TURNS):
        turns.append((one := record(wring, recipe), two := time_two()))
        written.append((one.seconds - judging("traced")) / (two - judging("two")))
    trace = sorted((trace for trace, _ in turns), key=lambda each: each.seconds)[TURNS // 2]
    near = statistics.median(seconds for _, seconds in turns)
    with two_hosts(SLOW_LINK, wring.scratch) as launcher:
        far = time_two(launcher)
    results.rows.append({"run": "one rank", "seconds": trace.seconds})
    both = time_side_by_side()
    results.rows.append({"run": "two jobs", "seconds": both, "speed-up": 2 * trace.seconds / both})
    results.rows.append(
        {"run": "until the model is written", "speed-up": statistics.median(written)}
    )
    for name, network, seconds in (
        ("two ranks", SHARED_MEMORY, near),
        ("two hosts", SLOW_LINK, far),
    ):
        foretold = trace.seconds_on(2, network, {})
        results.rows.append({"run": name, "seconds": seconds, "by the model": foretold})
        results.at_most(f"the model's error on {name}", abs(foretold / seconds - 1), MOST_ERROR)
    results.at_least("speed-up on two ranks", trace.seconds / near, LEAST_SPEED_UP)
    return trace


def project(
    trace: Trace, growths: dict[str, dict[str, float]], aim: tuple[int, float], results: Results
) -> None:
    for name, growth in growths.items():
        row: Row = {"run": name, "seconds": trace.seconds_on(1, CLUSTER, growth)}
        each = {ranks: trace.efficiency(ranks, CLUSTER, growth) for ranks in (8, 64, 1024)}
        results.rows.append(row | {f"projected on {ranks}": each[ranks] for ranks in each})
        results.at_least(f"projected on {aim[0]} ranks, for {name}", each[aim[0]], aim[1])


def quantize(_: Path, folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "calibration")
    samples = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    repeated = {name: np.resize(each, (IMAGES, *each.shape[1:])) for name, each in samples.items()}
    np.savez(wring.scratch / "samples.npz", allow_pickle=False, **repeated)
    data = {"calibration": split_recipe(wring.scratch, "samples")}
    recipe = {"model": str(folder / "model.onnx"), "threads": 1, "data": data}
    trace = validate(wring, recipe | {"steps": ["quantize"], "default_gate": None}, results)
    passes = [span.name for span in trace.spans if span.amount == IMAGES // BATCH_SIZE]
    growths = {name: dict.fromkeys(passes, count / IMAGES) for name, count in SAMPLES.items()}
    project(trace, growths, (1024, 0.8), results)


def packing_recipe(model: Path, data: Path, sequences: int, type_name: str) -> Recipe:
    text = {"sequence_length": LENGTH, "batch_size": 1}
    splits = {
        "calibration": text | {"path": str(data / "wikitext2/valid.txt"), "limit": sequences},
        "eval": text | {"path": str(data / "wikitext2/test.txt"), "limit": max(sequences // 4, 2)},
    }
    steps = [{"quantize_weights": {"type": type_name, "own_text": False}}]
    return {"model": str(model), "format": "gguf", "threads": 1, "data": splits, "steps": steps}


def pack_small(data: Path, case: Path, wring: Wring, results: Results) -> None:
    validate(wring, packing_recipe(download(case.name), data, 32, "iq4_nl"), results)


def pack_one_block(data: Path, case: Path, wring: Wring, results: Results) -> None:
    """All that this job does once, from starting to reporting, counts as done for every block."""
    model = seeded_llama(case.parent, case.name)
    trace = record(wring, packing_recipe(model, data, TRACED_SEQUENCES, "q4_k"))
    results.rows.append({"run": "the trace", "seconds": trace.seconds})
    growths = {
        name: dict.fromkeys(PASSES_OF_PACKING, count / TRACED_SEQUENCES) | {"evaluating": 64 / 2}
        for name, count in SEQUENCES.items()
    }
    project(trace, growths, (64, 0.9), results)


CASES = {
    "resnet18": quantize,
    "distilbert": quantize,
    "smollm2-135m": pack_small,
    "llama-70b-1": pack_one_block,
}

if __name__ == "__main__":
    run_language_benchmark(__doc__, CASES, lambda *given: CASES[given[1].name](*given))
