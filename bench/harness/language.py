"""What the benchmarks of language models share: the models, and the comparison of their KL."""

import argparse
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from harness.results import Results, Row, run_benchmark
from harness.texts import UNLIKE
from harness.wring import Wring

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}
TEXTS = {"WikiText-2": ("wikitext",), "unlike text": UNLIKE}

type Divergences = dict[str, list[float]]  # by text: the mean KL of each chunk


def download(model: str) -> Path:
    return Path(snapshot_download(MODELS[model], allow_patterns=["*.json", "model.safetensors"]))


def kept[T](file: Path, make: Callable[[], T]) -> T:
    """What `make` gave when the file was first written."""
    if not file.exists():
        file.write_text(json.dumps(make()))
    value: T = json.loads(file.read_text())
    return value


def mean_of(divergences: Divergences, texts: tuple[str, ...]) -> float:
    return float(np.mean([chunk for text in texts for chunk in divergences[text]]))


def means(divergences: Divergences) -> Row:
    return {f"KL, {title}": mean_of(divergences, texts) for title, texts in TEXTS.items()}


def paired_ratio(own: Divergences, peer: Divergences, texts: tuple[str, ...]) -> tuple[float, str]:
    """The ratio of the means, and its 95% interval from resampling the chunks in pairs."""
    a, b = (np.concatenate([each[text] for text in texts]) for each in (own, peer))
    draws = np.random.default_rng(0).integers(len(a), size=(2000, len(a)))
    low, high = np.percentile(a[draws].sum(1) / b[draws].sum(1), [2.5, 97.5])
    return float(a.sum() / b.sum()), f"{low:.2f} to {high:.2f}"


def check_ratios(
    results: Results, whose: str, own: Divergences, peer: Divergences, bounds: tuple[float, float]
) -> None:
    """`bounds` has the greatest ratio on each of TEXTS."""
    for (title, texts), most in zip(TEXTS.items(), bounds, strict=True):
        ratio, interval = paired_ratio(own, peer, texts)
        results.at_most(f"KL over {whose} on {title} ({interval})", ratio, most)


def run_language_benchmark(
    description: str | None,
    cases: Iterable[str],
    measure: Callable[[Path, Path, Wring, Results], None],
    ranks: int = 2,
) -> None:
    """As run_benchmark, but `measure` is first given the folder that `--data` names."""
    options = argparse.ArgumentParser(add_help=False)
    options.add_argument("--data", type=Path, required=True, help="see bench/README.md")
    data = options.parse_known_args()[0].data
    run_benchmark(description, cases, partial(measure, data), False, options, ranks)
