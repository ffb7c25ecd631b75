"""Counts what runs in integers in ONNX Runtime's optimized graph. Sub-graphs are not entered."""

import json
import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from harness.data import Arrays
from harness.runtime import open_session

# Each operator's weight input.
FLOAT_OPERATORS = {"Conv": 1, "MatMul": 1, "Gemm": 1}
INTEGER_OPERATORS = {
    "QLinearConv": 3,
    "ConvInteger": 1,
    "QLinearMatMul": 3,
    "QGemm": 3,
    "MatMulInteger": 1,
    "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1,
    "QAttention": 1,
}
UNOPTIMIZED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


@dataclass(frozen=True)
class Kernels:
    integer_convolutions: int
    float_convolutions: int
    integer_share: float  # of the float model's weighted multiply-adds
    integer_share_of_all: float  # with products of two activations, as in attention


def output_shapes(model: onnx.ModelProto, inputs: Arrays, scratch: Path) -> dict[str, list[int]]:
    """From a profiled run: shape inference does not know ONNX Runtime's own operators."""
    for index, node in enumerate(model.graph.node):
        node.name = str(index)
    onnx.save(model, scratch / "named.onnx")
    profiling = {"enable_profiling": True, "profile_file_prefix": str(scratch / "profile")}
    session = open_session(
        scratch / "named.onnx", graph_optimization_level=UNOPTIMIZED, **profiling
    )
    session.run(None, inputs)
    shapes = {}
    for event in json.loads(Path(session.end_profiling()).read_text()):
        name = event["name"].removesuffix("_kernel_time")
        if name.isdigit() and (outputs := event["args"]["output_type_shape"]):
            shapes[model.graph.node[int(name)].output[0]] = next(iter(outputs[0].values()))
    return shapes


def count_macs(
    model: onnx.ModelProto, inputs: Arrays, operators: dict[str, int], scratch: Path
) -> tuple[int, int]:
    """The multiply-adds of those `operators` whose weight is a constant, and of all of them."""
    weighted = others = 0
    shapes = output_shapes(model, inputs, scratch) | {
        each.name: list(each.dims) for each in model.graph.initializer
    }
    constants = {each.name for each in model.graph.initializer} | {""}
    for node in model.graph.node:
        if node.op_type == "Constant":
            shapes[node.output[0]] = list(node.attribute[0].t.dims)
        if constants.issuperset(node.input):
            constants.update(node.output)
        elif node.op_type in operators:
            name, output = node.input[operators[node.op_type]], shapes[node.output[0]]
            if name in constants:
                channels = shapes[name][0] if "Conv" in node.op_type else output[-1]
                weighted += math.prod(output) * math.prod(shapes[name]) // channels
            else:
                others += math.prod(output) * shapes[node.input[0]][-1]
    return weighted, weighted + others


def optimized_by_runtime(model: Path) -> onnx.ModelProto:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "optimized.onnx"
        open_session(model, optimized_model_filepath=str(path))
        return onnx.load(path)


def count_convolutions(optimized: onnx.ModelProto) -> tuple[int, int]:
    """The integer ones, and the others."""
    convolutions = [node.op_type for node in optimized.graph.node if "Conv" in node.op_type]
    integer = sum(operator in INTEGER_OPERATORS for operator in convolutions)
    return integer, len(convolutions) - integer


def count_kernels(float_model: Path, quantized: Path, inputs: Arrays) -> Kernels:
    optimized = optimized_by_runtime(quantized)
    with tempfile.TemporaryDirectory() as directory:
        integer_macs = count_macs(optimized, inputs, INTEGER_OPERATORS, Path(directory))
        all_macs = count_macs(onnx.load(float_model), inputs, FLOAT_OPERATORS, Path(directory))
    return Kernels(
        *count_convolutions(optimized),
        integer_macs[0] / all_macs[0],
        integer_macs[1] / all_macs[1],
    )
