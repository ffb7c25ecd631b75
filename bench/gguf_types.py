"""Packed language models against `llama-quantize`'s, judged by `llama-perplexity`.

Both read the same 16 x 512 tokens of WikiText-2's validation set, from which llama.cpp makes an
importance matrix. Its files are its plainest mixes of each type, and no smaller than wring's. A
case that ends in `.nodata` gives wring no text at all. llama.cpp's programs must be on the PATH.
"""

from dataclasses import dataclass
from pathlib import Path

from harness.language import MODELS, check_ratios, mean_of, run_language_benchmark
from harness.llama_cpp import Judge
from harness.results import Results
from harness.wring import Recipe, Wring

# By model: wring's types, and llama-quantize's names for them.
SMALL_WIDTHS = {"iq4_nl": "IQ4_NL", "q4_0": "Q4_0"}
TYPES = dict.fromkeys(MODELS, SMALL_WIDTHS) | {"gpt2": {"q4_k": "Q4_K_S", "q3_k": "Q3_K_S"}}
MOST_DISAGREEMENT = 0.1
SCORED_BY_WRING = ("smollm2-135m.iq4_nl", "gpt2.q4_k")


@dataclass(frozen=True)
class Case:
    model: str
    mix: str  # llama-quantize's
    type: str  # wring's
    most_of_peers_kl: tuple[float, float]  # on each of TEXTS
    has_data: bool = True


CASES = {}
for each in MODELS:
    for name, mix in TYPES[each].items():
        CASES[f"{each}.{name}"] = Case(each, mix, name, (0.5, 0.65))
        CASES[f"{each}.{name}.nodata"] = Case(each, mix, name, (0.75, 0.75), has_data=False)


def recipe_for(judge: Judge, case: Case) -> Recipe:
    recipe = judge.recipe([{"quantize_weights": {"type": case.type}}]) | {"default_gate": None}
    return recipe if case.has_data else recipe | {"data": {}}


def reported_kl(judge: Judge, file: Path, wring: Wring) -> float:
    data = {"eval": str(judge.text("wikitext"))}
    recipe = {"model": str(judge.folder), "compressed": str(file), "data": data}
    metrics = wring.run("scored", recipe).report["metrics"]
    return float(next(each for each in metrics if each["name"] == "kl")["compressed"])


def measure(data: Path, folder: Path, wring: Wring, results: Results) -> None:
    case = CASES[folder.name]
    judge = Judge.prepare(case.model, data, folder.parent / case.model / "cache")
    output = wring.run("wring", recipe_for(judge, case))
    file, mix = output.model.with_suffix(".gguf"), case.mix
    own, peer = judge.divergences(file), judge.peer_divergences(mix)

    sizes = [path.stat().st_size for path in (file, judge.quantize(mix))]
    for quantizer, divergences, size in zip(("wring", mix), (own, peer), sizes, strict=True):
        by_text = {text: mean_of(divergences, (text,)) for text in divergences}
        results.rows.append({"quantizer": quantizer, "MB": size / 1e6} | by_text)
    results.rows[0]["CPU seconds"] = output.cpu_seconds

    results.check("bytes", sizes[0], f"at most {sizes[1]}", sizes[0] <= sizes[1])
    check_ratios(results, "llama.cpp's", own, peer, case.most_of_peers_kl)
    if folder.name in SCORED_BY_WRING:
        disagreement = abs(reported_kl(judge, file, wring) / mean_of(own, ("wikitext",)) - 1)
        results.at_most("wring's KL, from llama-perplexity's", disagreement, MOST_DISAGREEMENT)


if __name__ == "__main__":
    run_language_benchmark(__doc__, CASES, measure)
