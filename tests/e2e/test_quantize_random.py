"""Random models, options and targets. Set WRING_SEEDS=FIRST:END for a longer trial."""

import os

import numpy as np
import pytest
from quantized import normal, run_model, sqnr
from random_graphs import RandomGraph

SEEDS = range(*map(int, os.environ.get("WRING_SEEDS", "0:20").split(":")))
TARGETS = ["onnxruntime"] * 4 + ["onnxruntime-vnni", "tensorrt", "openvino", "onednn", "arm"]
OPSETS = [13, 17, 19, 21, 23]
FLOAT_KERNELS = ["Conv", "FusedConv", "NhwcFusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul"]


def joined(outputs):
    return np.concatenate([output.ravel() for output in outputs])


def has_no_integer_kernel(result, layer):
    """ONNX Runtime has none for signed weights as the first operand."""
    if not layer["compressed"]:
        return True
    return result.zero_point(layer["name"], 0).dtype == np.int8


@pytest.mark.parametrize("seed", SEEDS)
def test_the_runtime_computes_what_wring_does(seed, quantize, write_model, wring, tmp_path):
    target, opset = TARGETS[seed % len(TARGETS)], OPSETS[seed % len(OPSETS)]
    graph = RandomGraph(seed, opset)
    options = graph.options(target)
    print(target, opset, options, graph.text, sep="\n")
    model = write_model(graph.text, graph.weights, opset=opset)
    inputs = {"x": normal(*graph.input_shape)}
    if "ConvTranspose" in graph.lines[0] and target.startswith("onnxruntime"):
        target = "onednn"
    result = quantize(model, inputs, options, target=target)

    np.savez(tmp_path / "in.npz", **inputs)
    wring("predict", result.path, "in.npz", "out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        predicted = joined(arrays[output.name] for output in result.model.graph.output)
    original = joined(run_model(model, inputs, optimize=False))
    deployed = joined(run_model(result.path, inputs))
    if target in ("onnxruntime-vnni", "tensorrt", "arm"):  # their integer kernels saturate on AVX2
        deployed = joined(run_model(result.path, inputs, optimize=False))
    assert sqnr(original, predicted) > 8
    # Ties may round either way, which is far less than the error of quantizing.
    assert sqnr(predicted, deployed) > min(sqnr(original, predicted) + 6, 60)

    if target.startswith("onnxruntime"):
        products = [x for x in result.layers.values() if x["op"] in ("Conv", "Gemm", "MatMul")]
        expected = sum(has_no_integer_kernel(result, layer) for layer in products)
        assert result.count(*FLOAT_KERNELS) == expected
