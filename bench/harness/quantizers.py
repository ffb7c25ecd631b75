"""The peers: ONNX Runtime's quantizer and NNCF.

`matched` gives a peer the types of wring's default target: uint8 asymmetric activations, and
per-channel symmetric int8 weights held to 7 bits. Otherwise it runs with its own defaults.
On a transformer each gets its best settings: NNCF its transformer mode, which includes SmoothQuant,
and ONNX Runtime only the inputs of the layers with weights.
"""

from pathlib import Path

import nncf
import onnx
from onnxruntime import quantization

from harness.nncf_quantizer import quantize_with_nncf
from harness.ort_quantizer import ORT_CALIBRATORS, quantize_with_ort
from harness.runtime import cache_folder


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
