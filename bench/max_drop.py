"""`max_drop` against NNCF's accuracy-aware mode, on MobileNets with per-tensor weights.

Rounding does not lower the top-1 of PP-OCR's classifier, so its budget is on agreement with float.
"""

import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnx
import onnxruntime
from harness.data import Arrays, inputs_of, read_batches
from harness.kernels import count_kernels
from harness.results import Results, run_benchmark
from harness.runtime import Classifier, first_outputs
from harness.wring import Wring, quantize_recipe, split_recipe
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    OverflowFix,
    QuantizationParameters,
)
from onnx import version_converter
from onnxruntime import quantization

MAX_DROP = 0.01
# Each model's metric, and the split on which the budget is to hold.
MODELS = {
    "mobilenet_v2_deep_fashion": ("top1", "held_out"),
    "ppocr_direction": ("agreement", "tune"),
}
PLAIN: dict[str, Any] = {"calibrator": "min_max", "bias_correction": False, "smooth": False}
OURS, PEER = "wring, max_drop", "NNCF, accuracy-aware"


def accuracy(model: Any, batches: Iterable[Arrays]) -> tuple[float, list[float]]:
    """NNCF's validation function: the metric, and each batch's to rank layers by."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    right = [
        session.run(None, inputs_of(batch))[0].argmax(1) == batch["labels"] for batch in batches
    ]
    return float(np.concatenate(right).mean()), [float(each.mean()) for each in right]


def prepare_for_nncf(folder: Path, prepared: Path) -> None:
    """Raises the opset and folds the batch norms, which wring does by itself."""
    model = onnx.load(folder / "model.onnx")
    opset = max(13, model.opset_import[0].version)
    onnx.save(version_converter.convert_version(model, opset), prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)


def quantize_with_nncf(folder: Path, tune: list[Arrays], prepared: Path, output: Path) -> None:
    """With the types and ranges of wring's default target."""
    calibration = read_batches(folder, "calibration")
    per_tensor = QuantizationParameters(per_channel=False)
    model = nncf.quantize_with_accuracy_control(
        onnx.load(prepared),
        nncf.Dataset(calibration, inputs_of),
        nncf.Dataset(tune, inputs_of),
        accuracy,
        max_drop=MAX_DROP,
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(calibration),
        advanced_quantization_parameters=AdvancedQuantizationParameters(
            overflow_fix=OverflowFix.ENABLE,
            weights_quantization_params=per_tensor,
            activations_quantization_params=per_tensor,
        ),
    )
    onnx.save(model, output)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    metric, split = MODELS[folder.name]
    classifier, tune = Classifier(folder), read_batches(folder, split)
    if metric == "agreement":
        for batch, logits in zip(tune, first_outputs(classifier.model, tune), strict=True):
            batch["labels"] = logits.argmax(1)
    plain = wring.run("plain", quantize_recipe(folder, per_channel=False, **PLAIN))
    recipe = quantize_recipe(folder, per_channel=False, max_drop=MAX_DROP)
    recipe["data"]["tune"] = split_recipe(folder, split)
    recipe["evaluate"] = {"metric": metric}
    recipe["data"]["eval"] = split_recipe(folder, "eval")

    prepared, peer = wring.scratch / "prepared.onnx", wring.scratch / "nncf.onnx"
    prepare_for_nncf(folder, prepared)
    start = time.perf_counter()
    ours = wring.run("max_drop", recipe)
    middle = time.perf_counter()
    quantize_with_nncf(folder, tune, prepared, peer)
    seconds = {OURS: middle - start, PEER: time.perf_counter() - middle}

    models = {"float": classifier.model, "wring, plain": plain.model, OURS: ours.model, PEER: peer}
    rows: dict[str, dict[str, Any]] = {}
    for name, model in models.items():
        kernels = count_kernels(classifier.model, model, inputs_of(tune[0]))
        rows[name] = {"model": name, "on_tune": accuracy(onnx.load(model), tune)[0]}
        rows[name] |= asdict(classifier.quality(model))
        rows[name] |= {"float_share": 1 - kernels.integer_share, "seconds": seconds.get(name, "")}
    results.rows += rows.values()

    def drop(name: str, column: str) -> float:
        return float(rows["float"][column] - rows[name][column])

    results.at_least("plain quantization's drop", drop("wring, plain", metric), 2 * MAX_DROP)
    results.at_most("drop on tune", drop(OURS, "on_tune"), MAX_DROP)
    results.at_most("drop on eval", drop(OURS, metric), MAX_DROP)
    results.at_most("float share", rows[OURS]["float_share"], rows[PEER]["float_share"])
    results.at_most("seconds", seconds[OURS], seconds[PEER])


if __name__ == "__main__":
    run_benchmark(__doc__, MODELS, measure)
