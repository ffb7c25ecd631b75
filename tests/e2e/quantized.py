"""Looks at a written model with ONNX and ONNX Runtime."""

import json
from collections import Counter
from functools import cached_property

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def sqnr(reference, values):
    reference = np.asarray(reference, np.float64)
    return 10 * np.log10(np.sum(reference**2) / max(np.sum((reference - values) ** 2), 1e-300))


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def run_model(path, inputs, optimize=True, precise=False):
    """Its outputs. With `precise`, x86 computes signed weights without saturating."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if precise:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


class Quantized:
    """The output folder of a run on `original`, which was calibrated on `inputs`."""

    def __init__(self, original, folder, inputs, log):
        self.original, self.path, self.inputs, self.log = (
            original,
            folder / "model.onnx",
            inputs,
            log,
        )
        self.report = json.loads((folder / "report.json").read_text())
        self.model = onnx.load(self.path)
        onnx.checker.check_model(self.model, full_check=True)
        everything = list(graphs(self.model.graph))
        self.nodes = {node.name: node for graph in everything for node in graph.node}
        self.producers = {name: node for node in self.nodes.values() for name in node.output}
        self.constants = {
            tensor.name: numpy_helper.to_array(tensor)
            for graph in everything
            for tensor in graph.initializer
        }
        steps = self.report["steps"]
        self.layers = {layer["name"]: layer for step in steps for layer in step["layers"]}
        self.tensors = {tensor["name"]: tensor for step in steps for tensor in step["tensors"]}

    def of_type(self, op):
        return [node for node in self.nodes.values() if node.op_type == op]

    def quantizer(self, node, position):
        """The DequantizeLinear that makes an input of the named node, or None."""
        producer = self.producers.get(self.nodes[node].input[position])
        return producer if producer and producer.op_type == "DequantizeLinear" else None

    def codes(self, node, position=1):
        return self.constants[self.quantizer(node, position).input[0]]

    def scale(self, node, position):
        return self.constants[self.quantizer(node, position).input[1]]

    def zero_point(self, node, position):
        return self.constants[self.quantizer(node, position).input[2]]

    def axis(self, node, position=1):
        return next(
            (a.i for a in self.quantizer(node, position).attribute if a.name == "axis"), None
        )

    def sqnr(self, inputs=None, output=0, **options):
        inputs = inputs or self.inputs
        expected = run_model(self.original, inputs)[output]
        return sqnr(expected, run_model(self.path, inputs, **options)[output])

    @cached_property
    def kernels(self):
        """How many of each operator ONNX Runtime runs, once it has optimized the model."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(self.path.with_name("optimized.onnx"))
        onnxruntime.InferenceSession(self.path, options)
        optimized = onnx.load(options.optimized_model_filepath).graph
        return Counter(node.op_type for graph in graphs(optimized) for node in graph.node)

    def count(self, *ops):
        return sum(self.kernels[op] for op in ops)

    @property
    def float_convolutions(self):
        return self.count("Conv", "FusedConv", "NhwcFusedConv")

    @property
    def integer_products(self):
        return self.count("QLinearMatMul", "MatMulIntegerToFloat", "QGemm")
