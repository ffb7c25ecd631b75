"""The KL of a Hugging Face folder from the original, by transformers in float32."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from harness.language import Divergences, download
from harness.texts import (
    CALIBRATION_CHUNKS,
    HELD_OUT_CHUNKS,
    TOKENS_OF_CHUNK,
    cut_text,
    write_texts,
)
from harness.wring import Recipe

type Predict = Callable[[torch.Tensor], torch.Tensor]  # from [tokens] to [tokens, vocabulary]


# It would unpack 4-bit floats to bfloat16, which a float32 model cannot multiply by.
nvfp4.unpack_fp4_from_uint8 = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)


def load(folder: Path) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def predictor(model: PreTrainedModel) -> Predict:
    return lambda ids: model(ids[None], use_cache=False).logits[0]


@dataclass(frozen=True)
class TransformersJudge:
    """One model, with its logits on the held-out text. Delete `cache` to make those again."""

    folder: Path
    cache: Path

    @staticmethod
    def prepare(name: str, data: Path, cache: Path) -> "TransformersJudge":
        judge = TransformersJudge(download(name), cache / "transformers")
        if not judge.text("calibration").exists():
            write_texts(data, judge.cache)
            shutil.copyfile(judge.text("calibration"), judge.text("training"))
            cut_text(judge.text("calibration"), judge.folder, CALIBRATION_CHUNKS)
        return judge

    def text(self, name: str) -> Path:
        return self.cache / f"{name}.txt"

    def recipe(self, steps: list[Recipe]) -> Recipe:
        data = {"calibration": str(self.text("calibration"))}
        return {"model": str(self.folder), "data": data, "steps": steps}

    def chunks(self, text: str) -> torch.Tensor:
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        length = HELD_OUT_CHUNKS[text] * TOKENS_OF_CHUNK
        ids = tokenizer(self.text(text).read_text(), truncation=True, max_length=length).input_ids
        return torch.tensor(ids).reshape(-1, TOKENS_OF_CHUNK)

    def original_logits(self, text: str) -> torch.Tensor:
        file = self.cache / f"{text}.logits"
        if not file.exists():
            predict = predictor(load(self.folder))
            torch.save(torch.stack([predict(ids) for ids in self.chunks(text)]), file)
        logits: torch.Tensor = torch.load(file, mmap=True)
        return logits

    def divergences(self, predict: Predict) -> Divergences:
        def divergence(ids: torch.Tensor, original: torch.Tensor) -> float:
            p, q = original.log_softmax(-1), predict(ids).log_softmax(-1)
            return float((p.exp() * (p - q)).sum(-1).mean())

        with torch.no_grad():
            return {
                text: list(map(divergence, self.chunks(text), self.original_logits(text)))
                for text in HELD_OUT_CHUNKS
            }
