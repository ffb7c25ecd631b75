"""ONNX Runtime's quantizer, as a peer. quantizers.py explains `matched` and `transformer`."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.registry import IntegerOpsRegistry

from harness.data import Arrays, read_batches, without_padding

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


def quantize_dynamically(model: Path, output: Path, convolutions: bool) -> None:
    """Per-channel weights held to 7 bits, as wring's are. `output` appears once it is whole."""
    with tempfile.TemporaryDirectory(dir=output.parent) as directory:
        prepared, quantized = Path(directory) / "prepared.onnx", Path(directory) / "quantized.onnx"
        quantization.quant_pre_process(model, prepared, skip_symbolic_shape=True)
        quantization.quantize_dynamic(
            prepared,
            quantized,
            op_types_to_quantize=[op for op in IntegerOpsRegistry if convolutions or op != "Conv"],
            per_channel=True,
            reduce_range=True,
            extra_options={"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT},
        )
        quantized.rename(output)
