"""Each limit in docs/models.md lets real input through, and refuses the rest by name."""

import struct
import zipfile
import zlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from PIL import Image

MEBIBYTE = 1 << 20
MODEL = "model: model.onnx\n"


def repeated(value, levels):
    """A few lines whose aliases stand for 10 ** levels copies of `value`."""
    lines = [f"a0: &a0 {value}"]
    lines += [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(levels)]
    return "\n".join(lines)


def test_the_size_of_a_recipe(wring, write_recipe, classifier):
    recipe = write_recipe(MODEL + "#" * MEBIBYTE)
    wring("check", recipe)
    with recipe.open("ab") as file:
        file.truncate(16 * MEBIBYTE + 1)
    assert "over the limit of 16 MiB" in wring("check", recipe, status=2, ranks=2).stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(repeated("1", 12), "limit of 1000000 keys and values", id="values"),
        pytest.param(repeated("x" * 100_000, 5), "or of 16 MiB", id="text"),
        pytest.param("a: " + "[" * 63 + "]" * 63, "unknown key 'a'", id="64 levels"),
        pytest.param("a: " + "[" * 64 + "]" * 64, "limit of 64 levels", id="65 levels"),
        pytest.param("a: " + "{a: " * 20_000, "limit of 64 levels", id="unclosed"),
        pytest.param("a: &a [*a]", "limit of 64 levels", id="endless"),
    ],
)
def test_what_a_recipe_expands_to(wring, write_recipe, text, expected):
    message = wring("check", write_recipe(MODEL + text), status=2).stderr
    assert "recipe.yaml:" in message and expected in message


def test_the_depth_of_an_override(wring, write_recipe):
    done = wring("check", write_recipe(MODEL), "--set", "a." * 50_000 + "a=1", status=2)
    assert "limit of 64 levels" in done.stderr and len(done.stderr) < 200


def nest_branches(path, levels):
    """Saves a model that negates x, inside that many Ifs."""

    def fill(graph, name, node):
        graph.name = name
        graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]))
        return graph.node.add(op_type=node, input=["c" if node == "If" else "x"], output=[name])

    model = onnx.ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 17)])
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [2]))
    graph.input.append(helper.make_tensor_value_info("c", TensorProto.BOOL, []))
    for level in range(levels):
        branches = fill(graph, f"y{level}", "If").attribute
        kind = onnx.AttributeProto.GRAPH
        fill(branches.add(name="else_branch", type=kind).g, f"same{level}", "Identity")
        graph = branches.add(name="then_branch", type=kind).g
    fill(graph, "negated", "Neg")
    path.write_bytes(model.SerializeToString())


def test_the_depth_of_sub_graphs(wring, tmp_path):
    nest_branches(tmp_path / "model.onnx", 31)
    np.savez(tmp_path / "in.npz", x=np.float32([1, 2]), c=True)
    wring("predict", "model.onnx", "in.npz", "out.npz")
    assert np.load(tmp_path / "out.npz")["y0"].tolist() == [-1, -2]
    for levels in (32, 200):
        nest_branches(tmp_path / "model.onnx", levels)
        message = wring("inspect", "model.onnx", status=2).stderr
        assert "model.onnx" in message and "limit of 31 levels" in message


@pytest.mark.parametrize("kind", ["png", "jpg"])
def test_the_pixels_of_an_image(wring, write_recipe, classifier, tmp_path, kind):
    (tmp_path / "images").mkdir()
    path = tmp_path / f"images/vast.{kind}"
    Image.linear_gradient("L").resize((8, 8)).convert("RGB").save(path)
    recipe = write_recipe(MODEL + "data: {eval: images}")
    wring("check", recipe)

    content = bytearray(path.read_bytes())
    if kind == "png":
        struct.pack_into(">II", content, 16, 16384, 8193)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    else:
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, 8193, 16384)
    path.write_bytes(content)
    message = wring("check", recipe, status=2).stderr
    assert path.name in message and "limit of 134217728 pixels" in message


@pytest.mark.parametrize("name", ["image.npy", "data.npz"])
def test_the_header_of_an_array(wring, write_recipe, classifier, tmp_path, name):
    def save(header_bytes, shape="(10, 3, 8, 8)"):
        text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}"
        content = b"\x93NUMPY\2\0" + struct.pack("<I", header_bytes - 12)
        content += text.ljust(header_bytes - 12).encode() + classifier.images.tobytes()
        (tmp_path / "image.npy").write_bytes(content)
        with zipfile.ZipFile(tmp_path / "data.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("image.npy", content)
        return write_recipe(MODEL + f"data: {{eval: {name}}}")

    wring("check", save(16384))
    message = wring("check", save(16385), status=2).stderr
    assert name in message and "limit of 16384" in message
    assert name in wring("check", save(128, f"({10**15}, 3, 8, 8)"), status=2).stderr


def test_external_data_stays_in_the_folder_of_the_model(wring, classifier, tmp_path):
    path = tmp_path / "inner/model.onnx"
    (tmp_path / "inner/below").mkdir(parents=True)
    model = onnx.load(tmp_path / "model.onnx")
    onnx.save(model, path, save_as_external_data=True, location="below/weights")
    wring("inspect", path)

    (tmp_path / "inner/below").rename(tmp_path / "outer")
    (tmp_path / "inner/below").symlink_to(tmp_path / "outer")
    for location in ["below/weights", "../outer/weights", str(tmp_path / "outer/weights")]:
        for tensor in model.graph.initializer:
            for entry in tensor.external_data:
                if entry.key == "location":
                    entry.value = location
        path.write_bytes(model.SerializeToString())
        assert "leads out of the model's folder" in wring("inspect", path, status=2).stderr
