"""ONNX files as other tools write them, read by wring and written again."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def make_model(outputs="", nodes="", opset=17):
    """A layer to quantize, and beside it `nodes`, which make `outputs`."""
    graph = onnx.parser.parse_graph(
        f"""net (float[batch, 4] x) => (float[batch, 4] z {outputs}) {{
            [layer] z = MatMul(x, w) {nodes} }}"""
    )
    graph.initializer.append(numpy_helper.from_array(np.eye(4, dtype=np.float32), "w"))
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])


@pytest.fixture
def rewrite(wring, write_recipe, tmp_path):
    """rewrite(model) quantizes it, and gives the checked result."""

    def run(model):
        onnx.save(model, tmp_path / "model.onnx")
        np.savez(tmp_path / "data.npz", x=X)
        data = {"calibration": {"path": "data.npz", "batch_size": 3}}
        steps = [{"quantize": {"ops": ["MatMul"]}}]
        recipe = {"model": "model.onnx", "output": "out", "data": data, "steps": steps}
        wring("run", write_recipe(recipe))
        onnx.checker.check_model(tmp_path / "out" / "model.onnx", full_check=True)
        return onnx.load(tmp_path / "out" / "model.onnx")

    return run


def other_outputs(model):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[1:]


def test_descriptions_survive_and_versions_stay_low(rewrite):
    model = make_model(opset=14)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("unused.domain", 1))
    model.producer_name, model.producer_version, model.model_version = "maker", "1.2", 5
    model.doc_string, model.graph.doc_string = "of the model", "of the graph"
    model.graph.input[0].doc_string, model.graph.node[0].doc_string = "of x", "of the layer"
    helper.set_model_props(model, {"names": "{0: 'café'}", "stride": "32"})

    written = rewrite(model)
    for field in ["producer_name", "producer_version", "model_version", "doc_string"]:
        assert getattr(written, field) == getattr(model, field)
    assert written.metadata_props == model.metadata_props
    for field in ["name", "doc_string", "input", "output"]:
        assert getattr(written.graph, field) == getattr(model.graph, field)
    assert {node.name: node.doc_string for node in written.graph.node}["layer"] == "of the layer"
    assert written.ir_version == 7
    assert [(entry.domain, entry.version) for entry in written.opset_import] == [("", 14)]


def test_initializers_listed_as_inputs_are_constants(rewrite):
    model = make_model(opset=9)
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4, 4]))
    assert [value.name for value in rewrite(model).graph.input] == ["x"]


def test_outputs_that_no_node_of_their_graph_makes(rewrite):
    model = make_model(
        ", float[batch, 4] x, float[2] k, float[?, ?] y, float[?, ?] last, float[2, ?, ?] all",
        """k = Constant<value_floats = [1.0, 2.0]>()
        c = Constant<value = bool {1}>()
        n = Constant<value_int = 2>()
        y = If(c) <
            then_branch = a () => (float[?, ?] t) { t = Identity(x) },
            else_branch = b () => (float[?, ?] t) { t = Constant<value = float[1, 1] {7}>() }>
        last, all = Loop(n, c, x) <body = l (int64 i, bool go, float[?, ?] t)
            => (bool go, float[?, ?] u, float[?, ?] v) { u = Add(t, t) v = Identity(u) }>""",
    )
    for actual, expected in zip(other_outputs(rewrite(model)), other_outputs(model), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_every_way_to_store_a_constant(wring, tmp_path):
    expected = {}
    graph = onnx.parser.parse_graph("g (float[3, 4] x) => () {}")

    def add_output(name, values):
        graph.node.append(helper.make_node("Cast", [name], [f"{name}_out"], to=TensorProto.FLOAT))
        graph.output.append(helper.make_tensor_value_info(f"{name}_out", TensorProto.FLOAT, None))
        expected[f"{name}_out"] = values

    signed = ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT64", "INT32", "INT16", "INT8", "INT4"]
    for name in [*signed, "UINT64", "UINT32", "UINT16", "UINT8", "UINT4", "BOOL"]:
        values = [-8, 7, -1] if name in signed else [1, 0, 1] if name == "BOOL" else [15, 0, 9]
        graph.initializer.append(helper.make_tensor(name, getattr(TensorProto, name), [3], values))
        add_output(name, values)

    def sparse(name, indices):
        values = numpy_helper.from_array(np.float32([5, 6]), name)
        add_output(name, [[0, 5, 0], [0, 0, 6]])
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])

    graph.sparse_initializer.append(sparse("positions", [1, 5]))
    value = sparse("coordinates", [[0, 1], [1, 2]])
    graph.node.append(helper.make_node("Constant", [], ["coordinates"], sparse_value=value))
    onnx.save(helper.make_model(graph), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=X)
    wring("predict", "model.onnx", "in.npz", "out.npz")
    assert {
        name: value.tolist() for name, value in np.load(tmp_path / "out.npz").items()
    } == expected
