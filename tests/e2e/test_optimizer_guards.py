"""Graphs that ONNX Runtime's optimizer would leave float, or fail on, if written plainly."""

import numpy as np
import pytest
from quantized import normal, run_model

NUMBERS = {name: np.array(value, np.float32) for name, value in {"low": 0.25, "high": 2}.items()}


@pytest.mark.parametrize(
    ("shape", "body", "products"),
    [
        ("4, 5, 8", "a = MatMul(x, w)\n y = Add(a, b)", 1),
        ("N, 8", "a = MatMul(x, w)\n y = Add(a, x)", 1),
        ("N, 8", "y = Gemm(x, w, x)", 1),
        ("N, 8", "a = Gemm(x, w, b)\n r = Relu(a)\n y = Softmax(r)", 1),
        ("N, 8", "a = Gemm(x, w, b)\n c = Gemm(a, w, b)\n y = Mul(a, c)", 2),
        ("N, 8", "a = Gemm(x, w)\n r = Relu(a)\n c = Gemm(r, w)\n y = Mul(a, c)", 2),
        ("N, 8", "a = Gemm(x, w, b)\n r = Clip(a, low, high)\n y = Gemm(r, w, b)", 2),
    ],
)
def test_a_product_fuses_whatever_reads_it(quantize, write_model, shape, body, products):
    text = f"g (float[{shape}] x) => (float[{shape}] y) {{ {body} }}"
    x = normal(64, 8) if "N" in shape else normal(4, 5, 8)
    result = quantize(
        write_model(text, {"w": (8, 8), "b": (8,)} | NUMBERS), {"x": x}, {"repair": False}
    )
    assert result.integer_products == products
    assert result.sqnr() > 30


def test_an_excluded_matmul_with_a_bias_stays_float(quantize, write_model):
    model = write_model(
        """g (float[2, 8, 8] x) => (float[2, 8, 8] y) {
            a = Conv(x, w)
            [kept] product = MatMul(a, v)
            biased = Add(product, b)
            y = Conv(biased, w)
        }""",
        {"w": (8, 8, 1), "v": (8, 8), "b": (8,)},
    )
    result = quantize(model, {"x": normal(2, 8, 8)}, {"exclude": "kept"})
    assert (result.count("QLinearConv"), result.integer_products) == (2, 0)


def test_a_convolution_fuses_across_a_clip_that_its_grid_exceeds(quantize, write_model):
    model = write_model(
        "g (float[N, 4, 8] x) => (float[N, 4, 8] y) { a = Conv(x, w)\n y = Clip(a, low, high) }",
        {"w": (4, 4, 1)} | NUMBERS,
    )
    result = quantize(model, {"x": normal(16, 4, 8)})
    assert (result.count("QLinearConv"), result.float_convolutions) == (1, 0)
    (y,) = run_model(result.path, result.inputs)
    assert y.min() == pytest.approx(0.25, abs=result.tensors["y"]["scale"] / 2)


@pytest.mark.parametrize("dilation", [1, 2])
def test_average_pooling_with_dilations(quantize, write_model, dilation):
    model = write_model(
        f"""g (float[N, 4, 8] x) => (float[N, 4, ?] y) {{
            a = Conv(x, w)
            [pool] p = AveragePool<kernel_shape = [3], dilations = [{dilation}]>(a)
            y = Conv(p, w)
        }}""",
        {"w": (4, 4, 1)},
        opset=19,
    )
    result = quantize(model, {"x": normal(16, 4, 8)}, {"full": True})
    assert (
        result.count("QLinearAveragePool") == result.layers["pool"]["compressed"] == (dilation == 1)
    )
    assert result.sqnr() > 30


def test_softmax_between_quantizers_stays_float(quantize, write_model):
    model = write_model(
        """g (float[N, 4, 8] x) => (float[N, 4, 8] y) {
            a = Conv(x, w)
            s = Softmax(a)
            y = Conv(s, w)
        }""",
        {"w": (4, 4, 1)},
    )
    result = quantize(model, {"x": normal(16, 4, 8)})
    assert (result.count("QLinearConv"), result.count("Softmax")) == (2, 1)


def test_a_branch_reads_a_rearranged_quantized_tensor(quantize, write_model):
    model = write_model(
        """g (float[N, 4, 8] x) => (float[N, 8, 4] y) {
            a = Conv(x, w)
            t = Transpose<perm = [0, 2, 1]>(a)
            top = ReduceMax<keepdims = 0>(x)
            is_small = Less(top, high)
            y = If(is_small) <
                then_branch = b () => (float[N, 8, 4] c) { c = Neg(t) },
                else_branch = b () => (float[N, 8, 4] d) { d = Abs(t) }
            >
        }""",
        {"w": (4, 4, 1)} | NUMBERS,
    )
    assert quantize(model, {"x": normal(16, 4, 8)}).sqnr() > 30


def test_signed_data_after_weights_runs(quantize, write_model):
    text = "g (float[N, 6, 3] x) => (float[N, 4, 3] y) { [layer] y = MatMul(w, x) }"
    result = quantize(write_model(text, {"w": (4, 6)}), {"x": normal(16, 6, 3)}, target="arm")
    assert run_model(result.path, result.inputs)[0].shape == (16, 4, 3)
    assert result.sqnr(optimize=False) > 30


@pytest.fixture
def wide_block(write_model):
    def write(rows):
        text = f"""g (float[{rows}, 5, 16] x) => (float[{rows}, 5, 128] y) {{
            [up] a = MatMul(x, w1)
            b = Add(b1, a)
            r = Relu(b)
            [across] c = MatMul(r, w2)
            y = Add(c, b2)
        }}"""
        return write_model(text, {"w1": (16, 128), "w2": (128, 128), "b1": (128,), "b2": (128,)})

    return write


@pytest.mark.parametrize("rows", ["N", "16"])
def test_a_wide_product_adds_its_bias_in_its_kernel(quantize, wide_block, rows):
    result = quantize(wide_block(rows), {"x": normal(16, 5, 16)})
    assert result.count("MatMulIntegerToFloat") == 2
    assert result.count("Add", "Sum", "Cast", "Mul") == 0
    assert all(node.domain == "" for node in result.nodes.values())
    assert result.sqnr() > 30
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.1)
    assert result.report["macs"]["compressed"] == 5 * 128 * (16 + 128)


def test_static_and_dynamic_layers_fuse_side_by_side(quantize, wide_block):
    steps = [
        {"quantize": {"exclude": "across"}},
        {"quantize": {"activations": "dynamic", "exclude": "up"}},
    ]
    result = quantize(wide_block("N"), {"x": normal(16, 5, 16)}, steps=steps)
    assert (result.count("MatMulIntegerToFloat"), result.count("DynamicQuantizeMatMul")) == (1, 1)
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.1)
