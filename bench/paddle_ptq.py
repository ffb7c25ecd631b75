"""wring's calibrators beside Paddle's PostTrainingQuantization, on PP-OCR's direction classifier.

Every model is run in Paddle Inference. Times are CPU seconds on one thread.
"""

import os
import resource
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from harness import REPOSITORY
from harness.data import inputs_of, read_batches
from harness.paddle_runtime import paddle_python, run_in_paddle
from harness.results import Results, run_benchmark
from harness.runtime import sqnr_db
from harness.wring import Wring
from numpy.typing import NDArray

ALGORITHMS = ["KL", "hist", "avg", "mse", "emd", "abs_max"]
MUST_BE_FASTER = ["KL", "hist", "mse"]
CALIBRATION_BATCHES = 4  # of 16 lines
# What Paddle does when it writes quantize_linear.
MATCHED = {"bias_correction": False, "smooth": False}
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
PROGRAM = "inference.pdmodel"


def scores(program: Path, folder: Path) -> NDArray[Any]:
    batches = [inputs_of(batch) for batch in read_batches(folder, "eval")]
    return np.concatenate([next(iter(each.values())) for each in run_in_paddle(program, batches)])


def quantize_with_paddle(model: Path, algorithm: str, folder: Path, files: list[Path]) -> Path:
    """It takes minutes, so its model is kept, with its time and its scores."""
    output = folder / "cache" / f"paddle-{algorithm}"
    if not (output / "seconds.txt").exists():
        script = REPOSITORY / "bench/harness/paddle_quantizer.py"
        command: list[Any] = [paddle_python(2), script, model, algorithm, output, *files]
        subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
    if not (output / "scores.npy").exists():
        np.save(output / "scores.npy", scores(output / PROGRAM, folder))
    return output


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(folder: Path, wring: Wring, results: Results) -> None:
    model = folder.parent / "paddle/ppocr_cls"
    files = sorted((folder / "calibration").iterdir())[:CALIBRATION_BATCHES]
    calibration = wring.scratch / "calibration"
    calibration.mkdir(exist_ok=True)
    for file in files:
        (calibration / file.name).write_bytes(file.read_bytes())
    reference = scores(model / PROGRAM, folder)

    def quality(name: str, values: NDArray[Any]) -> dict[str, float]:
        agreement = float(np.mean(values.argmax(1) == reference.argmax(1)))
        return {f"{name} dB": sqnr_db(reference, values), f"{name} agreement": agreement}

    def quantize(name: str, **options: object) -> tuple[Path, float]:
        recipe = {"model": str(model), "threads": 1, "data": {"calibration": str(calibration)}}
        start = children_seconds()
        output = Wring(wring.scratch, 1).run(name, recipe | {"steps": [{"quantize": options}]})
        return output.model.with_name(PROGRAM), children_seconds() - start

    for algorithm in ALGORITHMS:
        peer = quantize_with_paddle(model, algorithm, folder, files)
        ours, seconds = quantize(algorithm, calibrator=algorithm.lower())
        matched, _ = quantize(f"{algorithm}-matched", calibrator=algorithm.lower(), **MATCHED)
        row = quality("Paddle", np.load(peer / "scores.npy")) | quality(
            "wring", scores(ours, folder)
        )
        row["matched dB"] = sqnr_db(reference, scores(matched, folder))
        row |= {"Paddle s": float((peer / "seconds.txt").read_text()), "wring s": seconds}
        results.rows.append({"algorithm": algorithm, **row})
        results.at_least(f"{algorithm}: SQNR, dB", row["wring dB"], row["Paddle dB"] - 0.3)
        if algorithm in MUST_BE_FASTER:
            results.at_least(f"{algorithm}: times as fast", row["Paddle s"] / seconds, 5)


if __name__ == "__main__":
    run_benchmark(__doc__, ["ppocr_direction"], measure)
