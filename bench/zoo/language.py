"""Language models, with sequences as long as their calibration usually has."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.llm_compressor import SMOLLM2
from transformers import AutoModelForCausalLM, AutoTokenizer

from zoo.common import Builder, Sources, export, save
from zoo.text import TOKENS

LENGTH = 512


class NextTokenLogits(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """A causal model for sequences with no padding."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        mask = torch.ones_like(input_ids)
        logits: torch.Tensor = self.model(input_ids, attention_mask=mask, use_cache=False).logits
        return logits


def smollm2(sources: Sources, folder: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2)
    for name, split, rows in (("calibration", "valid", 32), ("eval", "test", 4)):
        text = (sources.data / "wikitext2" / f"{split}.txt").read_text()
        tokens = tokenizer(text, truncation=True, max_length=rows * LENGTH)["input_ids"]
        save(folder / f"{name}.npz", {"input_ids": np.array(tokens, np.int64).reshape(rows, -1)})
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    )
    inputs = {"input_ids": (torch.ones(2, 16, dtype=torch.int64), TOKENS)}
    export(NextTokenLogits(model), folder, inputs, {"logits": TOKENS})


BUILDERS: dict[str, Builder] = {"smollm2": smollm2}
