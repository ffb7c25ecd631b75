"""Jobs that write Hugging Face folders, and what those hold."""

import itertools
import json
import struct
from dataclasses import dataclass
from pathlib import Path

import language_models as tiny
import numpy as np
import pytest


def read_safetensors(path):
    """By the format's specification, with its rules checked."""
    content = path.read_bytes()
    (length,) = struct.unpack("<Q", content[:8])
    header, data = json.loads(content[8 : 8 + length]), content[8 + length :]
    assert header.pop("__metadata__") == {"format": "pt"}
    tensors, end = {}, 0
    for name, entry in sorted(header.items(), key=lambda each: each[1]["data_offsets"]):
        dtype = np.dtype(tiny.TYPES[entry["dtype"]])
        assert entry["data_offsets"][0] == end and (8 + length + end) % dtype.itemsize == 0
        values = data[end : (end := entry["data_offsets"][1])]
        tensors[name] = np.frombuffer(values, dtype).reshape(entry["shape"])
    assert end == len(data)
    return tensors


@dataclass
class Folder:
    path: Path

    @property
    def config(self):
        return json.loads((self.path / "config.json").read_text())

    @property
    def weights(self):
        return read_safetensors(self.path / "model.safetensors")

    @property
    def report(self):
        return json.loads((self.path / "report.json").read_text())

    def table(self, name):
        return self.report["steps"][0]["tables"][name]

    @property
    def sizes(self):
        return {row["size"]: row["kept"] for row in self.table("sizes")}


@pytest.fixture
def shrink(tmp_path, wring, write_recipe):
    """shrink(folder, options, then=[], samples=8, ranks=None, status=0, **recipe) prunes.

    It gives a Folder; or with status 2, the message. A sample is 64 random tokens.
    """
    numbers = itertools.count()

    def run(folder, options, then=(), samples=8, ranks=None, status=0, **recipe):
        tokens = tmp_path / f"tokens{samples}.npz"
        if not tokens.exists():
            ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (samples, 64))
            np.savez(tokens, input_ids=ids)
        if not samples:  # or the model would write its own text, which takes seconds
            options = {"criterion": "l2"} | options
        elif "criterion" not in options:
            options = {"own_text": False} | options
        content = {
            "model": folder,
            "output": tmp_path / f"pruned{next(numbers)}",
            "threads": 1,
            "data": {"calibration": {"path": tokens, "batch_size": 4}} if samples else {},
            "steps": [{"prune": options}, *then],
            "default_gate": False,  # random weights have nothing to spare
        } | recipe
        done = wring("run", write_recipe(content), ranks=ranks, status=status)
        return done.stderr if status == 2 else Folder(content["output"])

    return run
