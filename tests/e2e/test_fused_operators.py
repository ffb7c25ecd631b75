"""ONNX Runtime's fused operators: run, compressed and kept, against ONNX Runtime itself."""

from collections import Counter
from itertools import product

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from quantized import normal, run_model, sqnr
from test_layer_operators import Nodes

DOMAIN = "com.microsoft"


def ints(*values):
    return np.array(values, np.int32)


def activations(add):
    add("Gelu", (2, 3, 8))
    add("BiasGelu", (2, 3, 8), (8,))
    add("FastGelu", (2, 3, 8))
    add("FastGelu", (2, 3, 8), (8,))
    add("QuickGelu", (2, 8))
    add("QuickGelu", (2, 8), alpha=1.0)


def norms(add):
    for skip in [(2, 3, 8), (1, 3, 8), (3, 8)]:
        add("SkipLayerNormalization", (2, 3, 8), skip, (8,))
        add("SkipLayerNormalization", (2, 3, 8), skip, (8,), (8,), (8,), epsilon=0.1)
        add("SkipSimplifiedLayerNormalization", (2, 3, 8), skip, (8,), (8,), epsilon=0.1)
    add("SkipLayerNormalization", (2, 3, 8), (2, 3, 8), (8,), None, (8,), outputs=[0, 3])
    add("SkipSimplifiedLayerNormalization", (2, 3, 8), (2, 3, 8), (8,), outputs=[0, 3])
    add("SimplifiedLayerNormalization", (2, 3, 8), (8,), domain="")
    add("SimplifiedLayerNormalization", (2, 3, 8), (3, 8), axis=1, epsilon=0.1, domain="")


def embeddings(add):
    ids, kinds, mask = (
        ints([1, 4, 0], [2, 2, 3]),
        ints([0, 1, 1], [0, 0, 1]),
        ints([1, 1, 0], [1] * 3),
    )
    op, tables = "EmbedLayerNormalization", [(5, 8), (4, 8)]
    add(op, ids, kinds, *tables, (2, 8), (8,), (8,), mask, outputs=[0, 1, 2])
    add(op, ids, None, *tables, None, (8,), (8,), outputs=[0, 1], epsilon=0.1)
    for positions in [ints([3, 1, 0]), ints([3, 1, 0], [0, 2, 2])]:
        add(op, ids, None, *tables, None, (8,), (8,), mask, positions, outputs=[0, 1])


def masks(keys):
    flags = (np.arange(keys) < np.array([[2], [keys]])).astype(np.int32)
    by_query = flags[:, None] | np.eye(3, keys, dtype=np.int32)
    return [None, ints(2, keys), flags, flags[:, ::-1].copy(), by_query]


def packed_attention(add):
    data = [(2, 3, 6), (6, 24), (24,)]
    for mask, causal in product([*masks(3), ints(2, 3, 0, 1)], [0, 1]):
        add("Attention", *data, mask, num_heads=2, unidirectional=causal)
    for mask, causal in product([*masks(5), ints(4, 5, 0, 1)], [0, 1]):
        past = (2, 2, 2, 2, 4)
        add("Attention", *data, mask, past, num_heads=2, unidirectional=causal, outputs=[0, 1])
    add("Attention", *data, None, None, (2, 2, 3, 3), num_heads=2, scale=0.9)
    add("Attention", *data, ints(1, 2), num_heads=4, mask_filter_value=-1.0, outputs=[0, 1])
    add("Attention", (2, 3, 6), (6, 20), (20,), num_heads=2, qkv_hidden_sizes=[4, 4, 12])


def multi_head_attention(add):
    op, own = "MultiHeadAttention", [(2, 3, 8)] * 3
    for mask, causal in product(masks(3), [0, 1]):
        add(op, *own, (24,), mask, num_heads=2, unidirectional=causal)
    for mask in masks(5):
        add(op, (2, 3, 8), (2, 5, 8), (2, 5, 4), (20,), mask, (1, 2, 3, 5), num_heads=2, scale=0.9)
        past = [(2, 2, 2, 4)] * 2
        add(op, *own, None, mask, None, *past, num_heads=2, unidirectional=1, outputs=[0, 1, 2])
    add(op, (2, 3, 8), (2, 2, 5, 4), (2, 2, 5, 4), (24,), num_heads=2)


def products(add):
    for a, b, batch_a, batch_b in product([0, 1], repeat=4):
        flags = {"transA": a, "transB": b, "transBatchA": batch_a, "transBatchB": batch_b}
        add("FusedMatMul", (3, 3, 3, 3), (3, 3, 3, 3), alpha=0.5, **flags)
    add("FusedMatMul", (2, 3, 4), (5, 4), transB=1)
    add("FusedMatMul", (4,), (4, 5), transA=1)
    add("TransposeMatMul", (2, 4, 3), (4, 5), transA=1)
    for op in ["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]:
        add("FusedGemm", (3, 4), (5, 4), (5,), transB=1, alpha=0.5, beta=2.0, activation=op)
    for op, more in {
        "Elu": None,
        "HardSigmoid": "beta",
        "LeakyRelu": None,
        "Selu": "gamma",
    }.items():
        numbers = {f"activation_{name}": 0.3 for name in ["alpha", more] if name}
        add("FusedGemm", (4, 3), (4, 5), transA=1, activation=op, **numbers)
    add("FusedGemm", (3, 4), (4, 5), activation="ThresholdedRelu", activation_alpha=0.3)
    conv = [(2, 4, 6, 6), (6, 2, 3, 3), (6,)]
    for op in ["Relu", "Sigmoid", "Tanh"]:
        add("FusedConv", *conv, (2, 6, 3, 3), group=2, pads=[1] * 4, strides=[2, 2], activation=op)
    for op, numbers in {"Clip": [-0.2, 0.6], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.3]}.items():
        add("FusedConv", *conv, group=2, activation=op, activation_params=numbers)


def fused_nodes(family):
    nodes = Nodes()

    def add(op, *inputs, outputs=(0,), domain=DOMAIN, **attributes):
        nodes.add(op, *inputs, outputs=outputs[-1] + 1, domain=domain, **attributes)
        names = nodes.nodes[-1].output
        names[:] = [name if place in outputs else "" for place, name in enumerate(names)]

    family(add)
    return nodes


def save(nodes, path, opset, constants=()):
    """Saves them as a model, with `constants` as such, and gives its inputs and its outputs."""
    inputs = {name: x for name, x in nodes.inputs.items() if name not in constants}

    def declared(arrays):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    def write(outputs):
        weights = [numpy_helper.from_array(nodes.inputs[name], name) for name in constants]
        graph = helper.make_graph(nodes.nodes, "g", declared(inputs), outputs, weights)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
        onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=8), path)

    names = [name for node in nodes.nodes for name in node.output if name]
    write([onnx.ValueInfoProto(name=name) for name in names])
    expected = dict(zip(names, run_model(path, inputs, optimize=False), strict=True))
    write(declared(expected))
    return inputs, expected


def assert_agree(nodes, expected, actual):
    makers = {name: node for node in nodes.nodes for name in node.output}
    for name, y in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (y.shape, y.dtype), makers[name]
        np.testing.assert_allclose(actual[name], y, atol=2e-5, rtol=1e-4, err_msg=str(makers[name]))


@pytest.mark.parametrize(
    "family", [activations, norms, embeddings, packed_attention, multi_head_attention, products]
)
def test_they_compute_what_the_runtime_does(wring, tmp_path, family):
    nodes = fused_nodes(family)
    inputs, expected = save(nodes, tmp_path / "model.onnx", 13)
    np.savez(tmp_path / "in.npz", **inputs)
    wring("predict", "model.onnx", "in.npz", "out.npz")
    assert_agree(nodes, expected, np.load(tmp_path / "out.npz"))


@pytest.mark.parametrize("opset", [13, 18])
@pytest.mark.parametrize("family", [embeddings, packed_attention, products])
def test_exposing_their_layers_changes_no_result(wring, write_recipe, tmp_path, family, opset):
    nodes = fused_nodes(family)
    weights = [node.input[2 if family is embeddings else 1] for node in nodes.nodes]
    inputs, expected = save(nodes, tmp_path / "model.onnx", opset, weights)
    step = {"quantize_embeddings": {}} if family is embeddings else {"quantize_weights": {}}
    # One more node gives the step its work, so that the others can all be excluded.
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.node.extend(
        [
            helper.make_node("Gather", ["table", "row"], ["looked_up"], "other/table"),
            helper.make_node("MatMul", ["looked_up", "matrix"], ["more"], "other/layer"),
        ]
    )
    for name, value in {"table": normal(64, 32), "matrix": normal(32, 32)}.items():
        model.graph.initializer.append(numpy_helper.from_array(value, name))
    model.graph.input.append(helper.make_tensor_value_info("row", onnx.TensorProto.INT32, [2]))
    model.graph.output.append(helper.make_tensor_value_info("more", 1, [2, 32]))
    onnx.save(model, tmp_path / "model.onnx")
    next(iter(step.values()))["exclude"] = "y*"
    recipe = {"model": "model.onnx", "output": "out", "steps": [step], "default_gate": False}
    wring("run", write_recipe(recipe))

    result = tmp_path / "out" / "model.onnx"
    left = {node.op_type for node in onnx.load(result).graph.node if node.domain}
    assert left <= {"MultiHeadAttention", "SkipLayerNormalization"}
    outputs = run_model(result, inputs | {"row": ints(0, 1)}, optimize=False)
    assert_agree(nodes, expected, dict(zip(expected, outputs[:-1], strict=True)))


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ("y = com.microsoft.Attention<num_heads = 2, do_rotary = 1>(x, w, b)", "'do_rotary'"),
        ("y = com.microsoft.Attention<num_heads = 2>(x, w, b, , , , b)", "input 6"),
        ("y = com.microsoft.BiasGelu<novel = 1>(x, b)", "'novel'"),
        ("y = com.microsoft.Gelu(x, b)", "input 1"),
        ('y = com.microsoft.FusedGemm<activation = "ScaledTanh">(x, w)', "ScaledTanh"),
        ("y = com.microsoft.MultiHeadAttention<num_heads = 2>(x)", "packed"),
        ("y, k, v, s = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", "scores"),
    ],
)
def test_what_is_not_honoured_is_refused(wring, write_model, tmp_path, node, words):
    write_model(
        f"g (float[1, 3, 8] x) => (float[1, 3, 8] y) {{ {node} }}", {"w": (8, 24), "b": (24,)}
    )
    np.savez(tmp_path / "in.npz", x=normal(1, 3, 8))
    assert words in wring("predict", "model.onnx", "in.npz", "out.npz", status=2).stderr


@pytest.fixture
def write_fused(write_model):
    def write(text, weights):
        path = write_model(text, weights, opset=14)
        model = onnx.load(path)
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        onnx.save(model, path)
        return path

    return write


def fused_in(result):
    return Counter(node.op_type for node in result.nodes.values() if node.domain == DOMAIN)


def test_a_fused_block_is_quantized_and_stays_fused(quantize, write_fused):
    model = write_fused(
        """g (float[N, 4, 32] x) => (float[N, 4, 32] y) {
            a = MatMul(x, up)
            b = com.microsoft.BiasGelu(a, bias)
            c = MatMul(b, down)
            y = com.microsoft.SkipLayerNormalization(c, x, gain, shift)
        }""",
        {"up": (32, 128), "bias": (128,), "down": normal(128, 32) / 10, "shift": (32,)}
        | {"gain": np.ones(32, np.float32)},
    )
    result = quantize(model, {"x": normal(64, 4, 32)})
    assert fused_in(result) == {"BiasGelu": 1, "SkipLayerNormalization": 1}
    assert result.integer_products == 2
    assert result.sqnr({"x": normal(16, 4, 32, seed=1)}) > 25
    assert result.path.stat().st_size < model.stat().st_size / 2


@pytest.fixture
def encoder(write_fused):
    """As the transformer optimizer leaves one. The padding's token has a huge embedding."""
    words = normal(40, 32)
    words[0] = 0
    words[0, 0] = 100
    model = write_fused(
        """g (int32[N, T] input_ids, int32[N, T] attention_mask) => (float[N, T, 32] y) {
            e, lengths = com.microsoft.EmbedLayerNormalization(
                input_ids, "", words, places, "", gain, shift, attention_mask)
            [attention] a = com.microsoft.Attention<num_heads = 4>(e, qkv, qkv_bias, lengths)
            [dense] d = MatMul(a, out)
            y = com.microsoft.SkipLayerNormalization(d, e, gain2, shift2, bias)
        }""",
        {"words": words, "places": (8, 32), "qkv": (32, 96), "qkv_bias": (96,), "out": (32, 32)}
        | dict.fromkeys(["gain", "gain2"], np.ones(32, np.float32))
        | dict.fromkeys(["shift", "shift2", "bias"], (32,)),
    )
    random = np.random.default_rng(0)
    mask = (np.arange(6) < random.integers(2, 7, (32, 1))).astype(np.int32)
    ids = random.integers(1, 40, (32, 6), np.int32) * mask
    return model, {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("activations", ["asymmetric", "dynamic"])
def test_the_projection_of_attention_is_a_layer(quantize, encoder, activations):
    result = quantize(*encoder, {"activations": activations})
    assert result.layers["attention"]["compressed"]
    assert fused_in(result) == {"MultiHeadAttention": 1, "SkipLayerNormalization": 2}
    assert result.integer_products + result.count("DynamicQuantizeMatMul") == 2
    real = encoder[1]["attention_mask"] == 1
    before, after = (run_model(path, encoder[1])[0][real] for path in (encoder[0], result.path))
    assert sqnr(before, after) > 30
    assert result.report["sqnr_db"] == pytest.approx(sqnr(before, after), abs=1)


def test_padding_is_followed_through_them(quantize, encoder):
    result = quantize(*encoder, {"smooth": False, "calibrator": "min_max"})
    assert result.tensors["e"]["observed_max"] < 5  # the padding's is over 5.5
    ones = encoder[1] | {"attention_mask": np.ones((32, 6), np.int32)}
    unmasked = quantize(encoder[0], ones, {"smooth": False, "calibrator": "min_max"})
    assert unmasked.tensors["e"]["observed_max"] > 5


def test_their_multiply_adds_are_counted(quantize, encoder):
    counts = quantize(*encoder).report["macs"]
    expected = 6 * 32 * (96 + 32) + 2 * 6 * 6 * 32
    assert (counts["baseline"], counts["compressed"]) == (expected, expected)


def test_all_their_weights_are_trained(train, encoder):
    model, inputs = encoder
    trained = train(model, inputs | {"labels": normal(32, 6, 32)}, {"loss": "mse", "iterations": 2})
    assert trained.changed == {tensor.name for tensor in onnx.load(model).graph.initializer}
