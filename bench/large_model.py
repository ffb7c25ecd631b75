"""A model of Llama-3-8B's shape to Q4_K, on two ranks with 3 GB of private memory each.

The job is killed half way and run again, and llama.cpp then generates from the file. The weights
are seeded, so the text means nothing. It needs 45 GB of disk, and llama.cpp on the PATH.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from harness import llama_cpp
from harness.language import run_language_benchmark
from harness.needs import compare, foretell
from harness.results import Results
from harness.seeded_llama import seeded_llama
from harness.usage import Usage, measure_command
from harness.wring import Recipe, Wring

RANKS = 2
MOST_BYTES = 6_000_000_000
KILLED = -9


def kill_after_checkpoint(output: Path, not_before: float) -> None:
    time.sleep(not_before)
    known = set(output.glob("checkpoints/progress*"))
    while not set(output.glob("checkpoints/progress*")) - known:
        time.sleep(0.1)
    time.sleep(2)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    text = {"path": str(data / "wikitext2/valid.txt"), "limit": 4, "batch_size": 1}
    held_out = text | {"path": str(data / "wikitext2/test.txt"), "limit": 2, "sequence_length": 128}
    recipe: Recipe = {"model": str(seeded_llama(case.parent, case.name)), "format": "gguf"}
    recipe |= {"threads": 1, "checkpoint": "30s", "data": {"calibration": text, "eval": held_out}}
    recipe["steps"] = [{"quantize_weights": {"type": "q4_k", "own_text": False}}]
    capped = ["env", f"TMPDIR={wring.scratch}", "prlimit", f"--data={MOST_BYTES // RANKS}"]
    command, output = (
        capped + replace(wring, ranks=RANKS).command("job", recipe),
        wring.scratch / "job",
    )

    foretold = foretell(command, RANKS)
    killing = (output, foretold.seconds / 2)
    threading.Thread(target=kill_after_checkpoint, args=killing, daemon=True).start()
    first = measure_command(
        command, wring.scratch / "killed.log", also_allowed=KILLED, watches_disk=True
    )
    kept_mb = sum(file.stat().st_size for file in output.glob("checkpoints/*")) / 1e6
    second = measure_command(command, wring.scratch / "resumed.log", watches_disk=True)
    for name, usage in (("until it is killed", first), ("resumed", second)):
        results.rows.append({"run": name} | vars(usage))
    went_on = "resuming from" in (wring.scratch / "resumed.log").read_text()
    results.check("it was killed, and went on", went_on, "True", went_on and first.status == KILLED)
    memory = max(first.peak_private_mb, second.peak_private_mb)
    results.at_most("private MB of both ranks", memory, MOST_BYTES / 1e6)
    disk = max(first.peak_disk_mb, kept_mb + second.peak_disk_mb)
    compare(foretold, Usage(first.seconds + second.seconds, memory, peak_disk_mb=disk), results)

    report = json.loads((output / "report.json").read_text())
    results.rows.append({"run": report["steps"][0]["summary"]} | report["size_bytes"])
    sizes = ["--n-prompt", 0, "--n-gen", 2, "--repetitions", 1, "--no-warmup", "--output", "md"]
    printed = llama_cpp.run("llama-bench", "--model", output / "model.gguf", *sizes)
    row = next((line for line in printed.splitlines() if "tg2" in line), "")
    results.check("llama.cpp generates", row.replace("|", ""), "8.03 B", "8.03 B" in row)


if __name__ == "__main__":
    run_language_benchmark(__doc__, ["llama-8b"], measure)
