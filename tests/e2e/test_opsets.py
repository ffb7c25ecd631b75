"""Converting a model between opsets must not change what ONNX Runtime computes for it."""

import numpy as np
import onnx
import onnxruntime
import pytest

# Exact in float16 too, since ONNX Runtime drops casts to it.
X = np.float32(np.float16(np.random.default_rng(0).standard_normal((2, 4, 5, 6))))
GROW = "s = Constant<value = float[4] {1, 1, 1.7, 2.5}>()"
SHRINK = "s = Constant<value = float[4] {1, 1, 0.7, 0.6}>()"
MIXED = "s = Constant<value = float[4] {1, 1, 1.7, 0.6}>()"
HALF = "h = Cast<to = 10>(x)"


def in_branch(nodes):
    """Runs nodes, which make `y` from the outer `x`, in both branches of an If."""
    return f"""c = Constant<value = bool {{1}}>()
        y = If(c) <then_branch = a () => (float[?, ?, ?, ?] y) {{ {nodes} }},
                   else_branch = b () => (float[?, ?, ?, ?] y) {{ {nodes} }}>"""


ATTRIBUTES_THAT_BECAME_INPUTS = """
    a = Clip<max = 0.5>(x)
    b = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(a)
    d = Slice<starts = [1], ends = [4], axes = [1]>(b)
    e, f = Split<axis = 1, split = [1, 2]>(d)
    g = Squeeze<axes = [1]>(e)
    h = Unsqueeze<axes = [1]>(g)
    i = Dropout<ratio = 0.3>(f)
    j = ReduceSum<axes = [1]>(i)
    y = Add(h, j)"""

OLD = {
    "upsample-7": (7, 'y = Upsample<mode = "linear", scales = [1.0, 1.0, 2.0, 2.0]>(x)'),
    "upsample-linear": (9, GROW + 'y = Upsample<mode = "linear">(x, s)'),
    "upsample-nearest": (9, GROW + "y = Upsample(x, s)"),
    "resize-linear": (10, MIXED + 'y = Resize<mode = "linear">(x, s)'),
    "resize-nearest-grow": (10, GROW + "y = Resize(x, s)"),
    "resize-nearest-shrink": (10, SHRINK + "y = Resize(x, s)"),
    "resize-nearest-mixed": (10, MIXED + "y = Resize(x, s)"),
    "resize-computed-scales": (10, MIXED + "t = Abs(s) y = Resize(x, t)"),
    "resize-11": (11, MIXED + "r = Constant<value = float[0] {}>() y = Resize(x, r, s)"),
    "hardmax": (11, "y = Hardmax(x)"),
    "hardmax-last": (11, "y = Hardmax<axis = 3>(x)"),
    "softmax": (11, "y = Softmax(x)"),
    "log-softmax": (11, "y = LogSoftmax<axis = -2>(x)"),
    "softmax-in-branch": (9, in_branch("y = Softmax<axis = 2>(x)")),
    "attributes": (9, ATTRIBUTES_THAT_BECAME_INPUTS),
    "attributes-in-branch": (9, in_branch(ATTRIBUTES_THAT_BECAME_INPUTS)),
    "clip-half": (10, HALF + "c = Clip<min = -0.5, max = 0.5>(h) y = Cast<to = 1>(c)"),
    "pad-double": (
        10,
        """d = Cast<to = 11>(x)
        p = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 3.0>(d)
        y = Cast<to = 1>(p)""",
    ),
    "top-k-scatter": (9, "v, i = TopK<k = 2>(x) n = Neg(v) y = Scatter<axis = 3>(x, i, n)"),
    "scan": (
        9,
        """zero = ReduceSum<axes = [0], keepdims = 0>(x)
        last, y = Scan<num_scan_inputs = 1, body = b (float[4, 5, 6] sum, float[4, 5, 6] row)
            => (float[4, 5, 6] next, float[4, 5, 6] out) {
            next = Add(sum, row)
            out = Clip<min = 0.0>(next)
        }>(zero, x)""",
    ),
}

BEFORE_INT4 = {
    "reductions": (
        13,
        """a = ReduceMean<axes = [2]>(x)
        b = ReduceMax(x)
        c = ReduceL2<axes = [-1, 1]>(x)
        y = Sum(a, b, c)""",
    ),
    "reduction-in-branch": (13, in_branch("y = ReduceMin<axes = [1]>(x)")),
    "split": (13, "a, b = Split<axis = 1>(x) y = Sub(a, b)"),
    "group-normalization": (
        18,
        """s = Constant<value = float[2] {2, 3}>()
        y = GroupNormalization<num_groups = 2>(x, s, s)""",
    ),
    "roi-align": (
        13,
        """r = Constant<value = float[1, 4] {0.5, 1, 4, 3.5}>()
        i = Constant<value = int64[1] {1}>()
        y = RoiAlign<output_height = 2, output_width = 2>(x, r, i)""",
    ),
    "grid-sample": (
        16,
        """g = Constant<value = float[2, 1, 1, 2] {0.3, -0.2, 0.9, 0.1}>()
        y = GridSample<mode = "bilinear">(x, g)""",
    ),
    "dft": (17, "r = ReduceMean<axes = [3]>(x) y = DFT(r)"),
}


def run_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def predict(wring, path, inputs):
    np.savez(path.parent / "in.npz", **inputs)
    wring("predict", path, "in.npz", "out.npz")
    return np.load(path.parent / "out.npz")


@pytest.mark.parametrize("case", OLD)
def test_an_old_operator_keeps_its_meaning(wring, write_model, case):
    opset, nodes = OLD[case]
    text = f"g (float[N, 4, 5, 6] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"
    path = write_model(text, opset=opset)
    (expected,) = run_onnxruntime(path, {"x": X})
    np.testing.assert_allclose(predict(wring, path, {"x": X})["y"], expected, atol=1e-5)


@pytest.mark.parametrize("case", BEFORE_INT4)
def test_raising_the_opset_for_int4_keeps_the_rest(wring, write_model, write_recipe, case):
    opset, nodes = BEFORE_INT4[case]
    text = f"""g (float[2, 4, 5, 6] x, float[2, 8] v) => (float[?, ?, ?, ?] y, float[2, 8] z) {{
        {nodes} z = MatMul(v, w) }}"""
    path = write_model(text, {"w": (8, 8)}, opset=opset)
    inputs = {"x": X, "v": X.reshape(2, -1)[:, :8].copy()}
    np.savez(path.parent / "data.npz", **inputs)
    recipe = {
        "model": path,
        "output": "out",
        "data": {"calibration": {"path": "data.npz", "batch_size": 2}},
        "steps": [{"quantize": {"weight_bits": 4, "ops": ["MatMul"]}}],
    }
    wring("run", write_recipe(recipe))
    written = path.parent / "out" / "model.onnx"
    onnx.checker.check_model(written, full_check=True)
    assert [entry.version for entry in onnx.load(written).opset_import] == [21]
    expected = run_onnxruntime(path, inputs)[0]
    np.testing.assert_allclose(run_onnxruntime(written, inputs)[0], expected, atol=1e-5)


def test_local_functions_are_inlined_before_converting(wring, tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 11, "local": 1]>
        g (float[N, 4, 5, 6] x) => (float[N, 4, 5, 6] y) {
            a = local.Outer(x)
            y = local.Inner<slope = 0.5>(a)
        }
        <domain: "local", opset_import: ["": 11, "local": 1]>
        Outer (p) => (q) { r = local.Inner(p) s = Softmax(r) q = Sub(r, s) }
        <domain: "local", opset_import: ["": 11]>
        Inner <slope: float = 0.25> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    )
    path = tmp_path / "model.onnx"
    onnx.save(model, path)
    (expected,) = run_onnxruntime(path, {"x": X})
    np.testing.assert_allclose(predict(wring, path, {"x": X})["y"], expected, atol=1e-5)
