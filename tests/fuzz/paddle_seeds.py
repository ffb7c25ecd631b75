"""Cuts the Paddle fixtures into programs of an operator or a few, each with its parameters.

In a whole model, a mutation seldom meets any one attribute, and every run translates them all.
"""

import json
import math
import struct
import subprocess
from pathlib import Path

from google.protobuf import descriptor_pb2, message_factory

ROOT = Path(__file__).resolve().parents[2]
TENSOR, BLOCK = 7, 8  # the kind of a variable, and of an attribute
WIDTHS = {0: 1, 2: 4, 3: 8, 5: 4, 6: 8, 20: 1, 21: 1}  # bytes, by Paddle's number for a type
# The reader rewrites these together with the operators after them.
RUN_LENGTHS = {"conditional_block": 6, "fake_quantize_": 3, "quantize_linear": 2, "conv2d": 3}
PIR_CONSTANTS = ("p", "0.combine", "1.full", "1.full_int_array")


def message_classes():
    folder = ROOT / "core/files/paddle"
    command = ["protoc", "--descriptor_set_out=/dev/stdout", "program.proto"]
    described = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
    classes = message_factory.GetMessages(
        descriptor_pb2.FileDescriptorSet.FromString(described).file
    )
    return classes["wring.paddle.wire.Program"], classes["wring.paddle.wire.TensorType"]


def records_of(program_file, names, tensor_type):
    """Each parameter's bytes, by its name."""
    records, start = {}, 0
    params = program_file.with_suffix(".pdiparams").read_bytes() if names else b""
    for name in sorted(names):
        (length,) = struct.unpack_from("<I", params, start + 16)
        header = tensor_type.FromString(params[start + 20 : start + 20 + length])
        end = start + 20 + length + math.prod(header.sizes) * WIDTHS[header.dtype]
        records[name], start = params[start:end], end
    return records


def joined(program, names, records):
    return program + b"=PARAMS=" + b"".join(records[n] for n in sorted(names) if n in records)


def names_in(slots):
    return [name for slot in slots for name in slot.variables]


def copy_block(source, operators, piece, parent):
    """Adds a block of `operators` to `piece`, then the blocks that they own. Gives its index."""
    block = piece.blocks.add(index=len(piece.blocks), parent=parent, operators=operators)
    for op in block.operators:
        kept = [each for each in op.attributes if not each.name.startswith((b"op_", b"use_"))]
        op.ClearField("attributes")
        op.attributes.extend(kept)
        for attribute in op.attributes:
            if attribute.kind == BLOCK:
                owned = source.blocks[attribute.block].operators
                attribute.block = copy_block(source, owned, piece, block.index)
    return block.index


def cut_program(source, operators, variables):
    """What the operators read becomes the inputs, and what they write the outputs."""
    piece = type(source)()
    main = piece.blocks[copy_block(source, operators, piece, -1)]
    written = set()
    for op in operators:
        for name in names_in(op.inputs):
            if name not in written and not variables[name].persistable:
                main.operators.add(type=b"feed").outputs.add(name=b"Out", variables=[name])
                written.add(name)
        written.update(names_in(op.outputs))
    for slot in operators[-1].outputs:
        if slot.name in (b"Out", b"Output", b"Y", b"Result", b"Accuracy", b"Loss"):
            for name in slot.variables:
                main.operators.add(type=b"fetch").inputs.add(name=b"X", variables=[name])
    every = [op for block in piece.blocks for op in block.operators]
    used = {name for op in every for name in names_in([*op.inputs, *op.outputs])}
    main.variables.extend(variables[name] for name in sorted(used))
    return piece.SerializeToString(), used


def pdmodel_pieces(file, program_type, tensor_type):
    source = program_type.FromString(file.read_bytes())
    variables = {each.name: each for block in source.blocks for each in block.variables}
    stored = [n for n, each in variables.items() if each.persistable and each.type.kind == TENSOR]
    records = records_of(file, stored, tensor_type)
    operators = [op for op in source.blocks[0].operators if op.type not in (b"feed", b"fetch")]
    for first, op in enumerate(operators):
        lengths = [n for prefix, n in RUN_LENGTHS.items() if op.type.decode().startswith(prefix)]
        run = operators[first : first + max(lengths, default=1)]
        yield joined(*cut_program(source, run, variables), records)


def results_of(op):
    return [op["O"]] if op["#"] == "p" else op["O"]


def operands_of(op):
    """With those of the operators inside it."""
    inner = [each for region in op.get("regions", []) for each in region["blocks"][0]["ops"]]
    return [value["%"] for value in op.get("I", [])] + [n for i in inner for n in operands_of(i)]


def boundary(kind, name, operands, result):
    attributes = [{"AT": {"#": "0.a_str", "D": name}, "N": "name"}]
    return {"#": kind, "A": attributes, "I": operands, "O": [result]}


def with_sources(op, producers):
    """The operator, after its constants and an input for each of its other operands."""
    ops = []
    for number in dict.fromkeys(n for n in operands_of(op) if n in producers):
        producer, result = producers[number]
        if producer["#"] in PIR_CONSTANTS:
            ops += with_sources(producer, producers)
        else:
            ops.append(boundary("1.data", f"x{number}", [], result))
    return [*ops, {key: value for key, value in op.items() if key != "OA" or op["#"] == "p"}]


def json_pieces(file, tensor_type):
    ops = json.loads(file.read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    producers = {result["%"]: (op, result) for op in ops for result in results_of(op)}
    stored = {op["A"][3] for op in ops if op["#"] == "p" and op["OA"][0]}
    records = records_of(file, stored, tensor_type)
    for op in ops:
        if op["#"] in (*PIR_CONSTANTS, "1.data", "1.fetch"):
            continue
        result = results_of(op)[0]
        fetch = boundary("1.fetch", "y", [{"%": result["%"]}], result | {"%": len(producers) * 9})
        piece = [*with_sources(op, producers), fetch]
        program = {"program": {"regions": [{"blocks": [{"ops": piece}]}]}}
        names = {each["A"][3] for each in piece if each["#"] == "p"}
        yield joined(json.dumps(program, separators=(",", ":")).encode(), names, records)


def pieces():
    program_type, tensor_type = message_classes()
    fixtures = ROOT / "tests/e2e/paddle"
    for file in sorted(fixtures.glob("*/*/inference.pdmodel")):
        yield from pdmodel_pieces(file, program_type, tensor_type)
    for file in sorted(fixtures.glob("*/*/inference.json")):
        yield from json_pieces(file, tensor_type)
