"""GPTQ on SmolLM2-135M with 32 x 512 tokens: memory, and CPU time against llm-compressor's.

Both are one process on the CPU, and take float32 weights to 4 bits, in blocks of 32 with zero
points. Both times cover loading, GPTQ, writing, and the perplexity of the original and of the
result. wring's is that of its whole command, and also covers its checks, its report and the
vocabulary layer. llm-compressor leaves that layer float, and its imports are not counted.
"""

import json
from dataclasses import replace
from pathlib import Path

from harness import REPOSITORY
from harness.llm_compressor import BLOCK, peer_command
from harness.results import Results, Row, run_benchmark
from harness.usage import measure_command
from harness.wring import Recipe, Wring, children_cpu_seconds

THREADS = {"one_thread": 1, "two_threads": 2}
MOST_MB = 1000
MOST_MB_TO_CHECK = 300


def recipe_for(folder: Path, threads: int) -> Recipe:
    splits = ("calibration", "eval")
    head = {"match": "*lm_head*", "bits": 4}  # or it would keep 8 bits
    options = {"bits": 4, "block": BLOCK, "rounding": "gptq", "overrides": [head]}
    return {
        "model": str(folder / "model.onnx"),
        "data": {name: {"path": str(folder / f"{name}.npz"), "batch_size": 1} for name in splits},
        "steps": [{"quantize_weights": options}],
        "evaluate": "perplexity",
        "default_gate": True,
        "device": "cpu",
        "threads": threads,
    }


def row_of(name: str, seconds: float, megabytes: float, scores: dict[str, float]) -> Row:
    return {
        "quantizer": name,
        "CPU seconds": seconds,
        "private MB": megabytes,
        "perplexity before": scores["baseline"],
        "after": scores["compressed"],
    }


def measure(case: Path, wring: Wring, results: Results) -> None:
    folder, threads, scratch = case.parent / "smollm2", THREADS[case.name], wring.scratch
    if not folder.exists():
        raise SystemExit(f"no {folder}: run bench/prepare.py {folder.name}")
    peer = peer_command(folder, threads, scratch / "peer.json")
    command = replace(wring, ranks=1).command("wring", recipe_for(folder, threads))

    check = [REPOSITORY / "build/wring", "check", scratch / "wring.yaml"]
    checking = measure_command(check, scratch / "check.log")
    start = children_cpu_seconds()
    own = measure_command(command, scratch / "wring.log")
    seconds = children_cpu_seconds() - start
    scores = json.loads((scratch / "wring/report.json").read_text())["metrics"][0]
    results.rows.append(row_of("wring", seconds, own.peak_private_mb, scores))

    peer_mb = measure_command(peer, scratch / "peer.log").peak_private_mb
    figures = json.loads((scratch / "peer.json").read_text())
    peer_seconds = figures["compressing"] + figures["evaluating"]
    results.rows.append(row_of("llm-compressor", peer_seconds, peer_mb, figures))
    results.rows.append({"quantizer": "without evaluating", "CPU seconds": figures["compressing"]})

    results.at_most("private MB", own.peak_private_mb, MOST_MB)
    results.at_most("private MB of `check`", checking.peak_private_mb, MOST_MB_TO_CHECK)
    results.at_most("CPU seconds", seconds, peer_seconds)


if __name__ == "__main__":
    run_benchmark(__doc__, THREADS, measure, prepared=False)
