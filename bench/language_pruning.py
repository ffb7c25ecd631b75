"""A language model with a quarter of its parameters pruned, judged by transformers.

wring's default is set beside magnitude pruning with no repair, before and after the same
distillation. They calibrate and train on WikiText-2's validation set. A case that ends in `.speed`
times generating with what the case before it wrote, in float32, and needs an idle machine.
"""

import time
from pathlib import Path

import numpy as np
import torch
from harness.language import Divergences, check_ratios, means, run_language_benchmark
from harness.results import Results
from harness.transformers_judge import TransformersJudge, load, predictor
from harness.wring import Recipe, Wring
from transformers import PreTrainedModel

MODELS = ("smollm2-360m", "smollm2-135m")
KEEP = 0.75
TRAINING: Recipe = {"distill": {"iterations": 24, "learning_rate": 3e-4, "own_text": 8192}}
# By name: the keys of `prune`.
METHODS: dict[str, Recipe] = {
    "magnitude": {"criterion": "l2", "repair": False},
    "measured": {"repair": False},
    "repaired": {},
}
DISTILLED = ("magnitude", "repaired")
# Each result, and one that it must beat.
RIVALS = {"repaired": "measured", "repaired, distilled": "magnitude, distilled"}


def prune(judge: TransformersJudge, wring: Wring, results: Results) -> None:
    losses: dict[str, Divergences] = {}
    parameters = load(judge.folder).num_parameters()

    def run(name: str, recipe: Recipe) -> Path:
        output = wring.run(name.replace(", ", "-"), recipe)
        model = load(output.model.parent)
        losses[name] = judge.divergences(predictor(model))
        row = {"method": name} | means(losses[name]) | {"CPU seconds": output.cpu_seconds}
        results.rows.append(row)
        results.at_most(f"{name}: parameters kept", model.num_parameters() / parameters, KEEP)
        return output.model.parent

    for method, keys in METHODS.items():
        pruned = run(method, judge.recipe([{"prune": {"keep_params": KEEP} | keys}]))
        if method in DISTILLED:
            step = {"distill": TRAINING["distill"] | {"teacher": str(judge.folder)}}
            unsaved = {"checkpoint": False}  # saving one would double its 11 GB of memory
            data = {"train": str(judge.text("training"))}
            run(
                f"{method}, distilled",
                {"model": str(pruned), "data": data, "steps": [step]} | unsaved,
            )
    for method, rival in RIVALS.items():
        check_ratios(results, f"{rival}, of {method},", losses[method], losses[rival], (1, 1))


def seconds_to_generate(model: PreTrainedModel, prompt: torch.Tensor, count: int) -> float:
    start = time.perf_counter()
    model.generate(prompt[None], min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return time.perf_counter() - start


def time_generating(judge: TransformersJudge, pruned: Path, results: Results) -> None:
    models, prompt, count = [load(judge.folder), load(pruned)], judge.chunks("wikitext")[0, :16], 32
    runs = [[seconds_to_generate(model, prompt, count) for model in models] for _ in range(3)]
    speeds = count / np.median(runs, axis=0)
    for name, speed in zip(("original", "repaired"), speeds, strict=True):
        results.rows.append({"model": name, "tokens a second": float(speed)})
    results.at_least("speed over the original's", float(speeds[1] / speeds[0]), 1)


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    name = case.name.removesuffix(".speed")
    judge = TransformersJudge.prepare(name, data, case.parent / name / "cache")
    if name == case.name:
        prune(judge, wring, results)
    else:
        time_generating(judge, wring.scratch.with_name(name) / "repaired", results)


if __name__ == "__main__":
    run_language_benchmark(
        __doc__, [name + end for name in MODELS for end in ("", ".speed")], measure
    )
