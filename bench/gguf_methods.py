"""What each of the methods for GGUF adds and costs on SmolLM2-135M, judged by `llama-perplexity`.

`methods` turns them on one after another, at the size of llama.cpp's IQ4_NL. `auto_round` sets
`max_size` against AutoRound's tuned Q4_0, on the same tokens and at its size. `recipe` times
`max_size` with `distill`, and needs an idle machine. llama.cpp's programs must be on the PATH.
"""

import time
from pathlib import Path

from harness.folder_peers import run_peer
from harness.language import check_ratios, kept, means, run_language_benchmark
from harness.llama_cpp import Judge
from harness.results import Results
from harness.wring import Output, Recipe, Wring

MODEL = "smollm2-135m"
GIVEN_TEXT = {"own_text": False}
METHODS: dict[str, Recipe] = {
    "a search for each block's scale": {"type": "iq4_nl", "rounding": "nearest"},
    "aiming and error feedback": {"type": "iq4_nl", "shrinkage": 0} | GIVEN_TEXT,
    "shrinkage": {"type": "iq4_nl"} | GIVEN_TEXT,
    "the model's own text": {"type": "iq4_nl"},
}
MOST_MINUTES = 20


def file_of(output: Output) -> Path:
    return output.model.with_suffix(".gguf")


def compare_methods(judge: Judge, wring: Wring, results: Results) -> None:
    size = judge.quantize("IQ4_NL").stat().st_size
    results.rows.append({"method": "llama-quantize"} | means(judge.peer_divergences("IQ4_NL")))
    methods = METHODS | {"a type for each matrix": {"max_size": size}}
    for number, (method, keys) in enumerate(methods.items()):
        output = wring.run(f"method{number}", judge.recipe([{"quantize_weights": keys}]))
        row = {"method": method} | means(judge.divergences(file_of(output)))
        results.rows.append(row | {"CPU seconds": output.cpu_seconds})
        results.at_most(
            f"{method}: its share of the size", file_of(output).stat().st_size / size, 1
        )


def compare_with_auto_round(judge: Judge, wring: Wring, results: Results) -> None:
    folder = judge.cache / "auto_round"
    usage = run_peer({"peer": "auto_round"}, judge.folder, judge.text("calibration"), folder)
    (theirs,) = folder.rglob("*.gguf")
    peer = kept(folder / "divergences.json", lambda: judge.divergences(theirs))
    keys = {"max_size": theirs.stat().st_size} | GIVEN_TEXT
    output = wring.run("wring", judge.recipe([{"quantize_weights": keys}]))
    own = judge.divergences(file_of(output))

    for name, file, divergences, seconds in (
        ("AutoRound", theirs, peer, usage["CPU seconds"]),
        ("wring", file_of(output), own, output.cpu_seconds),
    ):
        row = {"quantizer": name, "bytes": file.stat().st_size} | means(divergences)
        results.rows.append(row | {"CPU seconds": seconds})
    check_ratios(results, "AutoRound's", own, peer, (1, 1))
    results.at_most("CPU time over AutoRound's", output.cpu_seconds / usage["CPU seconds"], 1)


def time_recipe(judge: Judge, wring: Wring, results: Results) -> None:
    steps: list[Recipe] = [{"quantize_weights": {"max_size": "85MB"}}, {"distill": {}}]
    start = time.perf_counter()
    distilled = wring.run("recipe", judge.recipe(steps))
    results.at_most("minutes", (time.perf_counter() - start) / 60, MOST_MINUTES)

    after = judge.divergences(file_of(distilled))
    wring.run("recipe", judge.recipe(steps[:1]), resumes=True)  # from that step's checkpoint
    before = judge.divergences(file_of(distilled))
    for step, divergences in zip(distilled.report["steps"], (before, after), strict=True):
        row = {"after": step["kind"], "seconds": step["seconds"]}
        results.rows.append(row | means(divergences))


CASES = {"methods": compare_methods, "auto_round": compare_with_auto_round, "recipe": time_recipe}


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    CASES[case.name](Judge.prepare(MODEL, data, case.parent / MODEL / "cache"), wring, results)


if __name__ == "__main__":
    run_language_benchmark(__doc__, CASES, measure)
