"""Folders for vLLM against llm-compressor's, on the same tokens, judged by transformers.

A case is a model and a scheme. On the smaller model llm-compressor runs each of its recipes for the
scheme, and the one with the least KL on WikiText-2 is the peer. On the larger it runs the first,
which none beat by more than the noise there. Both tools run on one thread.
"""

from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from harness.folder_peers import run_peer, usage_of
from harness.language import Divergences, check_ratios, kept, mean_of, means, run_language_benchmark
from harness.results import Results
from harness.transformers_judge import TransformersJudge, load, predictor
from harness.wring import Recipe, Wring

MODELS = ("smollm2-135m", "smollm2-360m")


@dataclass(frozen=True)
class Scheme:
    step: str
    keys: Recipe
    preset: str  # llm-compressor's name for it
    peers: dict[str, tuple[Recipe, list[str]]]  # the keys of its weights, and what precedes GPTQ
    bounds: tuple[float, float]  # on the ratio of KL, for each text


# AWQ before this takes four times as long, and changes its KL by under 1%.
IMATRIX_32 = {"group_size": 32, "observer": "imatrix_mse"}
SCHEMES = {
    "w4a16": Scheme(
        "quantize_weights",
        {"type": "int4_g32"},
        "W4A16",
        {
            "GPTQ, imatrix": (IMATRIX_32, []),
            "GPTQ": ({"group_size": 32}, []),
        },
        (0.7, 0.8),
    ),
    "nvfp4": Scheme(
        "quantize_weights",
        {"type": "nvfp4"},
        "NVFP4A16",
        {"GPTQ, imatrix": ({"observer": "nvfp4_expanded_imatrix"}, [])},
        (0.7, 0.8),
    ),
    "w8a8": Scheme(
        "quantize", {"type": "int8"}, "W8A8", {"SmoothQuant, GPTQ": ({}, ["smoothquant"])}, (1, 1)
    ),
    "fp8": Scheme("quantize", {"type": "fp8"}, "FP8_DYNAMIC", {"GPTQ": ({}, [])}, (1, 1)),
}

type Measured = tuple[Divergences, dict[str, float]]  # with its time and memory


def judge_folder(judge: TransformersJudge, folder: Path) -> Divergences:
    return judge.divergences(predictor(load(folder)))


def run_peers(judge: TransformersJudge, name: str, most: int | None) -> dict[str, Measured]:
    measured = {}
    for number, (title, (weights, transforms)) in enumerate(
        islice(SCHEMES[name].peers.items(), most)
    ):
        folder = judge.cache / f"{name}-{number}"
        job = {"scheme": SCHEMES[name].preset, "weights": weights, "transforms": transforms}
        usage = run_peer(
            {"peer": "llm_compressor"} | job, judge.folder, judge.text("calibration"), folder
        )
        divergences = kept(folder / "divergences.json", partial(judge_folder, judge, folder))
        measured[f"llm-compressor: {title}"] = divergences, usage
    return measured


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    model, name = case.name.split(".")
    scheme, judge = (
        SCHEMES[name],
        TransformersJudge.prepare(model, data, case.parent / model / "cache"),
    )
    peers = run_peers(judge, name, None if model == MODELS[0] else 1)
    recipe = judge.recipe([{scheme.step: scheme.keys | {"own_text": False}}]) | {"threads": 1}
    usage = usage_of(wring.command("wring", recipe), wring.scratch / "wring.log")
    own = judge_folder(judge, wring.scratch / "wring")
    for title, (divergences, used) in (peers | {"wring": (own, usage)}).items():
        results.rows.append({"quantizer": title} | means(divergences) | used)

    best, its_usage = min(peers.values(), key=lambda peer: mean_of(peer[0], ("wikitext",)))
    check_ratios(results, "llm-compressor's", own, best, scheme.bounds)
    for what, amount in usage.items():
        results.at_most(f"{what} over llm-compressor's", amount / its_usage[what], 1)
    if case.name == "smollm2-135m.w4a16":
        quickest = min(used["CPU seconds"] for _, used in peers.values())
        results.at_most("CPU seconds over its quickest", usage["CPU seconds"] / quickest, 0.5)


if __name__ == "__main__":
    cases = [f"{model}.{scheme}" for model in MODELS for scheme in SCHEMES]
    run_language_benchmark(__doc__, cases, measure, ranks=1)
