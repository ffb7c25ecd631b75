"""NNCF, as a peer. quantizers.py explains `matched` and `transformer`."""

from pathlib import Path

import nncf
import onnx
from nncf.quantization.advanced_parameters import (
    AdvancedQuantizationParameters,
    OverflowFix,
    QuantizationParameters,
)

from harness.data import read_batches, without_padding

nncf.disable_logging()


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
