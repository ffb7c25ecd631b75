"""The peers: ONNX Runtime's quantizer and NNCF.

`matched` gives a peer the types of wring's default target: uint8 asymmetric activations, and
per-channel symmetric int8 weights held to 7 bits. Otherwise it runs with its own defaults.
On a transformer each gets its best settings: NNCF its transformer mode, which includes SmoothQuant,
and ONNX Runtime only the inputs of the layers with weights.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nncf
import onnx
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    OverflowFix,
    QuantizationParameters,
)
from onnxruntime import quantization

from harness.data import Arrays, read_batches, without_padding
from harness.runtime import cache_folder

nncf.disable_logging()

# Its fourth method, Distribution, is meant for float8.
ORT_CALIBRATORS: dict[str, tuple[Any, dict[str, object]]] = {
    "min-max": (quantization.CalibrationMethod.MinMax, {}),
    "averaged min-max": (quantization.CalibrationMethod.MinMax, {"CalibMovingAverage": True}),
    "entropy": (quantization.CalibrationMethod.Entropy, {}),
    "percentile": (quantization.CalibrationMethod.Percentile, {}),
}
PRODUCTS = ["MatMul", "Gemm"]
ORT_MATCHED = {
    "per_channel": True,
    "reduce_range": True,
    "activation_type": quantization.QuantType.QUInt8,
}
ORT_TRANSFORMER = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": PRODUCTS}


class BatchReader:
    """ONNX Runtime's CalibrationDataReader protocol."""

    def __init__(self, batches: list[Arrays]) -> None:
        self.batches = batches
        self.remaining: Iterator[Arrays] = iter(batches)

    def __len__(self) -> int:
        return len(self.batches)

    def get_next(self) -> Arrays | None:
        return next(self.remaining, None)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.remaining = iter(self.batches[start_index:end_index])


def quantize_with_ort(
    folder: Path,
    output: Path,
    calibrator: str,
    matched: bool,
    strided: bool = False,
    ranges: Path | None = None,
    operators: list[str] | None = None,
    transformer: bool = False,
) -> None:
    """`strided` saves memory by counting a batch at a time. `ranges` caches the calibration."""
    method, options = ORT_CALIBRATORS[calibrator]
    batches = read_batches(folder, "calibration")
    if transformer:
        options, batches = options | ORT_TRANSFORMER, without_padding(batches)
    with tempfile.TemporaryDirectory() as scratch:
        prepared = Path(scratch) / "prepared.onnx"
        quantization.quant_pre_process(folder / "model.onnx", prepared, auto_merge=True)
        quantization.quantize_static(
            prepared,
            output,
            BatchReader(batches),
            op_types_to_quantize=[*PRODUCTS, "Conv"] if transformer else operators,
            calibrate_method=method,
            extra_options=options | ({"CalibStridedMinMax": 1} if strided else {}),
            calibration_cache_path=ranges,
            **(ORT_MATCHED if matched else {}),
        )


def quantize_with_nncf(
    folder: Path,
    output: Path,
    matched: bool,
    per_tensor: bool = False,
    batch_size: int = 1,
    transformer: bool = False,
) -> None:
    """`per_tensor` forbids per-channel activations, which ONNX Runtime cannot run in integers."""
    advanced = AdvancedQuantizationParameters(overflow_fix=OverflowFix.ENABLE if matched else None)
    if per_tensor:
        advanced.activations_quantization_params = QuantizationParameters(per_channel=False)
    batches = read_batches(folder, "calibration", batch_size)
    if transformer:
        batches = without_padding(batches)
    model = nncf.quantize(
        onnx.load(folder / "model.onnx"),
        nncf.Dataset(batches),
        subset_size=len(batches),
        preset=nncf.QuantizationPreset.MIXED if matched else None,
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
        advanced_parameters=advanced,
    )
    onnx.save(model, output)


def peer_models(folder: Path, matched: bool, transformer: bool = False) -> dict[str, Path]:
    """Every peer's quantized version of the model in `folder`, made once."""
    cache, setting = cache_folder(folder), "matched" if matched else "defaults"
    models: dict[str, Path] = {}
    for calibrator, (method, _) in ORT_CALIBRATORS.items():
        if not matched and calibrator != "min-max":  # which is its default
            continue
        stem = "ort-" + calibrator.replace(" ", "-")
        path = models[f"ORT {calibrator}, {setting}"] = cache / f"{stem}-{setting}.onnx"
        if not path.exists():
            strided = method != quantization.CalibrationMethod.MinMax
            quantize_with_ort(
                folder,
                path,
                calibrator,
                matched,
                strided,
                ranges=cache / f"{stem}.json",
                transformer=transformer,
            )
    has_depthwise = any(
        attribute.name == "group" and attribute.i > 1
        for node in onnx.load(folder / "model.onnx").graph.node
        for attribute in node.attribute
    )
    # Only before a depthwise convolution does NNCF choose per-channel activations.
    for per_tensor in (False, True) if matched and has_depthwise else (False,):
        name = "NNCF per-tensor" if per_tensor else "NNCF"
        stem = f"{name.lower().replace(' ', '-')}-{nncf.__version__}"
        path = models[f"{name}, {setting}"] = cache / f"{stem}-{setting}.onnx"
        if not path.exists():
            quantize_with_nncf(folder, path, matched, per_tensor, transformer=transformer)
    return models
