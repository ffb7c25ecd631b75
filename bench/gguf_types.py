"""Packed language models against `llama-quantize`'s, judged by `llama-perplexity`.

Both read the same 16 x 512 tokens of WikiText-2's validation set, from which llama.cpp makes an
importance matrix. Its files are its plainest mixes of each type, and no smaller than wring's. The
case `nodata` gives wring no text at all. llama.cpp's programs must be on the PATH.
"""

import argparse
from functools import partial
from pathlib import Path

from harness.llama_cpp import MODELS, Judge, mean_of, paired_ratio
from harness.results import Results, run_benchmark
from harness.texts import UNLIKE
from harness.wring import Recipe, Wring

# By model: wring's types, and llama-quantize's names for them.
SMALL_WIDTHS = {"iq4_nl": "IQ4_NL", "q4_0": "Q4_0"}
TYPES = dict.fromkeys(MODELS, SMALL_WIDTHS) | {"gpt2": {"q4_k": "Q4_K_S", "q3_k": "Q3_K_S"}}
CASES = {
    f"{model}.{name}{suffix}": (model, name, not suffix)
    for suffix in ("", ".nodata")
    for model, names in TYPES.items()
    for name in names
}
TEXTS = {"WikiText-2": ("wikitext",), "unlike text": UNLIKE}
MOST_OF_PEERS_KL = {"WikiText-2": 0.5, "unlike text": 0.65}
MOST_WITH_NO_DATA = 0.75
MOST_DISAGREEMENT = 0.1
TYPES_TO_SCORE = {"smollm2-135m": "iq4_nl", "gpt2": "q4_k"}  # by wring too


def recipe_for(judge: Judge, name: str, has_data: bool) -> Recipe:
    data = {"calibration": str(judge.text("calibration"))} if has_data else {}
    steps = [{"quantize_weights": {"type": name}}]
    recipe = {"model": str(judge.folder), "format": "gguf", "data": data, "steps": steps}
    return recipe | {"default_gate": None}


def reported_kl(judge: Judge, file: Path, wring: Wring) -> float:
    data = {"eval": str(judge.text("wikitext"))}
    recipe = {"model": str(judge.folder), "compressed": str(file), "data": data}
    metrics = wring.run("scored", recipe).report["metrics"]
    return float(next(each for each in metrics if each["name"] == "kl")["compressed"])


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    model, name, has_data = CASES[case.name]
    judge = Judge.prepare(model, data, case.parent / model / "cache")
    output = wring.run("wring", recipe_for(judge, name, has_data))
    file, mix = output.model.with_suffix(".gguf"), TYPES[model][name]
    own, peer = judge.divergences(file), judge.peer_divergences(mix)

    sizes = [path.stat().st_size for path in (file, judge.quantize(mix))]
    for quantizer, divergences, size in zip(("wring", mix), (own, peer), sizes, strict=True):
        by_text = {text: mean_of(divergences, (text,)) for text in divergences}
        results.rows.append({"quantizer": quantizer, "MB": size / 1e6} | by_text)
    results.rows[0]["CPU seconds"] = output.cpu_seconds

    results.check("bytes", sizes[0], f"at most {sizes[1]}", sizes[0] <= sizes[1])
    for title, texts in TEXTS.items():
        ratio, interval = paired_ratio(own, peer, texts)
        most = MOST_OF_PEERS_KL[title] if has_data else MOST_WITH_NO_DATA
        results.at_most(f"KL over llama.cpp's on {title} ({interval})", ratio, most)
    if name == TYPES_TO_SCORE.get(model) and has_data:
        disagreement = abs(reported_kl(judge, file, wring) / mean_of(own, ("wikitext",)) - 1)
        results.at_most("wring's KL, from llama-perplexity's", disagreement, MOST_DISAGREEMENT)


if __name__ == "__main__":
    own_options = argparse.ArgumentParser(add_help=False)
    own_options.add_argument("--data", type=Path, required=True, help="see bench/README.md")
    folder = own_options.parse_known_args()[0].data
    run_benchmark(__doc__, CASES, partial(measure, folder), prepared=False, options=own_options)
