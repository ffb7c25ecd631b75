"""`max_drop` against NNCF's accuracy-aware mode, on a MobileNetV3 with per-tensor weights."""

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
from harness.runtime import Classifier
from harness.wring import Wring, quantize_recipe
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    OverflowFix,
    QuantizationParameters,
)
from onnx import version_converter
from onnxruntime import quantization

MAX_DROP = 0.01
OURS, PEER = "wring, max_drop", "NNCF, accuracy-aware"


def accuracy(model: Any, batches: Iterable[Arrays]) -> tuple[float, list[list[Any]]]:
    """NNCF's validation function: the metric, and each batch's outputs to rank layers by."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs, right = [], []
    for batch in batches:
        outputs.append(session.run(None, inputs_of(batch)))
        right.append(outputs[-1][0].argmax(1) == batch["labels"])
    return float(np.concatenate(right).mean()), outputs


def prepare_for_nncf(folder: Path, prepared: Path) -> None:
    """Raises the opset and folds the batch norms, which wring does by itself."""
    onnx.save(version_converter.convert_version(onnx.load(folder / "model.onnx"), 13), prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)


def quantize_with_nncf(folder: Path, prepared: Path, output: Path) -> None:
    """With the types and ranges of wring's default target."""
    calibration = read_batches(folder, "calibration")
    per_tensor = QuantizationParameters(per_channel=False)
    model = nncf.quantize_with_accuracy_control(
        onnx.load(prepared),
        nncf.Dataset(calibration, inputs_of),
        nncf.Dataset(read_batches(folder, "tune"), inputs_of),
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
    recipe = quantize_recipe(folder, per_channel=False)
    plain = wring.run("plain", recipe)
    recipe["steps"][0]["quantize"]["max_drop"] = MAX_DROP
    recipe["data"]["tune"] = {"path": str(folder / "tune")}
    recipe["evaluate"] = {"metric": "top1"}
    recipe["data"]["eval"] = {"path": str(folder / "eval")}

    prepare_for_nncf(folder, wring.scratch / "prepared.onnx")
    start = time.perf_counter()
    ours = wring.run("max_drop", recipe)
    middle = time.perf_counter()
    quantize_with_nncf(folder, wring.scratch / "prepared.onnx", wring.scratch / "nncf.onnx")
    seconds = {OURS: middle - start, PEER: time.perf_counter() - middle}

    classifier, tune = Classifier(folder), read_batches(folder, "tune")
    models = {"float": classifier.model, "wring, plain": plain.model, OURS: ours.model}
    models[PEER] = wring.scratch / "nncf.onnx"
    rows: dict[str, dict[str, Any]] = {}
    for name, model in models.items():
        kernels = count_kernels(classifier.model, model, inputs_of(tune[0]))
        rows[name] = {"model": name, "top1_on_tune": accuracy(onnx.load(model), tune)[0]}
        rows[name] |= asdict(classifier.quality(model))
        rows[name] |= {"float_share": 1 - kernels.integer_share, "seconds": seconds.get(name, "")}
    results.rows += rows.values()

    def drop(name: str, column: str) -> float:
        return float(rows["float"][column] - rows[name][column])

    results.at_least("plain quantization's drop", drop("wring, plain", "top1"), 2 * MAX_DROP)
    results.at_most("drop on tune", drop(OURS, "top1_on_tune"), MAX_DROP)
    results.at_most("drop on eval", drop(OURS, "top1"), MAX_DROP)
    results.at_most("float share", rows[OURS]["float_share"], rows[PEER]["float_share"])
    results.at_most("seconds", seconds[OURS], seconds[PEER])


if __name__ == "__main__":
    run_benchmark(__doc__, ["ppocr_direction"], measure)
