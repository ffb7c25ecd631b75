"""Runs a classifier on OpenVINO's CPU plugin."""

from pathlib import Path
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from harness.data import Arrays, inputs_of


def run_in_openvino(model: Path, batches: list[Arrays]) -> tuple[NDArray[Any], list[str]]:
    """Returns the logits, and the input type of each convolution and product that it compiled."""
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    logits = np.concatenate([compiled(inputs_of(batch))[0] for batch in batches])
    kernels = [operation.get_rt_info() for operation in compiled.get_runtime_model().get_ops()]
    return logits, [
        kernel["runtimePrecision"].astype(str)
        for kernel in kernels
        if kernel["layerType"].astype(str) in ("Convolution", "FullyConnected", "MatMul")
    ]
