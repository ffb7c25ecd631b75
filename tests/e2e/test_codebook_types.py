"""ggml's types with codebooks, as other programs write them."""

import shutil
import subprocess

import gguf
import numpy as np
import onnx
import pytest
from packing import widened_folder
from test_packing import floats_of, rewritten_in_float32

CODEBOOK_TYPES = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]


@pytest.fixture
def original(wring, tmp_path):
    wring("convert", widened_folder(tmp_path / "wide", "llama", 8), "original.gguf")
    return tmp_path / "original.gguf"


@pytest.fixture
def assert_decoded_as_by_gguf(wring, tmp_path):
    def matrices_in(source):
        result = tmp_path / f"{source.stem}.onnx"
        wring("convert", source, result)
        stored = onnx.load(result).graph.initializer
        weights = [each for each in stored if each.name.endswith("weight") and len(each.dims) > 1]
        return {each.name: onnx.numpy_helper.to_array(each) for each in weights}

    def check(path):
        own = matrices_in(path)
        theirs = matrices_in(rewritten_in_float32(path, tmp_path / "decoded.gguf"))
        assert len(theirs) == 16
        assert all(np.array_equal(own[name], values) for name, values in theirs.items())

    return check


def with_random_blocks(source, path, names):
    """The matrices take those types in turn."""
    random = np.random.RandomState(0)
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, "llama")
    for key, field in reader.fields.items():
        if key.startswith("llama."):
            writer.add_key_value(key, field.contents(), field.types[0])
    matrices = [tensor.name for tensor in reader.tensors if len(tensor.shape) > 1]
    for tensor in reader.tensors:
        if tensor.name not in matrices:
            writer.add_tensor(tensor.name, floats_of(tensor))
            continue
        kind = gguf.GGMLQuantizationType[names[matrices.index(tensor.name) % len(names)]]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        columns, rows = map(int, tensor.shape)
        blocks = random.randint(0, 256, (rows, columns // block, size), np.uint8)
        blocks[..., 1] &= 0xBF  # the factor is finite
        writer.add_tensor(tensor.name, blocks.reshape(rows, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_every_entry_of_every_codebook_is_that_of_gguf(
    tmp_path, original, assert_decoded_as_by_gguf
):
    # Each type gets over 20,000 random entries, so it meets each of its 1,024 at most.
    path = with_random_blocks(original, tmp_path / "random.gguf", CODEBOOK_TYPES)
    assert_decoded_as_by_gguf(path)


@pytest.mark.skipif(
    shutil.which("llama-quantize") is None, reason="llama.cpp's programs are not on the PATH"
)
def test_a_mix_of_llama_cpp_is_read(tmp_path, original, assert_decoded_as_by_gguf):
    path = tmp_path / "mix.gguf"
    command = ["llama-quantize", original, path, "IQ3_M", "1"]
    subprocess.run(command, check=True, capture_output=True)
    assert "IQ3_S" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert_decoded_as_by_gguf(path)


@pytest.mark.parametrize("name", ["IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4"])
def test_a_type_that_is_not_read_is_named(wring, tmp_path, original, name):
    path = with_random_blocks(original, tmp_path / "unread.gguf", [name])
    assert f"is of ggml's type {name}, and" in wring("inspect", path, status=2).stderr
