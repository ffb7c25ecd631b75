"""ONNX Runtime's operators on integer codes: run and kept, against ONNX Runtime itself."""

from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.quantization import quantize_dynamic
from quantized import normal
from test_fused_operators import DOMAIN, assert_agree, fused_nodes, save

F = np.float32


def codes(shape, dtype=np.uint8, seed=0):
    """Signed ones take seven bits, so that no product saturates in the runtime."""
    low, high = (0, 256) if dtype == np.uint8 else (-64, 64)
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def scales(*shape):
    return np.random.default_rng(1).uniform(0.002, 0.004, shape).astype(F)


def integer_products(add):
    for dtype, grid in product([np.uint8, np.int8], [(), (1,), (5,)]):
        weights, scale, zero = codes((8, 5), dtype), scales(*grid), codes(grid, dtype, 1)
        left, left_zero = codes((2, 3, 8), seed=2), np.uint8(120)
        add("DynamicQuantizeMatMul", (2, 3, 8), weights, scale)
        add("DynamicQuantizeMatMul", (8,), weights, scale, zero, (5,))
        add("MatMulIntegerToFloat", left, weights, F(0.02), scale)
        add("MatMulIntegerToFloat", left, weights, scales(1), scale, left_zero, zero, (5,))
        bias = np.arange(5, dtype=np.int32) * 900
        add("QGemm", left[0], F(0.02), left_zero, weights, scale, zero)
        flags = {"transA": 1, "transB": 1, "alpha": 0.5}
        add("QGemm", left[0].T, F(0.02), left_zero, weights.T, scale, zero, bias, **flags)
    add("MatMulIntegerToFloat", left, codes((2, 8, 5)), F(0.02), scales(2, 1, 5))


def packed_products(add):
    for bits, depth in product([2, 4, 8], [32, 40]):
        blocks = -(-depth // 16)
        sizes = {"K": depth, "N": 5, "bits": bits, "block_size": 16}
        given = [(2, 3, depth), codes((5, blocks, 2 * bits)), scales(5, blocks)]
        add("MatMulNBits", *given, **sizes)
        add("MatMulNBits", *given, codes((5, -(-blocks * bits // 8)), seed=1), None, (5,), **sizes)
        if bits == 4:
            add("MatMulNBits", *given, (5, blocks), accuracy_level=1, **sizes)
            add("MatMulNBits", *given[:2], given[2].ravel(), **sizes)


def rounded_results(add):
    for dtype in (np.uint8, np.int8):
        x = [codes((2, 3, 6, 6), dtype), F(0.031), dtype(20)]
        other = [codes((3, 1, 6), dtype, 1), F(0.017), dtype(9)]
        grid, fine = [F(0.043), dtype(30)], [F(1 / 256), dtype(np.iinfo(dtype).min)]
        for op in ("QLinearAdd", "QLinearMul"):
            add(op, *x, *other, *grid)
            add(op, *x, *other, grid[0])
        add("QLinearSigmoid", *x, *fine)
        add("QLinearLeakyRelu", *x, *grid, alpha=0.2)
        add("QLinearSoftmax", *x, *fine, axis=1, opset=13)
        add("QLinearSoftmax", *x, *fine, axis=-1, opset=11)
        add("QLinearGlobalAveragePool", *x, *grid, channels_last=0)
        add("QLinearAveragePool", *x, *grid, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
        add("QLinearConcat", *grid, *x, codes((2, 1, 6, 6), dtype), *other[1:], axis=1)
        weights = [codes((6, 5), np.int8), scales(5), np.zeros(5, np.int8)]
        add("QGemm", x[0][0, 0], *x[1:], *weights, None, *grid)


def predict(wring, folder, family, are_constants):
    nodes = fused_nodes(family)
    firsts = {node.input[0] for node in nodes.nodes}
    constants = [name for name in nodes.inputs if are_constants and name not in firsts]
    inputs, expected = save(nodes, folder / "model.onnx", 13, constants)
    np.savez(folder / "in.npz", **inputs)
    wring("predict", "model.onnx", "in.npz", "out.npz")
    return nodes, expected, np.load(folder / "out.npz")


@pytest.mark.parametrize("are_constants", [False, True])
@pytest.mark.parametrize("family", [integer_products, packed_products])
def test_products_are_the_runtimes(wring, tmp_path, family, are_constants):
    assert_agree(*predict(wring, tmp_path, family, are_constants))


@pytest.mark.parametrize("are_constants", [False, True])
def test_codes_are_the_runtimes_but_for_near_ties(wring, tmp_path, are_constants):
    nodes, expected, actual = predict(wring, tmp_path, rounded_results, are_constants)
    for node, (name, y) in zip(nodes.nodes, expected.items(), strict=True):
        assert (actual[name].shape, actual[name].dtype) == (y.shape, y.dtype), node
        errors = np.abs(actual[name].astype(int) - y)
        assert errors.max() <= 1 and errors.mean() < 0.05, node


PACKED = "MatMulNBits<K = 16, N = 4, block_size = 16"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (PACKED + '>(x, q, s, "", q)', "g_idx"),
        (PACKED + ", bits = 3>(x, q, s)", "'bits'"),
        (PACKED + ", weight_prepacked = 1>(x, q, s)", "'weight_prepacked'"),
        ("DynamicQuantizeMatMul<novel = 1>(x, q, s)", "'novel'"),
        ("MatMulIntegerToFloat(q, q, s, s, q, q, s, s)", "input 7"),
        ('QGemm(q, s, q, q, s, q, "", s)', "input 8"),
        ("QLinearGlobalAveragePool<channels_last = 1>(q, s, q, s, q)", "'channels_last'"),
        ("QLinearSoftmax<opset = 11, axis = 1>(q, s, q, s, q)", "'axis'"),
    ],
)
def test_what_is_not_honoured_is_refused(wring, write_model, tmp_path, node, words):
    text = f"g (float[1, 16] x) => (float[1, 4] y) {{ y = com.microsoft.{node} }}"
    write_model(text, {"q": codes((4, 1, 8)), "s": (4,)})
    np.savez(tmp_path / "in.npz", x=normal(1, 16))
    assert words in wring("predict", "model.onnx", "in.npz", "out.npz", status=2).stderr


GIVEN = {
    "DynamicQuantizeMatMul": "[given] a = com.microsoft.DynamicQuantizeMatMul(x, codes, step)",
    "MatMulIntegerToFloat": """q, s, z = DynamicQuantizeLinear(x)
        [given] a = com.microsoft.MatMulIntegerToFloat(q, codes, s, step, z)""",
    "MatMulNBits": """[given] a = com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4,
        block_size = 32>(x, packed, steps)""",
    "QGemm": """q = QuantizeLinear(x, coarse, middle)
        [given] g = com.microsoft.QGemm(q, coarse, middle, codes, step, zero, "", coarse, middle)
        sum = com.microsoft.QLinearAdd(g, coarse, middle, q, coarse, middle, coarse, middle)
        a = DequantizeLinear(sum, coarse, middle)""",
}


@pytest.mark.parametrize("step", ["quantize", "quantize_weights"])
@pytest.mark.parametrize("op", GIVEN)
def test_steps_keep_them_and_take_the_rest(quantize, write_model, op, step):
    weights = {"codes": codes((64, 64), np.int8), "step": F(0.004), "zero": np.int8(0)}
    weights |= {"packed": codes((64, 2, 16)), "steps": scales(64, 2) * 10}
    weights |= {"coarse": F(0.05), "middle": np.uint8(128), "v": (64, 256)}
    path = write_model(
        f"""m (float[N, 64] x) => (float[N, 256] y) {{
            {GIVEN[op]}
            b = Relu(a)
            [rest] y = MatMul(b, v)
        }}""",
        weights,
    )
    model = onnx.load(path)
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    onnx.save(model, path)

    result = quantize(path, {"x": normal(128, 64)}, steps=[{step: {}}], default_gate=True)
    given = next(node for node in model.graph.node if node.name == "given")
    kept = result.nodes["given"]
    assert (kept.op_type, kept.input) == (op, given.input)
    for name in set(given.input) & set(weights):
        np.testing.assert_array_equal(result.constants[name], weights[name], strict=True)
    assert result.codes("rest").dtype == np.int8
    assert result.sqnr({"x": normal(32, 64, seed=1)}) > 28
    assert result.report["macs"]["baseline"] == 64 * (64 + 256)


def test_a_model_from_the_runtimes_own_tools(quantize, write_model, tmp_path):
    model = write_model(
        """m (float[N, 64] x) => (float[N, 64] y) {
            [first] a = MatMul(x, u)
            b = Add(a, bias)
            c = Tanh(b)
            [rest] y = MatMul(c, v)
        }""",
        {"u": (64, 64), "bias": (64,), "v": (64, 64)},
    )
    quantize_dynamic(model, tmp_path / "part.onnx", nodes_to_exclude=["rest"], reduce_range=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(tmp_path / "part.onnx", options)

    result = quantize(tmp_path / "fused.onnx", {"x": normal(128, 64)})
    assert len(result.of_type("DynamicQuantizeMatMul")) == 1
    assert result.layers["rest"]["compressed"]
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=1)
