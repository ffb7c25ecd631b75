"""A layer as wide as a vocabulary, which is solved, written and run in pieces."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from quantized import normal, sqnr
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught
from solved import correlated

INPUTS, OUTPUTS, BLOCK = 72, 8300, 32
WEIGHT = normal(INPUTS, OUTPUTS)


@pytest.fixture
def recipe_of(tmp_path, write_model):
    """recipe_of(rounding, bits, dtype) for one such layer, between float32 inputs and outputs."""

    def write(rounding, bits=4, dtype=np.float32):
        code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model = write_model(
            f"""m (float[N, {INPUTS}] x) => (float[N, {OUTPUTS}] y) {{
                a = Cast<to = {code}>(x) b = MatMul(a, w) y = Cast<to = 1>(b)
            }}""",
            {"w": WEIGHT.astype(dtype)},
        )
        np.savez(tmp_path / "data.npz", x=correlated(256, INPUTS))
        return {
            "model": model,
            "output": "out",
            "threads": 1,
            "data": {"calibration": {"path": "data.npz", "batch_size": 128}},
            "steps": [{"quantize_weights": {"bits": bits, "block": BLOCK, "rounding": rounding}}],
        }

    return write


def written_weight(path):
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    (node,) = (node for node in model.graph.node if node.op_type == "DequantizeLinear")
    codes, *grids = (constants[name].astype(np.float32) for name in node.input)
    scale, *zero = (each.repeat(BLOCK, 0)[:INPUTS] for each in grids)
    return (codes - sum(zero)) * scale


@pytest.mark.parametrize(
    ("rounding", "bits", "dtype"),
    [
        ("nearest", 4, np.float32),
        ("gptq", 4, np.float32),
        ("gptq", 4, ml_dtypes.bfloat16),
        ("nearest", 8, ml_dtypes.bfloat16),
    ],
)
def test_every_output_is_written_and_run_as_numpy_has_it(
    tmp_path, wring, write_recipe, recipe_of, rounding, bits, dtype
):
    wring("run", write_recipe(recipe_of(rounding, bits, dtype)))
    x = np.load(tmp_path / "data.npz")["x"]
    exact, rounded = x @ WEIGHT, x @ written_weight(tmp_path / "out/model.onnx")
    noise = np.square(rounded - exact).sum(0) / np.square(exact).sum(0).mean()
    assert noise.max() < 0.1 and sqnr(exact, rounded) > 6 * bits - 8
    wring("predict", "out/model.onnx", "data.npz", "y.npz")
    least = 100 if dtype == np.float32 else 40
    assert sqnr(rounded, np.load(tmp_path / "y.npz")["y"]) > least


def test_checkpoints_in_a_step_hold_codes(tmp_path, wring, write_recipe, recipe_of):
    catching = {"metrics": [KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}
    wring("run", write_recipe(recipe_of("gptq") | catching))
    sizes = [path.stat().st_size for path in Caught.after_run(tmp_path).kept.glob("progress-*")]
    assert WEIGHT.size < max(sizes) < WEIGHT.nbytes / 2
