"""Layer operators against ONNX Runtime, in the forms that ONNX's own test cases leave out."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper


class Nodes:
    """Independent nodes in one model, so that one run of the program checks them all."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes = []
        self.inputs = {}

    def add(self, op, *inputs, outputs=1, **attributes):
        """Each input is an array, the shape of a seeded one, or None if absent."""
        names = []
        for value in inputs:
            names.append("" if value is None else f"x{len(self.inputs)}")
            if isinstance(value, tuple):
                value = self.random.uniform(-1, 1, value).astype(np.float32)
            if value is not None:
                self.inputs[names[-1]] = np.asarray(value)
        results = [f"y{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, names, results, **attributes))

    def integers(self, shape, dtype):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)

    def save(self, folder, opset):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for node in self.nodes for name in node.output]
        model = helper.make_model_gen_version(
            helper.make_graph(self.nodes, "nodes", inputs, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        expected = session.run(None, self.inputs)
        for output, y in zip(model.graph.output, expected, strict=True):
            element = helper.np_dtype_to_tensor_dtype(y.dtype)
            output.type.CopyFrom(helper.make_tensor_type_proto(element, y.shape))
        onnx.save(model, folder / "model.onnx")
        np.savez(folder / "in.npz", **self.inputs)
        return {output.name: y for output, y in zip(outputs, expected, strict=True)}


def floats(*values):
    return np.array(values, np.float32)


def convolutions(nodes):
    for auto_pad, stride in product(["SAME_UPPER", "SAME_LOWER", "VALID"], [1, 2, 3]):
        window = {"auto_pad": auto_pad, "strides": [stride, 2]}
        nodes.add("Conv", (2, 4, 7, 8), (6, 2, 4, 3), (6,), group=2, **window)
        nodes.add("ConvTranspose", (2, 4, 3, 4), (4, 3, 4, 3), (6,), group=2, **window)
    nodes.add("Conv", (1, 8, 3, 3), (8, 1, 1, 3), group=8, pads=[2, 4, 3, 5])
    nodes.add("ConvTranspose", (1, 16, 9), (16, 8, 16), (8,), strides=[8], pads=[4, 4])
    nodes.add("ConvTranspose", (1, 8, 5), (8, 8, 1), strides=[3], output_padding=[2])
    nodes.add("ConvTranspose", (1, 2, 5), (2, 3, 3), strides=[2], dilations=[3], output_padding=[1])
    for size in range(8, 13):
        nodes.add("ConvTranspose", (1, 2, 5), (2, 3, 3), strides=[2], output_shape=[size])
    for offset_group, mask in product([1, 2], [False, True]):
        nodes.add(
            "DeformConv",
            *[(2, 4, 6, 7), (6, 2, 2, 3), (2, offset_group * 12, 3, 5), (6,)],
            (2, offset_group * 6, 3, 5) if mask else None,
            **{"group": 2, "offset_group": offset_group, "strides": [2, 1], "dilations": [1, 2]},
            pads=[1, 1, 0, 1],
        )


def products(nodes):
    for bias, transposed in product([None, (), (5,), (1, 5), (3, 1), (3, 5)], [0, 1]):
        shapes = [(4, 3), (5, 4)] if transposed else [(3, 4), (4, 5)]
        nodes.add("Gemm", *shapes, bias, alpha=0.5, beta=2.0, transA=transposed, transB=transposed)
    for equation, *shapes in [
        ("bhid,bhjd->bhij", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("ij,jk,kl->li", (2, 3), (3, 4), (4, 5)),
        ("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
        ("iji,jk->ki", (3, 4, 3), (4, 2)),
        ("ab,cd->da", (2, 3), (4, 5)),
        ("i,i,i->", (4,), (4,), (4,)),
        ("ba", (2, 3)),
        ("ij,jk->ik", (2, 1), (1, 3)),
    ]:
        nodes.add("Einsum", *shapes, equation=equation)


def integer_products(nodes):
    zero = np.uint8(3)
    # The deeper sums pass 2^24, beyond which float32 is not exact.
    for depth in [5, 300, 5000]:
        a, b = nodes.integers((2, 3, depth), np.uint8), nodes.integers((depth, 4), np.uint8)
        nodes.add("MatMulInteger", a, b, zero, nodes.integers(4, np.uint8))
        nodes.add("MatMulInteger", a | 0xF0, b | 0xF0)
        scales = floats(0.01, 0.02, 0.03, 0.04)
        output = np.float32(depth / 20), zero
        nodes.add("QLinearMatMul", a, np.float32(0.1), zero, b, scales, np.full(4, zero), *output)
    x, weight = nodes.integers((1, 256, 5, 5), np.uint8), nodes.integers((4, 128, 3, 3), np.uint8)
    window = {"group": 2, "pads": [1, 1, 1, 1]}
    nodes.add("ConvInteger", x, weight, zero, np.uint8(250), **window)
    operands = x, np.float32(0.1), zero, weight, scales, np.full(4, zero), np.float32(500), zero
    nodes.add("QLinearConv", *operands, nodes.integers(4, np.int16).astype(np.int32), **window)
    x, weight = nodes.integers((1, 32, 9, 9), np.uint8), nodes.integers((32, 32, 3, 3), np.uint8)
    nodes.add("ConvInteger", x, weight)  # of a size that, in floats, suits Winograd's algorithm


def pools(nodes):
    for ceil_mode, dilation in product([0, 1], [1, 2]):
        window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1]}
        window |= {"ceil_mode": ceil_mode, "dilations": [dilation, 1]}
        nodes.add("LpPool", (2, 3, 8, 7), p=3, **window)
        for flag in [0, 1]:
            nodes.add("MaxPool", (2, 3, 8, 7), outputs=2, storage_order=flag, **window)
            nodes.add("AveragePool", (2, 3, 8, 7), count_include_pad=flag, **window)
    nodes.add("GlobalLpPool", (2, 3, 4, 5), p=3)
    image, block = np.array([5, 6]), np.array([2, 3])
    nodes.add("Col2Im", (2, 18, 12), image, block, strides=[2, 1], pads=[1, 0, 0, 0])


def normalizations(nodes):
    nodes.add("BatchNormalization", (5, 3), (3,), (3,), (3,), floats(1, 2, 3))
    nodes.add("InstanceNormalization", (2, 3, 9), (3,), (3,))
    nodes.add("GroupNormalization", (2, 6, 3, 4), (6,), (6,), num_groups=2)
    nodes.add("LayerNormalization", (2, 3, 4), (3, 4), outputs=3, axis=1)
    nodes.add("LayerNormalization", (2, 3, 4), (3, 4), (3, 4))
    nodes.add("LRN", (2, 7, 3, 3), size=5, alpha=0.5)
    for order in [1, 2]:
        nodes.add("LpNormalization", floats([0, 0], [-3, 4]), p=order)


def resizes(nodes):
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    modes = [{"mode": "linear"}, {"mode": "cubic"}, {"mode": "cubic", "exclude_outside": 1}]
    modes += [{"nearest_mode": mode} for mode in ["round_prefer_floor", "round_prefer_ceil"]]
    modes += [{"nearest_mode": mode} for mode in ["floor", "ceil"]]
    for transform, mode in product(transforms, modes):
        settings = {"coordinate_transformation_mode": transform, **mode}
        nodes.add("Resize", (2, 3, 6, 8), None, floats(1, 1, 2, 0.5), **settings)
        for sizes in [[2, 3, 13, 5], [2, 3, 1, 20]]:
            nodes.add("Resize", (2, 3, 6, 8), None, None, np.array(sizes), **settings)
    nodes.add("Resize", (1, 2, 9, 10), None, floats(1, 1, 0.7, 1.3), mode="linear")
    for mode in ["linear", "cubic"]:
        settings = {"mode": mode, "antialias": 1, "exclude_outside": 1}
        nodes.add("Resize", (1, 2, 20, 9), None, None, np.array([1, 2, 6, 12]), **settings)


def samplers(nodes):
    grid = nodes.random.uniform(-2.5, 2.5, (2, 4, 6, 2)).astype(np.float32)
    for mode, padding, align in product(
        ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1]
    ):
        settings = {"mode": mode, "padding_mode": padding, "align_corners": align}
        nodes.add("GridSample", (2, 3, 5, 4), grid, **settings)
    boxes = floats([0, 0, 9, 9], [-6, 2.5, 30, 7], [4, 4, 4, 4], [3.2, 1.1, 3.9, 15])
    for mode, transform, ratio in product(
        ["avg", "max"], ["half_pixel", "output_half_pixel"], [0, 2]
    ):
        nodes.add(
            "RoiAlign",
            *[(2, 3, 8, 9), boxes, np.array([1, 0, 1, 0])],
            **{"mode": mode, "coordinate_transformation_mode": transform, "sampling_ratio": ratio},
            **{"output_height": 2, "output_width": 3, "spatial_scale": 0.5},
        )


def recurrent_cells(nodes):
    def add(op, direction="forward", lengths=None, **attributes):
        count = 2 if direction == "bidirectional" else 1
        rows = 4 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
        inputs = [(5, 3, 2), (count, rows, 2), (count, rows, 4), (count, 2 * rows), lengths]
        inputs += [(count, 3, 4)] + [(count, 3, 4), (count, 12)] * (op == "LSTM")
        outputs = 3 if op == "LSTM" else 2
        nodes.add(op, *inputs, outputs=outputs, hidden_size=4, direction=direction, **attributes)

    for direction, lengths in product(
        ["forward", "reverse", "bidirectional"], [None, np.array([2, 5, 0], np.int32)]
    ):
        for op in ["RNN", "GRU", "LSTM"]:
            add(op, direction, lengths)
        add("GRU", direction, lengths, linear_before_reset=1)
    for op in ["RNN", "GRU", "LSTM"]:
        add(op, clip=0.4)
    add("LSTM", input_forget=1)
    add(
        "LSTM",
        "bidirectional",
        activations=["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "LeakyRelu", "Affine"],
        activation_alpha=[0.3, 0.9, 0.1, 0.7],
        activation_beta=[0.4, 1.2, 0.2],
    )


def transforms(nodes):
    for length, inverse in product([1, 6, 8, 11], [0, 1]):
        nodes.add("DFT", (2, 8, 3, 2), np.array(length), np.array(1), inverse=inverse)
    nodes.add("DFT", (2, 7, 1), onesided=1)
    nodes.add("STFT", (2, 50, 1), np.array(7), (12,))
    sizes = np.array(20), np.array(400), np.array(16000)
    nodes.add("MelWeightMatrix", *sizes, np.float32(20), np.float32(7600))


@pytest.mark.parametrize(
    "family",
    [
        convolutions,
        products,
        integer_products,
        pools,
        normalizations,
        resizes,
        samplers,
        recurrent_cells,
        transforms,
    ],
)
def test_agrees_with_onnx_runtime(family, wring, tmp_path):
    nodes = Nodes()
    family(nodes)
    expected = nodes.save(tmp_path, opset=21)
    wring("predict", "model.onnx", "in.npz", "out.npz")
    actual = np.load(tmp_path / "out.npz")

    def agrees(name):
        ours, theirs = actual[name], expected[name]
        tolerance = 2e-5 if theirs.dtype == np.float32 else 0
        same_type = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        return same_type and np.allclose(ours, theirs, rtol=0, atol=tolerance)

    wrong = [helper.printable_node(n) for n in nodes.nodes if not all(map(agrees, n.output))]
    assert not wrong, "\n".join(wrong)
