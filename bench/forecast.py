"""The memory, disk and time that `wring check` foretells, against a run.

It needs an idle machine, since the disk is measured by the space that is left.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from harness.language import MODELS, download, run_language_benchmark
from harness.needs import compare, foretell
from harness.results import Results
from harness.seeded_llama import seeded_llama
from harness.usage import measure_command
from harness.wring import Recipe, Wring


@dataclass(frozen=True)
class Case:
    step: Recipe
    file_format: str
    sequences: int
    ranks: int
    threads: int
    precision: str = "auto"


def weights(**keys: object) -> Recipe:
    return {"quantize_weights": keys}


CASES = {
    "smollm2-135m": Case(weights(type="iq4_nl"), "gguf", 16, ranks=2, threads=1),
    "smollm2-360m": Case({"quantize": {"own_text": False}}, "safetensors", 8, ranks=1, threads=2),
    "gpt2": Case(weights(type="q3_k", own_text=False), "gguf", 32, 2, 1, precision="float32"),
    "llama-1b-4": Case(weights(type="q4_0", own_text=False), "gguf", 16, ranks=1, threads=2),
}


def measure(data: Path, folder: Path, wring: Wring, results: Results) -> None:
    name, case = folder.name, CASES[folder.name]
    model = download(name) if name in MODELS else seeded_llama(folder.parent, name)
    text = {"path": str(data / "wikitext2/valid.txt"), "limit": case.sequences}
    recipe: Recipe = {"model": str(model), "format": case.file_format, "steps": [case.step]}
    recipe |= {"data": {"calibration": text}, "threads": case.threads, "precision": case.precision}
    command = replace(wring, ranks=case.ranks).command("job", recipe)
    command = ["env", f"TMPDIR={wring.scratch}", *command]
    compare(
        foretell(command, case.ranks),
        measure_command(command, wring.scratch / "job.log", watches_disk=True),
        results,
    )


if __name__ == "__main__":
    run_language_benchmark(__doc__, CASES, measure)
