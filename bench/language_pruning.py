"""A language model with a quarter of its parameters pruned, judged by transformers.

wring's default is set beside magnitude pruning with no repair, before and after the same
distillation. They calibrate and train on WikiText-2's validation set. The speed is of generating
text in transformers, in float32, and needs an idle machine. A case that ends in `.short` only
tries the script, on 512 tokens.
"""

import argparse
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness.llama_cpp import MODELS, Divergences, mean_of, paired_ratio
from harness.results import Results, Row, run_benchmark
from harness.texts import HELD_OUT_CHUNKS, TOKENS_OF_CHUNK, UNLIKE, write_texts
from harness.wring import Recipe, Wring
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel


@dataclass(frozen=True)
class Effort:
    tokens_of_chunk: int = TOKENS_OF_CHUNK
    calibration_chunks: int = 64
    training_chunks: int = 256
    most_judged_chunks: int = max(HELD_OUT_CHUNKS.values())
    generated_tokens: int = 64


CASES = {name: (name, Effort()) for name in ("smollm2-360m", "smollm2-135m")}
CASES["smollm2-135m.short"] = ("smollm2-135m", Effort(128, 4, 4, 1, 4))
KEEP = 0.75
MAGNITUDE = {"criterion": "l2", "repair": False}
# By name: the keys of `prune`, and whether `distill` follows.
METHODS: dict[str, tuple[Recipe, bool]] = {
    "magnitude": (MAGNITUDE, False),
    "magnitude, distilled": (MAGNITUDE, True),
    "measured": ({"repair": False}, False),
    "measured, repaired": ({}, False),
    "measured, repaired, distilled": ({}, True),
}
# Each method, and one that it must beat.
RIVALS = {
    "measured, repaired": "measured",
    "measured, repaired, distilled": "magnitude, distilled",
}


def load(folder: Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def held_out(folder: Path, texts: Path, effort: Effort) -> dict[str, torch.Tensor]:
    """By text: [chunks, tokens]."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chunks = {}
    for text, count in HELD_OUT_CHUNKS.items():
        length = min(count, effort.most_judged_chunks) * effort.tokens_of_chunk
        ids = tokenizer((texts / f"{text}.txt").read_text(), truncation=True, max_length=length)
        chunks[text] = torch.tensor(ids.input_ids).reshape(-1, effort.tokens_of_chunk)
    return chunks


def divergence(original: PreTrainedModel, model: PreTrainedModel, ids: torch.Tensor) -> float:
    with torch.no_grad():
        p, q = (each(ids[None]).logits.log_softmax(-1) for each in (original, model))
    return float((p.exp() * (p - q)).sum(-1).mean())


def tokens_a_second(model: PreTrainedModel, prompt: torch.Tensor, count: int) -> float:
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        model.generate(prompt[None], min_new_tokens=count, max_new_tokens=count, do_sample=False)
        seconds.append(time.perf_counter() - start)
    return count / float(np.median(seconds))


def recipe_for(folder: Path, texts: Path, effort: Effort, method: str) -> Recipe:
    keys, trains = METHODS[method]
    text = {"path": str(texts / "calibration.txt"), "sequence_length": effort.tokens_of_chunk}
    data = {"calibration": text | {"limit": effort.calibration_chunks}}
    steps: list[Recipe] = [{"prune": {"keep_params": KEEP} | keys}]
    if trains:
        data["train"] = text | {"limit": effort.training_chunks}
        steps.append({"distill": {"epochs": 1}})
    return {"model": str(folder), "data": data, "steps": steps}


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    name, effort = CASES[case.name]
    patterns = ["*.json", "model.safetensors"]
    folder = Path(snapshot_download(MODELS[name], allow_patterns=patterns))
    texts = wring.scratch / "texts"
    write_texts(data, texts)
    chunks, original = held_out(folder, texts, effort), load(folder)

    def row_of(method: str, model: PreTrainedModel) -> Row:
        speed = tokens_a_second(model, chunks["wikitext"][0, :16], effort.generated_tokens)
        return {"method": method, "parameters": model.num_parameters(), "tokens a second": speed}

    results.rows.append(row_of("original", original))
    losses: dict[str, Divergences] = {}
    for number, method in enumerate(METHODS):
        output = wring.run(f"method{number}", recipe_for(folder, texts, effort, method))
        model = load(output.model.parent)
        own = losses[method] = {
            text: [divergence(original, model, ids) for ids in rows]
            for text, rows in chunks.items()
        }
        figures = {"KL, WikiText-2": mean_of(own, ("wikitext",)), "unlike": mean_of(own, UNLIKE)}
        results.rows.append(row_of(method, model) | figures | {"CPU seconds": output.cpu_seconds})
        share = model.num_parameters() / original.num_parameters()
        results.at_most(f"{method}: the share of the parameters", share, KEEP)

    for method, rival in RIVALS.items():
        ratio, interval = paired_ratio(losses[method], losses[rival], tuple(chunks))
        results.at_most(f"KL of {method} over {rival} ({interval})", ratio, 1)


if __name__ == "__main__":
    own_options = argparse.ArgumentParser(add_help=False)
    own_options.add_argument("--data", type=Path, required=True, help="see bench/README.md")
    data_folder = own_options.parse_known_args()[0].data
    run_benchmark(
        __doc__, CASES, partial(measure, data_folder), prepared=False, options=own_options
    )
