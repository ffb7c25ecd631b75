"""AutoRound and llm-compressor on a Hugging Face folder: a script for their own environment."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

type Job = dict[str, Any]


def calibration_tokens(job: Job, tokenizer: Any) -> torch.Tensor:
    ids = tokenizer(Path(job["text"]).read_text()).input_ids[: job["chunks"] * job["tokens"]]
    return torch.tensor(ids).reshape(job["chunks"], job["tokens"])


def auto_round(job: Job) -> None:
    """Its default of 200 steps a block, in batches of one sequence and not eight."""
    from auto_round import AutoRound

    tokens = calibration_tokens(job, AutoTokenizer.from_pretrained(job["model"]))
    sizes = {"nsamples": job["chunks"], "seqlen": job["tokens"], "batch_size": 1, "iters": 200}
    tuner = AutoRound(
        job["model"], "GGUF:Q4_0", dataset=list(tokens.split(1)), device_map="cpu", **sizes
    )
    tuner.quantize_and_save(job["output"], format="gguf:q4_0")


def modifiers(job: Job) -> list[Any]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform import SmoothQuantModifier

    scheme = preset_name_to_scheme(job["scheme"], ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=job["weights"])
    transforms = {"smoothquant": SmoothQuantModifier}
    rounding = GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"])
    return [*(transforms[name]() for name in job["transforms"]), rounding]


def llm_compressor(job: Job) -> None:
    from datasets import Dataset
    from llmcompressor import oneshot

    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokens = calibration_tokens(job, tokenizer)
    data = Dataset.from_dict({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype="auto")
    sizes = {"num_calibration_samples": job["chunks"], "max_seq_length": job["tokens"]}
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=modifiers(job), **sizes)
    model.save_pretrained(job["output"], save_compressed=True)
    tokenizer.save_pretrained(job["output"])


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    {"auto_round": auto_round, "llm_compressor": llm_compressor}[given["peer"]](given)
