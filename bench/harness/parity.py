"""Compares wring's float outputs with ONNX Runtime's."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.data import Arrays, inputs_of
from harness.results import Results
from harness.runtime import run_model
from harness.wring import Wring

TOLERANCE = 1e-4
# ONNX Runtime's own waveform moves by 2e-4 when its graph optimizations are turned off.
TOLERANCE_BY_MODEL = {"piper": 1e-3}


def relative_error(reference: NDArray[Any], other: NDArray[Any]) -> float:
    """The largest difference over the largest magnitude; infinite if the shapes differ."""
    if reference.shape != other.shape:
        return float("inf")
    return float(np.abs(reference - other).max(initial=0) / np.abs(reference).max(initial=1e-30))


def check_parity(model: Path, batches: list[Arrays], wring: Wring, results: Results) -> None:
    """Checks every output of the first, middle and last batch, whose shapes may differ."""
    chosen = [batches[0], batches[len(batches) // 2], batches[-1]]
    errors = []
    for batch, expected in zip(chosen, run_model(model, chosen), strict=True):
        actual = wring.predict(model, inputs_of(batch))
        errors += [relative_error(array, actual[name]) for name, array in expected.items()]
    tolerance = TOLERANCE_BY_MODEL.get(model.parent.name, TOLERANCE)
    results.at_most(
        "float outputs against ONNX Runtime, relative", float(np.max(errors)), tolerance
    )
