"""Paddle models that wring writes, read back and converted for ONNX Runtime."""

import json
import os
import resource
import signal
import subprocess

import numpy as np
import onnx
import pytest
from checkout import ROOT
from onnx import numpy_helper
from quantized import graphs, normal, run_model, sqnr
from writable_graphs import CASES, IMAGE, Case


def outputs_of(path, inputs):
    names = [output.name for output in onnx.load(path).graph.output]
    return dict(zip(names, run_model(path, inputs, optimize=False), strict=True))


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 1e-4, 1e-4, err_msg=name, strict=True)


@pytest.fixture
def converted(tmp_path, wring):
    """converted(case) writes inference.pdmodel, and gives inputs and the ONNX model's outputs."""

    def convert(case):
        inputs = CASES[case].save(tmp_path / "model.onnx")
        wring("convert", "model.onnx", "inference.pdmodel")
        return inputs, outputs_of(tmp_path / "model.onnx", inputs)

    return convert


@pytest.mark.parametrize("case", CASES)
def test_operators_come_back_the_same(tmp_path, wring, converted, case):
    inputs, expected = converted(case)
    wring("convert", "inference.pdmodel", "back.onnx")
    assert_same(outputs_of(tmp_path / "back.onnx", inputs), expected)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("k = ArgMax(x)  y = OneHot<axis = 1>(k, s5, i0_1)", "only a last axis"),
        ("k = ArgMax(x)  y = OneHot(k, s5, i1_0)", "values 0 and 1"),
        ('y = Resize<mode = "cubic", cubic_coeff_a = -0.5>(x, , , i2_4_9_9)', "cubic_coeff_a"),
    ],
)
def test_a_form_that_paddle_lacks_is_refused(tmp_path, wring, nodes, reason):
    Case(IMAGE, nodes).save(tmp_path / "model.onnx")
    assert reason in wring("convert", "model.onnx", "net", status=2).stderr


@pytest.mark.skipif("PADDLE2_PYTHON" not in os.environ, reason="PADDLE2_PYTHON is not set")
@pytest.mark.parametrize("case", CASES)
def test_operators_in_paddle_inference(tmp_path, converted, case):
    inputs, expected = converted(case)
    arrays = tmp_path / "arrays.npz"
    np.savez(arrays, **inputs)
    command = [os.environ["PADDLE2_PYTHON"], ROOT / "bench/harness/paddle_runtime.py"]
    subprocess.run([*command, "optimized", tmp_path / "inference.pdmodel", arrays], check=True)
    assert_same(dict(np.load(arrays)), expected)


@pytest.fixture
def compress(tmp_path, wring, write_recipe):
    """compress(model, inputs, steps, ranks=None, status=0, **recipe) runs into out/.

    It gives the report, or with another status than 0 the message.
    """

    def run(model, inputs, steps, ranks=None, status=0, **recipe):
        np.savez(tmp_path / "data.npz", **inputs)
        data = {"path": "data.npz", "batch_size": 8}
        keys = {"model": model, "output": "out", "format": "paddle", "threads": 1, "steps": steps}
        keys["data"] = {"calibration": data, "eval": data}
        result = wring(
            "run", write_recipe(keys | {"default_gate": False} | recipe), ranks=ranks, status=status
        )
        return result.stderr if status else json.loads((tmp_path / "out/report.json").read_text())

    return run


@pytest.fixture
def read_back(tmp_path, wring):
    def read():
        wring("convert", "out", "back.onnx")
        return tmp_path / "back.onnx"

    return read


@pytest.fixture
def encoder(write_model):
    model = write_model(
        """encoder (int64[N, 6] ids) => (float[N, 6, 8] y) {
            e = Gather(table, ids)
            n = LayerNormalization(e, gain, shift)
            [query] q = MatMul(n, w1)
            k = Transpose<perm = [0, 2, 1]>(n)
            [scores] s = MatMul(q, k)
            p = Softmax(s)
            [mix] m = MatMul(p, e)
            [up] u = MatMul(m, w2)
            r = Relu(u)
            [down] y = MatMul(r, w3)
        }""",
        {"table": (64, 40), "w1": (40, 40), "w2": (40, 48), "w3": (48, 8)}
        | {"gain": np.ones(40, np.float32), "shift": (40,)},
    )
    return model, {"ids": np.random.default_rng(0).integers(0, 64, (16, 6))}


@pytest.fixture
def gated(write_model):
    model = write_model(
        """gated (float[N, 4, 12] x) => (float[N, 6, 10] y) {
            m = ReduceMean<keepdims = 0>(x)
            up = Greater(m, zero)
            y = If(up) <
                then_branch = a () => (float[N, 6, 10] p) { p = Conv(x, w1) },
                else_branch = b () => (float[N, 6, 10] q) { q = Conv(x, w2) }>
        }""",
        {"w1": (6, 4, 3), "w2": (6, 4, 3), "zero": np.array(0, np.float32)},
    )
    return model, {"x": np.concatenate([normal(8, 4, 12) + 1, normal(8, 4, 12) - 1])}


@pytest.mark.parametrize(
    ("family", "steps", "least_db"),
    [
        ("resnet", [{"quantize": {}}], 30),
        ("resnet", [{"quantize": {"full": True, "per_channel": False}}], 25),
        ("resnet", [{"quantize": {"weight_bits": 4, "activation_bits": 5}}], 10),
        ("resnet", [{"prune": {"ratio": 0.25}}], 10),
        ("resnet", [{"prune": {"ratio": 0.25}}, "quantize", {"distill": {"iterations": 2}}], 10),
        ("resnet", [{"sparsify": {"ratio": 0.2}}], 10),
        ("gated", [{"quantize": {}}], 30),
        ("encoder", [{"quantize": {"attention": True}}], 20),
        ("encoder", [{"quantize_weights": {"bits": 4, "block": 16}}], 10),
        ("encoder", [{"quantize_embeddings": {"storage": "external"}}], 30),
        ("encoder", [{"quantize_embeddings": {"bits": 4}}], 10),
        ("encoder", [{"quantize_embeddings": {"bits": 16}}], 60),
        ("encoder", [{"quantize_embeddings": {"method": "log"}}], 20),
    ],
)
def test_the_report_describes_the_file(
    request, tmp_path, compress, read_back, family, steps, least_db
):
    model, inputs = request.getfixturevalue(family)
    report = compress(model, inputs, steps)
    files = [tmp_path / "out" / name for name in ("inference.pdmodel", "inference.pdiparams")]
    assert report["size_bytes"]["compressed"] == sum(file.stat().st_size for file in files)
    assert not (tmp_path / "out/model.onnx").exists()

    def outputs(path):
        ((name, array),) = inputs.items()
        batches = np.split(array, len(array) // 8)
        return np.concatenate([run_model(path, {name: b}, optimize=False)[0] for b in batches])

    measured = sqnr(outputs(model), outputs(read_back()))
    assert measured > least_db
    assert report["sqnr_db"] == pytest.approx(measured, abs=0.3)


@pytest.mark.parametrize(
    ("target", "highest", "pairs"),
    [("paddle", 127, 6), ("paddle-onednn", 63, 6), ("paddle-tensorrt", 127, 6)],
)
def test_targets_are_symmetric_with_float_biases(
    compress, read_back, resnet, target, highest, pairs
):
    compress(*resnet, ["quantize"], target=target)
    graph = onnx.load(read_back()).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    dequantizers = {n.output[0]: n for n in graph.node if n.op_type == "DequantizeLinear"}
    weights = [constants[n.input[0]] for n in dequantizers.values() if n.input[0] in constants]
    assert [(codes.dtype, np.abs(codes).max()) for codes in weights] == [(np.int8, highest)] * 6
    assert len(dequantizers) - len(weights) == pairs
    quantizes_skip = any(
        n.op_type == "Add" and set(n.input) & set(dequantizers) for n in graph.node
    )
    assert quantizes_skip == (target != "paddle")
    pool = "ReduceMean" if target == "paddle-onednn" else "GlobalAveragePool"
    assert [node.input[0] in dequantizers for node in graph.node if node.op_type == pool] == [False]


def test_for_onednn_the_file_rounds_where_paddles_passes_will(compress, read_back, write_model):
    model = write_model(
        """m (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) {
            a = Conv(x, w1)
            b = HardSwish(a)
            pooled = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(b)
            c = Conv(pooled, w2)
            gate = Sigmoid(c)
            y = Mul(b, gate)
        }""",
        {"w1": (8, 8, 1, 1), "w2": (8, 8, 1, 1)},
    )
    compress(model, {"x": normal(32, 8, 6, 6)}, ["quantize"], target="paddle-onednn")
    graph = onnx.load(read_back()).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node for node in graph.node}
    (pool,) = (node for node in graph.node if node.op_type == "AveragePool")
    (after,) = (node for node in graph.node if pool.output[0] in node.input)
    assert pool.input[0] in producers["y"].input
    assert constants[after.input[1]] == constants[producers[pool.input[0]].input[1]]


def uneven(*shape):
    """Weights whose channels differ in size along both ends, so that a wrong axis shows."""
    first = np.exp(normal(shape[0], *[1] * (len(shape) - 1), seed=1) / 2)
    return normal(*shape) * first * np.exp(normal(shape[-1], seed=2) / 2)


TWICE = "a = {0}(x, w)  b = Tanh(x)  c = {0}(b, w)  y = Add(a, c)"
# The input's shape, the nodes, the weights' shape, and the targets whose passes can fold those.
AWKWARD_WEIGHTS = {
    "conv2d": ((4, 5, 5), "y = Conv(x, w)", (6, 4, 3, 3), ["tensorrt", "onednn"]),
    "conv1d": ((4, 5), "y = Conv(x, w)", (6, 4, 3), ["tensorrt", "onednn"]),
    "oblong": ((16,), "y = Gemm<transB = 1>(x, w)", (12, 16), ["tensorrt", "onednn"]),
    "square": ((16,), "y = MatMul(x, w)", (16, 16), ["tensorrt"]),
    "conv3d": ((4, 5, 5, 5), "y = Conv(x, w)", (6, 4, 3, 3, 3), []),
    "weights first": ((12, 5), "y = MatMul(w, x)", (7, 12), []),
    "shared matrix": ((16,), TWICE.format("Gemm<transB = 1>"), (12, 16), []),
    "shared filter": ((4, 6), TWICE.format("Conv"), (6, 4, 3), []),
}
# Paddle's builds for CPUs have the pass that prepares the weights for TensorRT.
WITH_PASSES = """
import sys, numpy
from paddle import inference
config = inference.Config("out/inference.pdmodel", "out/inference.pdiparams")
if sys.argv[1] == "tensorrt":
    config.pass_builder().insert_pass(0, "trt_delete_weight_dequant_linear_op_pass")
else:
    config.enable_mkldnn()
    config.enable_mkldnn_int8({"conv2d"})  # its integer fc saturates without VNNI
predictor = inference.create_predictor(config)
predictor.get_input_handle("x").copy_from_cpu(numpy.load("data.npz")["x"])
predictor.run()
numpy.save("y.npy", predictor.get_output_handle("y").copy_to_cpu())
"""


@pytest.fixture(params=AWKWARD_WEIGHTS)
def awkward(request, write_model):
    sample, nodes, weights, folding = AWKWARD_WEIGHTS[request.param]
    axes = [", ".join(map(str, sample)), ", ".join("?" * len(sample))]
    text = f"g (float[N, {axes[0]}] x) => (float[N, {axes[1]}] y) {{ {nodes} }}"
    return write_model(text, {"w": uneven(*weights)}), {"x": normal(8, *sample)}, folding


@pytest.mark.parametrize("engine", ["tensorrt", "onednn"])
def test_paddles_passes_meet_only_weights_that_they_can_fold(compress, read_back, awkward, engine):
    model, inputs, folding = awkward
    report = compress(model, inputs, ["quantize"], target=f"paddle-{engine}")
    graph = onnx.load(read_back()).graph
    stored = {tensor.name for tensor in graph.initializer}
    folded = [n for n in graph.node if n.op_type == "DequantizeLinear" and n.input[0] in stored]
    assert len(folded) == (engine in folding)
    (expected,), (actual,) = (run_model(path, inputs, False) for path in (model, read_back()))
    assert 30 < sqnr(expected, actual) == pytest.approx(report["sqnr_db"], abs=0.3)


@pytest.mark.skipif("PADDLE2_PYTHON" not in os.environ, reason="PADDLE2_PYTHON is not set")
@pytest.mark.parametrize("engine", ["tensorrt", "onednn"])
def test_weights_come_through_paddles_passes(tmp_path, compress, awkward, engine):
    model, inputs, _ = awkward
    compress(model, inputs, ["quantize"], target=f"paddle-{engine}")
    command = [os.environ["PADDLE2_PYTHON"], "-c", WITH_PASSES, engine]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert sqnr(run_model(model, inputs)[0], np.load(tmp_path / "y.npy")) > 25


def test_layers_may_share_weights_of_four_bits(compress, read_back, write_model):
    text = f"g (float[N, 64] x) => (float[N, 8] y) {{ {TWICE.format('MatMul')} }}"
    model, inputs = write_model(text, {"w": (64, 8)}), {"x": normal(8, 64)}
    report = compress(model, inputs, [{"quantize_weights": {"bits": 4}}])
    (expected,), (actual,) = (run_model(path, inputs, False) for path in (model, read_back()))
    assert 15 < sqnr(expected, actual) == pytest.approx(report["sqnr_db"], abs=0.1)


def test_both_branches_are_quantized(compress, read_back, gated):
    compress(*gated, ["quantize"])
    for graph in graphs(onnx.load(read_back()).graph):
        kinds = [node.op_type for node in graph.node]
        assert "Conv" not in kinds or "DequantizeLinear" in kinds


def test_the_bytes_do_not_depend_on_the_ranks(tmp_path, compress, resnet):
    written = []
    for ranks in (None, 2):
        compress(*resnet, ["quantize"], ranks=ranks)
        written.append([path.read_bytes() for path in sorted(tmp_path.glob("out/inference.*"))])
    assert len(written[0]) == 2 and written[0] == written[1]


def test_the_format_follows_the_input(tmp_path, wring, compress, resnet):
    model, inputs = resnet
    wring("convert", model, "float/")
    assert compress("float", inputs, ["quantize"], format=None)["target"] == "paddle"
    assert (tmp_path / "out/inference.pdmodel").exists()
    assert compress("float", inputs, ["quantize"], format="onnx")["target"] == "onnxruntime"
    assert [path.name for path in tmp_path.glob("out/*model*")] == ["model.onnx"]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"output_files": "net.pdmodel"}, ["net.pdmodel", "net.pdiparams"]),
        ({"output_files": "__model__"}, ["__model__", "__params__"]),
        ({"output_files": {"model": "model", "params": "params"}}, ["model", "params"]),
        ({"output_files": "net.onnx", "format": "onnx"}, ["net.onnx"]),
    ],
)
def test_file_names_can_be_chosen(tmp_path, compress, resnet, keys, names):
    report = compress(*resnet, ["quantize"], **keys)
    sizes = [(tmp_path / "out" / name).stat().st_size for name in names]
    assert report["size_bytes"]["compressed"] == sum(sizes)
    assert report["sqnr_db"] > 30
    assert "holds a compressed model" in compress(*resnet, [], status=2)


@pytest.mark.parametrize(
    ("steps", "keys", "reason"),
    [
        ([{"quantize": {"activations": "asymmetric"}}], {}, "zero points"),
        ([{"quantize": {"activations": "dynamic"}}], {}, "cannot range"),
        ([{"quantize": {"scales": {"x": {"scale": 0.1, "zero_point": 3}}}}], {}, "zero point"),
        ([{"quantize_weights": {"symmetric": False}}], {}, "zero points"),
        (["quantize"], {"target": "onnxruntime"}, "Paddle ignores zero points"),
        (["quantize"], {"output_files": "sub/net.pdmodel"}, "no folder"),
        (["quantize"], {"output_files": "net.json"}, "another extension"),
        (["quantize"], {"output_files": "net.onnx"}, "written as Paddle's"),
        (["quantize"], {"output_files": {"model": "a", "params": "a"}}, "this name too"),
        (["quantize"], {"output_files": {"param": "a"}}, "did you mean 'params'"),
        (["quantize"], {"output_files": {"params": "a"}, "format": "onnx"}, "its own weights"),
    ],
)
def test_recipes_that_paddle_cannot_serve(tmp_path, compress, resnet, steps, keys, reason):
    assert reason in compress(*resnet, steps, status=2, **keys)
    assert not (tmp_path / "out").exists()


def test_the_input_is_never_overwritten(wring, compress, resnet):
    model, inputs = resnet
    wring("convert", model, "out/net.pdmodel", "--output-params", "out/inference.pdiparams")
    source = {"path": "out/net.pdmodel", "params": "out/inference.pdiparams"}
    assert "this is the input" in compress(source, inputs, ["quantize"], status=2)
    arguments = ["--params", source["params"], source["path"], "out/"]
    assert "overwrite" in wring("convert", *arguments, status=2).stderr


def test_unwritable_nodes_are_all_named_before_any_work(tmp_path, wring, compress, write_model):
    model = write_model(
        """g (float[N, 2, 4, 4] x) => (float[N, 2, 2, 2] y) {
            a = Conv(x, w)
            [odd] b = Atan(a)
            [wide] y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(b)
        }""",
        {"w": (2, 2, 1, 1)},
    )
    messages = [compress(model, {"x": normal(8, 2, 4, 4)}, ["quantize"], status=2)]
    messages.append(wring("check", "recipe.yaml", status=2).stderr)
    messages.append(wring("convert", model, "out/net", status=2).stderr)
    for message in messages:
        assert "Atan has no translation (at odd)" in message
        assert "MaxPool has dilations (at wide)" in message
    assert not (tmp_path / "out").exists()


def test_convert_keeps_symmetric_quantizers_and_refuses_zero_points(
    tmp_path, wring, quantize, resnet
):
    assert "Paddle would ignore" in wring("convert", quantize(*resnet).path, "a", status=2).stderr
    symmetric = quantize(*resnet, target="tensorrt").path
    wring("convert", symmetric, "b")
    wring("convert", "b.pdmodel", "back.onnx")
    (before,), (after,) = (
        run_model(p, resnet[1], False) for p in (symmetric, tmp_path / "back.onnx")
    )
    assert sqnr(before, after) > 50


def test_half_precision_is_widened_inside(tmp_path, wring, write_model):
    weights = normal(4, 4).astype(np.float16)
    model = write_model(
        "g (float16[N, 4] x) => (float16[N, 4] y) { y = MatMul(x, w) }", {"w": weights}
    )
    wring("convert", model, "net")
    wring("convert", "net", "back.onnx")
    assert (
        onnx.load(tmp_path / "back.onnx").graph.initializer[0].data_type == onnx.TensorProto.FLOAT
    )
    x = normal(3, 4).astype(np.float16)
    np.testing.assert_allclose(run_model(tmp_path / "back.onnx", {"x": x})[0], x @ weights, 2e-3)


def test_a_run_keeps_a_model_that_it_did_not_write(tmp_path, wring, compress, resnet):
    model, inputs = resnet
    wring("convert", model, "out/")
    before = (tmp_path / "out/inference.pdiparams").read_bytes()
    steps = [{"distill": {"teacher": "out", "iterations": 1}}]
    assert "this is the input" in compress(model, inputs, steps, status=2)
    assert (tmp_path / "out/inference.pdiparams").read_bytes() == before


def test_convert_keeps_the_parameters_of_a_json_program(tmp_path, wring, resnet):
    for name in ("net.json", "net.pdiparams"):
        (tmp_path / name).write_text("kept")
    assert (
        "net.pdiparams: wring did not write" in wring("convert", resnet[0], "net", status=2).stderr
    )
    assert (tmp_path / "net.pdiparams").read_text() == "kept"


def test_a_failed_conversion_keeps_the_earlier_files(tmp_path, wring, resnet):
    def with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    wring("convert", resnet[0], "net")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    failed = wring("convert", resnet[0], "net", status=1, preexec_fn=with_little_room)
    assert "File too large" in failed.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_convert_needs_files_of_two_names(tmp_path, wring, resnet):
    (tmp_path / "folder.onnx").mkdir()
    for arguments, reason in [
        (["out/", "--output-params", tmp_path / "out/inference.pdmodel"], "this name too"),
        (["out/net", "--output-params", "out/"], "is a folder"),
        (["out/net", "--output-params", "folder.onnx"], "is a folder"),
        (["folder.onnx"], "is a folder"),
        ([""], "is empty"),
    ]:
        assert reason in wring("convert", resnet[0], *arguments, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_json_file_does_not_hide_the_folder_of_its_name(tmp_path, wring, resnet):
    wring("convert", resnet[0], "net/")
    (tmp_path / "net.json").write_text('{"classes": 10}')
    assert "net/inference.pdmodel" in wring("inspect", "net").stdout


def test_a_pair_named_model_and_params_is_found(wring, resnet):
    wring("convert", resnet[0], "net/model", "--output-params", "net/params")
    for path in ("net", "net/model"):
        assert "net/model" in wring("inspect", path).stdout
