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


def without_padding(batches: list[Arrays]) -> list[Arrays]:
    """One sample a batch, cut to its `attention_mask` if it has one."""
    samples = []
    for batch in batches:
        for row in range(len(next(iter(batch.values())))):
            length = batch["attention_mask"][row].sum() if "attention_mask" in batch else None
            samples.append({name: array[row : row + 1, :length] for name, array in batch.items()})
    return samples


def sample_of(folder: Path, calibration: int, evaluation: int) -> Path:
    """A folder with the same model and evenly spaced parts of its images, made once."""
    sample = folder / f"sample-{calibration}-{evaluation}"

    def spaced(array: NDArray[Any], count: int) -> NDArray[Any]:
        return array[np.arange(count) * len(array) // count]

    if not (sample / "model.onnx").exists():
        sample.mkdir(exist_ok=True)
        images = np.load(folder / "calibration.npy", mmap_mode="r")
        np.save(sample / "calibration.npy", spaced(images, calibration))
        arrays = {
            name: spaced(each, evaluation) for name, each in np.load(folder / "eval.npz").items()
        }
        np.savez(sample / "eval.npz", allow_pickle=False, **arrays)
        (sample / "model.onnx").symlink_to("../model.onnx")
    return sample


def inputs_of(batch: Arrays) -> Arrays:
    return {name: array for name, array in batch.items() if name != "labels"}


def labels_of(batches: list[Arrays]) -> NDArray[Any]:
    return np.concatenate([batch["labels"].ravel() for batch in batches])
