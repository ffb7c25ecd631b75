"""Runs models in ONNX Runtime, with its default options, and compares their outputs."""

import hashlib
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from harness.data import Arrays, inputs_of, labels_of, read_batches, split_path

onnxruntime.set_default_logger_severity(3)


def open_session(
    model: Path, entries: dict[str, str] | None = None, /, **settings: object
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    for key, entry in (entries or {}).items():
        options.add_session_config_entry(key, entry)
    for name, value in settings.items():
        setattr(options, name, value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_model(model: Path, batches: list[Arrays], saturate: bool = True) -> list[Arrays]:
    """Without `saturate`, x86 computes full-range weights exactly, as other hardware does."""
    entries = {
        "session.intra_op.allow_spinning": "0",  # changes no result, and spares a busy machine
        "session.x64quantprecision": "0" if saturate else "1",
    }
    session = open_session(model, entries)
    names = [output.name for output in session.get_outputs()]
    return [
        dict(zip(names, session.run(names, inputs_of(batch)), strict=True)) for batch in batches
    ]


def first_outputs(model: Path, batches: list[Arrays], saturate: bool = True) -> list[NDArray[Any]]:
    return [next(iter(outputs.values())) for outputs in run_model(model, batches, saturate)]


def cache_folder(folder: Path) -> Path:
    """For results that depend only on the files in `folder` and on ONNX Runtime's version."""
    cache = folder / "cache" / f"onnxruntime-{onnxruntime.__version__}"
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def cached_outputs(folder: Path, model: Path, batches: list[Arrays]) -> list[NDArray[Any]]:
    """`first_outputs` for the folder's evaluation set, keyed by its date and the model's bytes."""
    digest = hashlib.sha256(model.read_bytes()).hexdigest()[:16]
    path = cache_folder(folder) / f"{digest}-{split_path(folder, 'eval').stat().st_mtime_ns}.npz"
    if not path.exists():
        np.savez(path, *first_outputs(model, batches))
    return list(np.load(path).values())


def sqnr_db(reference: NDArray[Any], other: NDArray[Any]) -> float:
    reference = reference.astype(np.float64)
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.sum(reference**2) / np.sum((reference - other) ** 2)))


@dataclass(frozen=True)
class Quality:
    sqnr_db: float
    agreement: float
    top1: float


class Classifier:
    """A prepared classifier, against which its compressed versions are measured."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.model = folder / "model.onnx"
        self.batches = read_batches(folder, "eval")
        self.float_logits = self.logits(self.model)

    def logits(self, model: Path) -> NDArray[Any]:
        return np.concatenate(cached_outputs(self.folder, model, self.batches))

    def quality(self, model: Path) -> Quality:
        return self.quality_of(self.logits(model))

    def quality_of(self, logits: NDArray[Any]) -> Quality:
        predictions = logits.argmax(1)
        return Quality(
            sqnr_db(self.float_logits, logits),
            float(np.mean(predictions == self.float_logits.argmax(1))),
            float(np.mean(predictions == labels_of(self.batches))),
        )


def time_in_turns(models: dict[str, Path], inputs: Arrays, rounds: int) -> dict[str, list[float]]:
    """The models take turns, so that drift in the machine's speed falls on all alike.

    Each turn has a new session, since two sessions of one model can differ by several percent.
    """
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            session = open_session(model)
            session.run(None, inputs)
            end_of_turn = time.perf_counter() + 0.3
            while time.perf_counter() < end_of_turn:
                start = time.perf_counter()
                session.run(None, inputs)
                seconds[name].append(time.perf_counter() - start)
            del session  # its threads would spin on, and take the next one's cores
    return seconds


def median_latencies_ms(
    models: dict[str, Path], inputs: Arrays, rounds: int = 7
) -> dict[str, float]:
    seconds = time_in_turns(models, inputs, rounds)
    return {name: 1000 * statistics.median(times) for name, times in seconds.items()}
