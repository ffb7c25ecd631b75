"""Models that wring has quantized or pruned and written for Paddle, run in Paddle Inference."""

from pathlib import Path
from typing import Any

import numpy as np
from harness.data import Arrays, inputs_of, read_batches
from harness.held_out import save_batches
from harness.paddle_runtime import run_in_paddle
from harness.parity import TOLERANCE, relative_error
from harness.results import Results, run_benchmark
from harness.runtime import sqnr_db
from harness.wring import Recipe, Wring
from numpy.typing import NDArray

# paddle_parity.py saves these, with random weights and two batches of inputs each.
SAVED = ["lenet", "mobilenet_v1", "resnet50", "transformer", "vocoder", "conditional"]
# The prepared models whose rendered text the published ones are given, and how many batches of it.
PUBLISHED = {"ppocr_cls": ("ppocr_direction", 54), "ppocr_v3_det": ("ppocr_detector", 4)}
# ONNX models, likewise.
EXPORTED = {"mobilenet_v2_fashion": 32, "minilm": 2}
ON_ONEDNN = {*PUBLISHED, "mobilenet_v2_fashion"}
PROGRAM = "inference.pdmodel"
# A value near the middle of two codes may go either way, and the difference spreads.
SQNR_TOLERANCE_DB = 0.5


def find_model(work: Path, name: str) -> tuple[Path, list[Arrays], list[Arrays]]:
    """The model, and batches to calibrate and to evaluate it on."""
    if name in SAVED:
        files = sorted((work / "paddle" / name).glob("inputs-*.npz"))
        if not files:
            raise SystemExit(f"run bench/paddle_parity.py {name} first")
        batches = [dict(np.load(file)) for file in files]
        return work / "paddle" / name / PROGRAM, batches, batches
    data, count = PUBLISHED[name] if name in PUBLISHED else (name, EXPORTED[name])
    calibration, evaluation = (
        [inputs_of(batch) for batch in read_batches(work / data, split)[:limit]]
        for split, limit in (("calibration", min(count, 16)), ("eval", count))
    )
    model = work / "paddle" / name / PROGRAM if name in PUBLISHED else work / name / "model.onnx"
    return model, calibration, evaluation


def floats(outputs: list[Arrays]) -> NDArray[Any]:
    arrays = [array for batch in outputs for array in batch.values() if array.dtype.kind == "f"]
    return np.concatenate([array.ravel() for array in arrays])


def agreement(reference: NDArray[Any], other: NDArray[Any]) -> float:
    return float(np.mean(reference.reshape(-1, 2).argmax(1) == other.reshape(-1, 2).argmax(1)))


def measure(named: Path, wring: Wring, results: Results) -> None:
    model, calibration, evaluation = find_model(named.parent, named.name)
    data = {"calibration": save_batches(wring.scratch / "calibration", calibration)}
    data["eval"] = save_batches(wring.scratch / "eval", evaluation)
    recipe: Recipe = {"model": str(model), "format": "paddle", "data": data, "metrics": "sqnr"}
    if model.suffix == ".onnx":
        reference = floats([wring.predict(model, batch) for batch in evaluation])
    else:
        reference = floats(run_in_paddle(model, evaluation))

    prune: Recipe = {"prune": {"ratio": 0.25, "criterion": "l2", "repair": False}}
    if named.name == "conditional":  # its channels all reach a branch, and so stay whole
        prune = {"sparsify": {"ratio": 0.25}}
    quantize: Recipe = {"quantize": {}}
    runs: dict[str, Recipe] = {"quantized": {"steps": [quantize]}, "pruned": {"steps": [prune]}}
    if named.name in ON_ONEDNN:
        runs["onednn"] = {"steps": [quantize], "target": "paddle-onednn"}
    for name, keys in runs.items():
        output = wring.run(name, recipe | keys)
        program, reported = output.model.with_name(PROGRAM), output.report["sqnr_db"]
        row = {"run": name, "reported dB": reported}
        for release in (2,) if name == "onednn" else (2, 3):
            mode = "int8" if name == "onednn" else "optimized"
            outputs = run_in_paddle(program, evaluation, release, mode)
            row[f"Paddle {release} dB"] = measured = sqnr_db(reference, floats(outputs))
            where = f"{name}, in Paddle {release}"
            if name == "pruned":
                ours = floats([wring.predict(program, evaluation[0])])
                error = relative_error(ours, floats(outputs[:1]))
                results.at_most(f"{where}: against wring, relative", error, TOLERANCE)
            gap = abs(measured - reported)
            results.at_most(f"{where}: dB from the report", gap, SQNR_TOLERANCE_DB)
            if named.name == "ppocr_cls" and name != "pruned":
                results.at_least(f"{where}: agreement", agreement(reference, floats(outputs)), 0.98)
        results.rows.append(row)


if __name__ == "__main__":
    run_benchmark(__doc__, [*PUBLISHED, *SAVED, *EXPORTED], measure, prepared=False)
