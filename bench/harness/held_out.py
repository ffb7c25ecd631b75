"""A few batches of any prepared model, which wring and a runtime can both be given."""

import shutil
from pathlib import Path

import numpy as np

from harness.data import Arrays, inputs_of, read_batches
from harness.decoding import decode
from harness.runtime import open_session, sqnr_db


def choose_batches(folder: Path, split: str, most: int) -> list[Arrays]:
    """Evenly spaced ones, with every input of the model; for a decoder, a first and a last call."""
    batches = read_batches(folder, split)
    count = min(most, len(batches))
    chosen = [inputs_of(batches[at * len(batches) // count]) for at in range(count)]
    if folder.name == "silero_vad":
        return [batch | {"sr": np.array(16000)} for batch in chosen]
    if "encoder_hidden_states" not in chosen[0]:
        return chosen
    session = open_session(folder / "model.onnx")
    transcripts = ([inputs for inputs, _ in decode(session, batch)] for batch in chosen)
    return [call for calls in transcripts for call in (calls[-1], calls[0])]


def save_batches(folder: Path, batches: list[Arrays]) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for index, batch in enumerate(batches):
        np.savez(folder / f"{index:04}.npz", allow_pickle=False, **batch)
    return str(folder)


def pooled_sqnr(batches: list[Arrays], original: list[Arrays], result: list[Arrays]) -> float:
    """Over every floating output that has kept its shape, without padding."""
    pairs = []
    for batch, before, after in zip(batches, original, result, strict=True):
        mask = batch.get("attention_mask")
        for name, values in before.items():
            if values.dtype.kind != "f" or values.shape != after[name].shape:
                continue
            kept = mask > 0 if mask is not None and values.ndim == 3 else ...
            pairs.append((values[kept].ravel(), after[name][kept].ravel()))
    return sqnr_db(*(np.concatenate(side) for side in zip(*pairs, strict=True)))
