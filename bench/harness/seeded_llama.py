"""Llamas of real shapes with seeded weights, by `launch/build seeded_llama`."""

import shutil
import subprocess
from pathlib import Path

from huggingface_hub import hf_hub_download

from harness import REPOSITORY
from harness.language import MODELS

# Layers, width, feed-forward width, heads, heads of keys, and vocabulary.
SHAPES = {
    "llama-tiny": (2, 256, 512, 4, 2, 288),
    "llama-1b-4": (4, 2048, 8192, 32, 8, 128256),  # four of Llama-3.2-1B's layers
    "llama-8b": (32, 4096, 14336, 32, 8, 128256),
    "llama-70b-1": (1, 8192, 28672, 64, 8, 288),  # one of Llama-3-70B's, with next to no head
}
SMOLLM2_VOCABULARY = 49152


def seeded_llama(work: Path, name: str) -> Path:
    """It has text.txt, and SmolLM2's tokenizer if its vocabulary holds that."""
    folder, shape = work / name, SHAPES[name]
    if not (folder / "config.json").exists():
        program = REPOSITORY / "build/tests/seeded_llama"
        subprocess.run([program, folder, *map(str, shape)], check=True)
    if shape[-1] >= SMOLLM2_VOCABULARY:
        tokenizer = hf_hub_download(MODELS["smollm2-135m"], "tokenizer.json")
        shutil.copyfile(tokenizer, folder / "tokenizer.json")
    return folder
