"""Tiny language models that are wide enough for packed types, and jobs that pack them."""

import itertools
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import gguf
import language_models as tiny
import numpy as np
import pytest
import tiny_tokenizers

SIZE_KEYS = ("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim", "n_embd")
SIZE_KEYS += ("query_pre_attn_scalar",)


def widened_folder(folder, case, times=1, dtype="BF16", **keys):
    """A case whose widths are `times` as large, with weights that keep activations near 1."""
    config = tiny.CASES[case] | keys
    config |= {key: config[key] * times for key in SIZE_KEYS if key in config}
    kept = (tiny.VOCABULARY, 512, 4)  # tokens, positions and experts
    weights = {}
    for name, shape in tiny.reference(case)["shapes"].items():
        shape = [size if size in kept else size * times for size in shape]
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 1, shape)
        if len(shape) == 2:
            weights[name] = values / np.sqrt(32 * times)
        else:  # some channels matter far more than others
            weights[name] = np.exp(values / 2) if name.endswith("weight") else values / 10
    tiny.write_folder(folder, case, dtype, config, weights)
    (folder / "tokenizer.json").write_text(json.dumps(tiny_tokenizers.plain_bytes()))
    return folder


def write_text(path, seed, words=600):
    random = np.random.RandomState(seed)
    known = [
        "the",
        "a",
        "wring",
        "packs",
        "weights",
        "of",
        "models",
        "in",
        "blocks",
        "and",
        "then",
        "it",
        "runs",
        "them",
    ]
    path.write_text(" ".join(random.choice(known, words)))
    return path


def held_out_tokens(folder, rows, length):
    """Of other text of that kind. The tokenizer gives a letter its own byte, and a space 220."""
    letters = write_text(folder / "held_out.txt", 1).read_bytes().replace(b" ", bytes([220]))
    return np.frombuffer(letters, np.uint8)[: rows * length].astype(np.int64).reshape(rows, length)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(original, logits):
    p, q = log_softmax(original), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


@dataclass
class Packed:
    output: Path
    stdout: str

    @property
    def file(self):
        return self.output / "model.gguf"

    @property
    def report(self):
        return json.loads((self.output / "report.json").read_text())

    @property
    def tensors(self):
        return {tensor.name: tensor for tensor in gguf.GGUFReader(self.file).tensors}

    @property
    def types(self):
        return {name: tensor.tensor_type.name for name, tensor in self.tensors.items()}

    @property
    def details(self):
        return {layer["name"]: layer["detail"] for layer in self.report["steps"][-1]["layers"]}


@pytest.fixture
def pack(tmp_path, wring, write_recipe):
    """pack(folder, options={}, ranks=None, status=0, **recipe) gives a Packed, or the message."""
    numbers = itertools.count()
    text = {"path": write_text(tmp_path / "corpus.txt", 0), "sequence_length": 64}

    def run(folder, options=None, ranks=None, status=0, **recipe):
        output = tmp_path / f"packed{next(numbers)}"
        defaults = {
            "model": folder,
            "format": "gguf",
            "output": output,
            "data": {"calibration": text},
            "steps": [{"quantize_weights": options or {}}],
            "default_gate": False,  # random weights take rounding badly
        }
        done = wring("run", write_recipe(defaults | recipe), ranks=ranks, status=status)
        return done.stderr if status else Packed(output, done.stdout)

    return run
