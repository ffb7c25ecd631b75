"""The private memory of packing a language model, at 3 layers and at 30.

The model is a 1,024-wide Llama in bfloat16, with seeded weights and SmolLM2's tokenizer. One
process of two threads takes it to 4 bits, as the README's recipe does, on WikiText-2.
"""

import argparse
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from harness.language import MODELS
from harness.results import Results, run_benchmark
from harness.usage import measure_command
from harness.wring import Wring
from huggingface_hub import hf_hub_download
from transformers import LlamaConfig, LlamaForCausalLM

DEPTHS = (3, 30)
MOST_MB = 900
MOST_GROWTH = 1.1
# Memory follows the batches in hand, so a few show it.
SEQUENCES = 4
OWN_TOKENS = 1024


def write_model(folder: Path, layers: int) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    shutil.copyfile(
        hf_hub_download(MODELS["smollm2-135m"], "tokenizer.json"), folder / "tokenizer.json"
    )


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    splits = {"calibration": "valid.txt", "eval": "test.txt"}
    peaks = []
    for layers in DEPTHS:
        folder = case.with_name(f"{case.name}-{layers}")
        if not folder.exists():
            write_model(folder, layers)
        recipe = {
            "model": str(folder),
            "format": "gguf",
            "data": {
                split: {"path": str(data.resolve() / "wikitext2" / file), "limit": SEQUENCES}
                for split, file in splits.items()
            },
            "steps": [{"quantize_weights": {"bits": 4, "own_text": OWN_TOKENS}}],
            "default_gate": None,
            "device": "cpu",
            "threads": 2,
        }
        command = replace(wring, ranks=1).command(folder.name, recipe)
        peaks.append(measure_command(command, wring.scratch / f"{layers}.log").peak_private_mb)
        results.rows.append({"layers": layers, "private MB": peaks[-1]})
    results.at_most("private MB at 30 layers", peaks[1], MOST_MB)
    results.at_most("over that at 3", peaks[1] / peaks[0], MOST_GROWTH)


if __name__ == "__main__":
    own_options = argparse.ArgumentParser(add_help=False)
    own_options.add_argument("--data", type=Path, required=True, help="see bench/README.md")
    root = own_options.parse_known_args()[0].data
    run_benchmark(__doc__, ["llama"], partial(measure, root), prepared=False, options=own_options)
