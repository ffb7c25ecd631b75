"""Activations that are ranged at inference time, against ONNX Runtime."""

import numpy as np
import pytest
from quantized import normal, run_model, sqnr

DYNAMIC = {"activations": "dynamic"}


@pytest.fixture
def dynamic(quantize, tmp_path):
    """As `quantize`, but with no calibration data."""

    def run(model, inputs, options=None, **recipe):
        np.savez(tmp_path / "eval.npz", **inputs)
        data = {"eval": {"path": tmp_path / "eval.npz", "batch_size": 64}}
        return quantize(model, inputs, DYNAMIC | (options or {}), data=data, **recipe)

    return run


@pytest.fixture
def products(write_model):
    model = write_model(
        """products (float[N, 6, 16] x) => (float[N, 10] y) {
            [query] q = MatMul(x, w1)
            [key] k = MatMul(x, w2)
            m = Mul(q, k)
            [dense] d = MatMul(m, w3)
            e = Add(d, b3)
            f = Flatten(e)
            [head] y = Gemm<transB = 1>(f, w4, b4)
        }""",
        {"w1": (16, 32), "w2": (16, 32), "w3": (32, 8), "b3": (8,), "w4": (10, 48), "b4": (10,)},
    )
    return model, {"x": normal(8, 6, 16)}


@pytest.mark.parametrize(
    "target, options, least",
    [
        ("onnxruntime", {}, 28),
        ("onnxruntime", {"per_channel": False}, 25),
        ("onnxruntime-vnni", {"weight_bits": 4}, 10),
    ],
)
def test_products_fuse_and_are_measured_as_written(dynamic, products, target, options, least):
    result = dynamic(*products, options, target=target)
    assert result.count("DynamicQuantizeMatMul") == 2
    assert result.count("MatMulIntegerToFloat") == 2  # query and key share their quantizer
    assert result.count("MatMul", "Gemm", "MatMulInteger", "Cast", "Add") == 0
    assert result.sqnr() > least
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.1)
    assert "dynamic" in result.layers["head"]["detail"]


def test_the_range_follows_each_input(dynamic, products):
    result = dynamic(*products)
    assert result.sqnr({"x": products[1]["x"] * 1000}) > 28


def test_convolutions_run_in_integers(dynamic, resnet, wring, tmp_path):
    result = dynamic(*resnet)
    assert (result.count("ConvInteger"), result.float_convolutions) == (5, 0)
    assert result.sqnr() > 28
    wring("predict", result.path, "eval.npz", "y.npz")
    assert sqnr(run_model(result.path, resnet[1])[0], np.load(tmp_path / "y.npz")["y"]) > 50


def test_every_form_of_gemm_and_a_branch(dynamic, write_model):
    model = write_model(
        """g (float[N, 8] x) => (float[N, 4] y) {
            t = Transpose(x)
            u = Tanh(t)
            [left] l = MatMul(w0, u)
            [gemm] h = Gemm<transA = 1, alpha = -0.5, beta = 2.0>(l, w1, b1)
            top = ReduceMax<keepdims = 0>(x)
            is_small = Less(top, limit)
            y = If(is_small) <
                then_branch = t () => (float[N, 4] a) { [small] a = MatMul(h, w2) },
                else_branch = e () => (float[N, 4] b) { [large] b = Gemm<transB = 1>(h, w2) }
            >
        }""",
        {"w0": (8, 8), "w1": (8, 4), "b1": (1, 4), "w2": (4, 4), "limit": np.array(5, np.float32)},
    )
    x = normal(16, 8)
    result = dynamic(model, {"x": x})
    assert len(result.of_type("MatMulInteger")) == 3
    assert "second operand" in result.layers["left"]["detail"]
    assert min(result.sqnr({"x": x}), result.sqnr({"x": x * 10})) > 28


@pytest.mark.parametrize(
    "options, recipe, words",
    [
        (DYNAMIC, {"target": "openvino"}, "openvino cannot range activations"),
        (DYNAMIC, {"target": "tensorrt"}, "tensorrt cannot range activations"),
        (DYNAMIC | {"calibrator": "kl"}, {}, "calibrator: this does not go with"),
        (DYNAMIC | {"activation_bits": 4}, {}, "activation_bits: this does not go with"),
        (DYNAMIC | {"full": True}, {}, "full: this does not go with"),
        (DYNAMIC | {"scales": {"x": 0.1}}, {}, "'x' is not among the tensors"),
        ({"activation_bits": 4, "overrides": [DYNAMIC | {"match": "head"}]}, {}, "have 8 bits"),
    ],
)
def test_what_does_not_go_with_it_is_refused(quantize, products, options, recipe, words):
    assert words in quantize(*products, options, status=2, **recipe)


def test_the_filled_in_recipe_gives_the_same_model(dynamic, products, wring, tmp_path):
    result = dynamic(*products)
    wring("run", result.path.with_name("recipe.yaml"), "--output", "again")
    assert (tmp_path / "again" / "model.onnx").read_bytes() == result.path.read_bytes()
