"""More text encoders, with few samples: what the defaults are tried on."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.data import Arrays
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    T5EncoderModel,
)

from zoo.common import BATCH, Builder, Named, Sources, export, save, save_batches
from zoo.text import MINILM, TOKENS, write_sst2

SAMPLES = 64  # of each split
WORDS = 24


def minilm_fused(sources: Sources, folder: Path) -> None:
    """With ONNX Runtime's own operators for attention, embeddings and normalization."""
    write_sst2(sources, folder, MINILM, ["input_ids", "attention_mask", "token_type_ids"])
    plain = hf_hub_download(MINILM, "onnx/model.onnx")
    fused = optimize_model(plain, "bert", num_heads=12, hidden_size=384)
    fused.save_model_to_file(str(folder / "model.onnx"))


def passages(sources: Sources, split: str) -> list[list[str]]:
    """The words that begin paragraphs of WikiText-2, from half of `WORDS` to all of them."""
    lines = (sources.data / "wikitext2" / f"{split}.txt").read_text().splitlines()
    paragraphs = [words for line in lines if len(words := line.split()) > WORDS]
    chosen = paragraphs[:: len(paragraphs) // SAMPLES][:SAMPLES]
    return [words[: WORDS - index % (WORDS // 2)] for index, words in enumerate(chosen)]


def encoder(
    sources: Sources, folder: Path, name: str, kind: Any, output: str, pairs: bool = False
) -> None:
    """With `pairs`, each passage follows a query: its own words, or in turn another passage's."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)

    def encode(split: str) -> Arrays:
        texts = passages(sources, split)
        columns = [[" ".join(words) for words in texts]]
        if pairs:
            queries = [texts[row - row % 2 * 7][2:8] for row in range(len(texts))]
            columns.insert(0, [" ".join(words) for words in queries])
        encoded = tokenizer(*columns, padding=True, return_tensors="np")
        return {key: array.astype(np.int64) for key, array in encoded.items()}

    def batches(arrays: Arrays) -> Iterator[Arrays]:
        for rows in np.split(np.argsort(arrays["attention_mask"].sum(1), kind="stable"), 8):
            length = arrays["attention_mask"][rows].sum(1).max()
            yield {key: array[rows, :length] for key, array in arrays.items()}

    calibration = encode("valid")
    save(folder / "calibration.npz", calibration)
    save_batches(folder / "eval", batches(encode("test")))
    inputs = {key: (torch.tensor(array[:2]), TOKENS) for key, array in calibration.items()}
    model = Named(kind.from_pretrained(name), inputs, [output])
    export(model, folder, inputs, {output: BATCH if pairs else TOKENS})


BUILDERS: dict[str, Builder] = {
    "minilm_fused": minilm_fused,
    "cross_encoder": partial(
        encoder,
        name="cross-encoder/ms-marco-MiniLM-L6-v2",
        kind=AutoModelForSequenceClassification,
        output="logits",
        pairs=True,
    ),
    "t5_encoder": partial(
        encoder, name="google-t5/t5-small", kind=T5EncoderModel, output="last_hidden_state"
    ),
    "e5": partial(encoder, name="intfloat/e5-small-v2", kind=AutoModel, output="last_hidden_state"),
    "bert_ner": partial(
        encoder, name="dslim/bert-base-NER", kind=AutoModelForTokenClassification, output="logits"
    ),
}
