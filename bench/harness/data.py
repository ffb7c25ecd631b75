"""Reads the data sets that prepare.py writes."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from harness.letterbox import letterbox

type Arrays = dict[str, NDArray[Any]]

BATCH_SIZE = 8


def split_path(folder: Path, split: str) -> Path:
    for suffix in (".npy", ".npz", ""):
        if (path := folder / (split + suffix)).exists():
            return path
    raise SystemExit(f"{folder} has no {split} set: run bench/prepare.py {folder.name}")


def read_batches(folder: Path, split: str, batch_size: int = BATCH_SIZE) -> list[Arrays]:
    """A folder of .npz files or images gives one batch a file, whatever `batch_size` is."""
    path = split_path(folder, split)
    if path.is_dir():
        return [
            dict(np.load(file))
            if file.suffix == ".npz"
            else {"image": letterbox(Image.open(file))[None]}
            for file in sorted(path.iterdir())
        ]
    arrays = (
        {"image": np.load(path, mmap_mode="r")} if path.suffix == ".npy" else dict(np.load(path))
    )
    starts = range(0, len(next(iter(arrays.values()))), batch_size)
    return [
        {name: np.asarray(array[at : at + batch_size]) for name, array in arrays.items()}
        for at in starts
    ]


def inputs_of(batch: Arrays) -> Arrays:
    return {name: array for name, array in batch.items() if name != "labels"}


def labels_of(batches: list[Arrays]) -> NDArray[Any]:
    return np.concatenate([batch["labels"].ravel() for batch in batches])
