"""Transformers over text. Calibration text is never evaluation text."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.data import Arrays
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from zoo.common import BATCH, Builder, Exporter, Named, Sources, export, save, save_batches

TOKENS = {0: "batch", 1: "sequence"}
MINILM = "Xenova/all-MiniLM-L6-v2"


def write_sst2(sources: Sources, folder: Path, model_name: str, inputs: list[str]) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(model_name)

    def encode(sentences: list[str]) -> Arrays:
        encoded = tokenizer(
            sentences, padding=True, return_tensors="np", return_token_type_ids=True
        )
        return {name: encoded[name].astype(np.int64) for name in inputs}

    def batches_by_length() -> Iterator[Arrays]:
        sentences, labels = sources.sst2("dev")
        order = np.argsort([len(sentence) for sentence in sentences], kind="stable")
        for rows in np.split(order, range(16, len(order), 16)):
            yield encode([sentences[row] for row in rows]) | {"labels": labels[rows]}

    save(folder / "calibration.npz", encode(sources.sst2("train")[0][:256]))
    save_batches(folder / "eval", batches_by_length())


def export_logits(
    model: torch.nn.Module, folder: Path, axes: dict[int, str], exporter: Exporter
) -> None:
    examples = np.load(folder / "calibration.npz")
    inputs = {
        name: (torch.tensor(examples[name][:2]), TOKENS) for name in ("input_ids", "attention_mask")
    }
    export(Named(model, inputs, ["logits"]), folder, inputs, {"logits": axes}, exporter)


def distilbert(sources: Sources, folder: Path, exporter: Exporter) -> None:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    write_sst2(sources, folder, name, ["input_ids", "attention_mask"])
    export_logits(AutoModelForSequenceClassification.from_pretrained(name), folder, BATCH, exporter)


def minilm(sources: Sources, folder: Path) -> None:
    write_sst2(sources, folder, MINILM, ["input_ids", "attention_mask", "token_type_ids"])
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), folder / "model.onnx")


def distilgpt2(sources: Sources, folder: Path) -> None:
    name, rows, length = "distilbert/distilgpt2", 32, 64
    tokenizer: Any = AutoTokenizer.from_pretrained(name)

    def encode(split: str) -> Arrays:
        text = (sources.data / "wikitext2" / f"{split}.txt").read_text()
        tokens = tokenizer(text, truncation=True, max_length=rows * length, return_tensors="np")[
            "input_ids"
        ]
        tokens = tokens.astype(np.int64).reshape(rows, length)
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    save(folder / "calibration.npz", encode("valid"))
    evaluation = encode("test")
    save(folder / "eval.npz", evaluation | {"labels": evaluation["input_ids"]})
    export_logits(
        AutoModelForCausalLM.from_pretrained(name, use_cache=False), folder, TOKENS, "torchscript"
    )


BUILDERS: dict[str, Builder] = {
    "distilbert": partial(distilbert, exporter="torchscript"),
    "distilbert_dynamo": partial(distilbert, exporter="dynamo"),
    "minilm": minilm,
    "distilgpt2": distilgpt2,
}
