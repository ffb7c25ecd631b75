"""What each deployment target demands of a residual CNN's graph.

Each rule yields the names of the nodes that break it.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

type Rule = Callable[[Graph], Iterator[str]]

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Graph:
    def __init__(self, path: Path) -> None:
        graph = onnx.load(path).graph
        self.nodes = list(graph.node)
        self.constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        self.producers = {output: node for node in self.nodes for output in node.output}

    def of_type(self, *types: str) -> list[onnx.NodeProto]:
        return [node for node in self.nodes if node.op_type in types]

    def made_by(self, tensor: str, *types: str) -> bool:
        return tensor in self.producers and self.producers[tensor].op_type in types

    def readers(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        return [reader for reader in self.nodes if node.output[0] in reader.input]

    def scale(self, node: onnx.NodeProto) -> NDArray[Any]:
        """NaN unless it is a constant."""
        return self.constants.get(node.input[1], np.array(np.nan))

    def zero_point(self, node: onnx.NodeProto) -> NDArray[Any]:
        if len(node.input) > 2:
            return self.constants[node.input[2]]
        stored = self.constants.get(node.input[0]) if node.op_type == DEQUANTIZE else None
        return np.zeros((), np.uint8 if stored is None else stored.dtype)

    def quantizers(self, *positions: int) -> Iterator[tuple[onnx.NodeProto, onnx.NodeProto]]:
        """Each layer with the DequantizeLinear at each of these inputs, where it has one."""
        for layer in self.of_type(*LAYERS):
            for position, name in enumerate(layer.input):
                if position in positions and self.made_by(name, DEQUANTIZE):
                    yield layer, self.producers[name]


def attribute(node: onnx.NodeProto, name: str) -> int | None:
    return next((each.i for each in node.attribute if each.name == name), None)


def scales_are_positive_constants(graph: Graph) -> Iterator[str]:
    for node in graph.of_type(QUANTIZE, DEQUANTIZE):
        if not np.all(np.isfinite(graph.scale(node)) & (graph.scale(node) > 0)):
            yield node.name


def layer_inputs_and_weights_are_quantized(graph: Graph) -> Iterator[str]:
    for layer in graph.of_type(*LAYERS):
        if not all(graph.made_by(name, DEQUANTIZE) for name in layer.input[:2]):
            yield layer.name


def activations_are_per_tensor(graph: Graph) -> Iterator[str]:
    for node in graph.of_type(QUANTIZE):
        if node.input[0] not in graph.constants and graph.scale(node).size != 1:
            yield node.name


def weights_are_symmetric_on_the_output_axis(graph: Graph) -> Iterator[str]:
    for layer, weight in graph.quantizers(1):
        axis = 0 if layer.op_type == "Conv" or attribute(layer, "transB") else 1
        wrong_axis = graph.scale(weight).size > 1 and attribute(weight, "axis") != axis
        if wrong_axis or graph.zero_point(weight).any():
            yield layer.name


def inputs_and_weights_are_signed(graph: Graph) -> Iterator[str]:
    for layer, quantizer in graph.quantizers(0, 1):
        if graph.zero_point(quantizer).dtype != np.int8:
            yield layer.name


def every_quantizer_is_int8_with_zero_point_0(graph: Graph) -> Iterator[str]:
    for node in graph.of_type(QUANTIZE, DEQUANTIZE):
        if graph.zero_point(node).dtype != np.int8 or graph.zero_point(node).any():
            yield node.name


def biases_are_float(graph: Graph) -> Iterator[str]:
    yield from (layer.name for layer, _ in graph.quantizers(2))


def residual_adds_quantize_only_the_skip_input(graph: Graph) -> Iterator[str]:
    for add in graph.of_type("Add"):
        quantized = sum(graph.made_by(name, DEQUANTIZE) for name in add.input)
        from_convolution = sum(graph.made_by(name, "Conv") for name in add.input)
        if (quantized, from_convolution) != (1, 1):
            yield add.name


def no_quantizer_parts_a_layer_from_its_relu(graph: Graph) -> Iterator[str]:
    yield from (
        node.name for node in graph.of_type("Relu") if graph.made_by(node.input[0], DEQUANTIZE)
    )


def no_integer_operators(graph: Graph) -> Iterator[str]:
    for node in graph.nodes:
        if any(part in node.op_type for part in ("QLinear", "Integer", "DynamicQuantize")):
            yield node.name


def biases_are_int32_at_the_product_scale(graph: Graph) -> Iterator[str]:
    for layer in graph.of_type(*LAYERS):
        if len(layer.input) < 3:
            continue
        if not all(graph.made_by(name, DEQUANTIZE) for name in layer.input):
            yield layer.name
            continue
        data, weight, bias = (graph.producers[name] for name in layer.input)
        product = graph.scale(data) * graph.scale(weight)
        matches = np.allclose(graph.scale(bias), product, rtol=1e-6, atol=0)
        if not matches or graph.zero_point(bias).dtype != np.int32 or graph.zero_point(bias).any():
            yield layer.name


def convolution_outputs_are_int8(graph: Graph) -> Iterator[str]:
    for layer in graph.of_type("Conv"):
        readers = graph.readers(layer)
        if len(readers) == 1 and readers[0].op_type in ("Relu", "Clip"):
            readers = graph.readers(readers[0])
        if not all(
            each.op_type == QUANTIZE and graph.zero_point(each).dtype == np.int8 for each in readers
        ):
            yield layer.name


def weights_cannot_saturate(graph: Graph) -> Iterator[str]:
    for layer, weight in graph.quantizers(1):
        stored = graph.constants.get(weight.input[0])
        if stored is None or stored.min() < -64 or stored.max() > 63:
            yield layer.name


EVERY_TARGET: list[Rule] = [
    scales_are_positive_constants,
    layer_inputs_and_weights_are_quantized,
    activations_are_per_tensor,
    weights_are_symmetric_on_the_output_axis,
    no_integer_operators,
]
RULES: dict[str, list[Rule]] = {
    "openvino": EVERY_TARGET,
    "onednn": [*EVERY_TARGET, weights_cannot_saturate],
    "tensorrt": [
        *EVERY_TARGET,
        every_quantizer_is_int8_with_zero_point_0,
        biases_are_float,
        residual_adds_quantize_only_the_skip_input,
        no_quantizer_parts_a_layer_from_its_relu,
    ],
    "arm": [
        *EVERY_TARGET,
        inputs_and_weights_are_signed,
        biases_are_int32_at_the_product_scale,
        convolution_outputs_are_int8,
    ],
}
