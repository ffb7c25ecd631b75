"""Runs llm-compressor's GPTQ on SmolLM2.

It needs older PyTorch and transformers than the other benchmarks, so it has an environment of its
own, whose Python runs this file as a script.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32


def peer_python(threads: int) -> list[Any]:
    """The start of a command that runs a script in llm-compressor's environment."""
    default = Path(__file__).resolve().parents[2] / ".env-llmcompressor/bin/python"
    python = os.environ.get("LLMCOMPRESSOR_PYTHON", str(default))
    if not Path(python).exists():
        sys.exit(f"no {python}: install llm-compressor as bench/README.md says")
    # Threads that spin while they wait would count against it.
    settings = [f"OMP_NUM_THREADS={threads}", "OMP_WAIT_POLICY=passive", "CUDA_VISIBLE_DEVICES="]
    return ["env", *settings, python, "-P"]


def peer_command(folder: Path, threads: int, figures: Path) -> list[Any]:
    """It reads the tokens in a prepared model's `folder`, and writes `figures` as JSON."""
    return [*peer_python(threads), __file__, folder, figures]


def quantize_and_time(folder: Path) -> dict[str, float]:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    seconds = {"compressing": 0.0, "evaluating": 0.0}

    def timed(phase: str, work: Any) -> Any:
        start = time.process_time()
        result = work()
        seconds[phase] += time.process_time() - start
        return result

    def perplexity() -> float:
        rows = torch.tensor(np.load(folder / "eval.npz")["input_ids"]).split(1)
        with torch.no_grad():
            losses = [model(row, labels=row, use_cache=False).loss.item() for row in rows]
        return float(np.exp(np.mean(losses)))

    tokens = np.load(folder / "calibration.npz")["input_ids"]
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": np.ones_like(tokens)})
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": BLOCK}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
    )

    model = timed(
        "compressing", lambda: AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    )
    before = timed("evaluating", perplexity)
    options = {"num_calibration_samples": len(tokens), "max_seq_length": tokens.shape[1]}
    timed(
        "compressing",
        lambda: oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, **options),
    )
    after = timed("evaluating", perplexity)
    with tempfile.TemporaryDirectory() as output:
        timed("compressing", lambda: model.save_pretrained(output, save_compressed=True))
    return seconds | {"baseline": before, "compressed": after}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(quantize_and_time(Path(sys.argv[1]))))
