"""ONNX Runtime's weight-only quantizers, at 4 bits in blocks of 32, with zero points."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
from onnxruntime.quantization import matmul_nbits_quantizer as peer

from harness.data import Arrays

BLOCK = 32

CONFIGURATIONS: dict[str, Callable[[list[Arrays]], Any]] = {
    "default": lambda _: peer.DefaultWeightOnlyQuantConfig(block_size=BLOCK),
    "RTN": lambda _: peer.RTNWeightOnlyQuantConfig(),
    "k-quant": lambda _: peer.KQuantWeightOnlyQuantConfig(),
    "HQQ": lambda _: peer.HQQWeightOnlyQuantConfig(block_size=BLOCK),
    "GPTQ": lambda batches: peer.GPTQWeightOnlyQuantConfig(batches, block_size=BLOCK),
}


def split_gemms(model: onnx.ModelProto) -> None:
    """The peers quantize only MatMul, so each Gemm becomes a MatMul and an Add."""
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Gemm":
            nodes.append(node)
            continue
        given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        assert given.items() <= {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}.items()
        product = f"{node.name}/product"
        nodes.append(onnx.helper.make_node("MatMul", node.input[:2], [product], node.name))
        nodes.append(onnx.helper.make_node("Add", [product, node.input[2]], node.output, product))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


def quantize_weights(
    method: str, source: Path, calibration: list[Arrays], exclude: str, destination: Path
) -> None:
    model = onnx.load(source)
    split_gemms(model)
    # Its GPTQ ignores `nodes_to_exclude`, so the layer is hidden from every method alike.
    excluded = next(node for node in model.graph.node if node.name == exclude)
    weight, excluded.input[1] = excluded.input[1], f"{exclude}/weight"
    model.graph.node.insert(0, onnx.helper.make_node("Identity", [weight], [excluded.input[1]]))
    configuration = CONFIGURATIONS[method](calibration)
    quantizer = peer.MatMulNBitsQuantizer(model, block_size=BLOCK, algo_config=configuration)
    quantizer.process()
    onnx.save(quantizer.model.model, destination)
