"""First inputs for the readers of language models: the tests' tiny ones."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import language_models as tiny
import tiny_tokenizers
from checkout import PROGRAM


def folders():
    for case in tiny.CASES:
        with tempfile.TemporaryDirectory() as name:
            folder = tiny.write_folder(Path(name), case, "F8_E4M3")
            weights = b"=WEIGHTS=" + (folder / "model.safetensors").read_bytes()
        for keys in (tiny.CASES[case], tiny.reference(case)["config"]):
            yield json.dumps(keys).encode() + weights


def gguf_files():
    for case in [*tiny.FAMILIES, "rope-llama3", "phi3-long"]:
        with tempfile.TemporaryDirectory() as name:
            folder = tiny.write_folder(Path(name), case, "BF16")
            (folder / "tokenizer.json").write_text(json.dumps(tiny_tokenizers.plain_bytes()))
            command = [PROGRAM, "convert", folder, folder / "model.gguf"]
            subprocess.run(command, check=True, capture_output=True)
            yield (folder / "model.gguf").read_bytes()
