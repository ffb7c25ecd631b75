"""Arrays, IDX files and label files, against what NumPy wrote."""

import gzip
import struct
import zipfile

import numpy as np
import pytest
from batches import assert_mentions, read, refusal
from numpy.testing import assert_allclose, assert_array_equal

X = np.arange(7 * 2 * 3).reshape(7, 2, 3)
INPUT = "x:float32:-1,2,3"


@pytest.fixture
def npz(tmp_path):
    def save(name="data.npz", writer=np.savez, **arrays):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        writer(tmp_path / name, **arrays)
        return tmp_path / name

    return save


def idx_bytes(array, code=0x08):
    header = struct.pack(f">2xBB{array.ndim}I", code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_every_numeric_type_and_byte_order(npz, writer, order):
    codes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
    arrays = {
        f"a{index}": X.astype(dtype, order=order)
        for index, dtype in enumerate(endian + code for code in codes for endian in "<>")
    }
    inputs = [f"{name}:float32:-1,2,3" for name in arrays]
    batches = read(npz(writer=writer, **arrays), inputs, batch_size=3)
    for name, array in arrays.items():
        assert_array_equal(batches.joined(f"inputs/{name}"), array.astype("f4"), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(tmp_path, version):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, X, version)
    assert_array_equal(read(tmp_path / "a.npy", INPUT).x, X)


def test_zip64_directory(npz, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    path = npz(labels=np.arange(7), x=X)
    monkeypatch.undo()
    assert b"PK\6\6" in path.read_bytes()
    assert_array_equal(read(path, INPUT).x, X)


def test_one_array_serves_whatever_its_name_and_unused_ones_are_ignored(npz):
    path = npz(pictures=X, labels=np.arange(7), names=np.array(["a"]), notes=np.array([{}]))
    assert_array_equal(read(path, INPUT, resize=5, mean=3).x, X)


@pytest.mark.parametrize(
    ("array", "content"),
    [
        (np.array([[1], [1, 2]], dtype=object), "pickled"),
        (np.array(["a", "b"]), "strings"),
        (np.zeros(2, complex), "complex"),
        (np.zeros(2, [("a", "f4")]), "records"),
        (np.zeros((0, 2, 3)), "no samples"),
    ],
)
def test_arrays_that_cannot_serve(npz, array, content):
    assert_mentions(refusal(npz(x=array), INPUT), "data.npz", content)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1.5, "int64"),
        (np.nan, "int64"),
        (2.0**63, "int64"),
        (2**63, "int64"),
        (2**31, "int32"),
        (-1, "uint8"),
        (2, "bool"),
    ],
)
def test_values_that_an_integer_input_cannot_hold(npz, value, dtype):
    message = refusal(npz(x=np.array([value])), f"x:{dtype}:-1")
    assert_mentions(message, "data.npz: x", "does not fit", dtype)


def test_whole_floats_feed_an_integer_input(npz):
    assert_array_equal(read(npz(x=X * 1.0), "x:int64:-1,2,3").x, X, strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "wanted", "remedy"),
    [
        ((2, 8, 8, 3), "f4", "-1,3,8,8", "transpose(0, 3, 1, 2)"),
        ((2, 3, 8, 8), "f4", "-1,8,8,3", "transpose(0, 2, 3, 1)"),
        ((2, 8, 8), "f4", "-1,1,8,8", "expand_dims(x, 1)"),
        ((3, 8, 8), "f4", "1,3,8,8", "expand_dims(x, 0)"),
        ((5, 1, 3, 8, 8), "f4", "1,3,8,8", "stacked batches"),
        ((2, 9, 9, 3), "u1", "-1,3,8,8", "uint8 pixels"),
    ],
)
def test_wrong_shapes_name_both_and_the_remedy(npz, shape, dtype, wanted, remedy):
    message = refusal(npz(x=np.zeros(shape, dtype)), f"x:float32:{wanted}")
    assert_mentions(message, str(list(shape)), wanted.replace("-1", "?").replace(",", ", "), remedy)


def test_unscaled_pixels_are_warned_of(npz):
    assert "unscaled" in read(npz(x=X.astype("u1")), INPUT).output


def test_inputs_maps_arrays_and_a_missing_one_is_suggested(npz):
    path = npz(input_id=X, other=-X)
    inputs = ["input_ids:int64:-1,2,3", "other:int64:-1,2,3"]
    assert "inputs: {input_ids: input_id}" in refusal(path, inputs)
    assert "did you mean 'other'" in refusal(path, inputs, array="input_ids:othr")
    assert "did you mean 'input_ids'" in refusal(path, inputs, array="input_idz:other")
    assert_array_equal(read(path, inputs, array="input_ids:other").joined("inputs/input_ids"), -X)


def test_arrays_must_agree_on_the_number_of_samples(npz):
    assert "folder" in refusal(npz(x=X, y=X[:5]), [INPUT, "y:float32:-1,2,3"])
    assert_mentions(refusal(npz(x=X, labels=np.arange(6)), INPUT), "labels", "[6]", "7 samples")


def test_constants_and_scalars(npz):
    inputs = [INPUT, "same:int64:-1,-1,-1", "state:float32:2,-1,4", "scales:float32:3"]
    inputs += ["rate:int64:", "flag:bool:"]
    constants = ["same:1", "state:0.5", "scales:1,2,3", "flag:1"]
    batches = read(npz(x=X, rate=np.array(16000)), inputs, constant=constants, batch_size=4)
    expected = {
        "same": np.ones((3, 2, 3), "i8"),
        "state": np.full((2, 3, 4), 0.5, "f4"),
        "scales": np.array([1, 2, 3], "f4"),
        "rate": np.array(16000),
        "flag": np.array(True),
    }
    for name, array in expected.items():
        assert_array_equal(batches.each(f"inputs/{name}")[-1], array, strict=True)


@pytest.mark.parametrize(
    ("spec", "value", "cause"),
    [("int64:1", "0.5", "0.5"), ("float32:3", "1,2", "[2]"), ("float32:-1,-1", "0", "dynamic")],
)
def test_constants_that_do_not_suit(npz, spec, value, cause):
    assert_mentions(refusal(npz(x=X), [INPUT, f"y:{spec}"], constant=f"y:{value}"), "'y'", cause)


def test_a_fixed_batch_size_wins_and_pads_only_inputs_and_mask(npz):
    path = npz(x=X, real=X[:, 0] % 3, labels=np.arange(7))
    batches = read(path, "x:float32:4,2,3", batch_size=2, mask="real")
    assert "fixed at 4" in batches.output
    assert_array_equal(batches.each("counts"), [[0, 4, 4], [4, 3, 4]])
    assert_array_equal(batches.x, X[[*range(7), 6]])
    assert_array_equal(batches.joined("mask"), [[False, True, True]] * 8, strict=True)
    assert_array_equal(batches.labels, np.arange(7))
    assert "did you mean 'real'" in refusal(path, INPUT, mask="rael")


def test_label_arrays(npz):
    path = npz(x=X, labels=np.arange(7, dtype="u1")[:, None], price=X[:, 0] / 2)
    batches = read(path, INPUT, label_array=["price", "x"])
    assert_array_equal(batches.labels, np.arange(7), strict=True)
    assert_array_equal(batches.joined("labels/price"), X[:, 0] / 2, strict=True)
    assert_array_equal(batches.joined("labels/x"), X)


@pytest.mark.parametrize(
    "text",
    [
        "0\n1\n2\n3\n4\n5\n6",
        '\ufefflabel\r\n0\r\n\r\n# note\r\n 1 \r\n"2"\r\n3,\r\n4.0\r\n5e0 # five\r\n+6\r\n',
    ],
)
def test_text_labels(npz, tmp_path, text):
    (tmp_path / "y.txt").write_bytes(text.encode())
    labels = read(npz(x=X, labels=np.zeros(7)), INPUT, labels="y.txt").labels
    assert_array_equal(labels, np.arange(7), strict=True)


def test_labels_from_numpy_files(npz, tmp_path):
    values = np.linspace(0, 1, 7)
    np.savetxt(tmp_path / "y.txt", values)
    np.save(tmp_path / "y.npy", values)
    np.savez(tmp_path / "y.npz", values)
    for name in ["y.txt", "y.npy", "y.npz"]:
        assert_array_equal(read(npz(x=X), INPUT, labels=name).labels, values, strict=True)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("0\n1\n", ["2 labels for 7 samples"]),
        ("0\n\ncat\n", ["y.txt:3", "cat"]),
        ("cat\n" + "0\n" * 6, ["y.txt:1", "cat"]),
        ("label\nNaN\n" + "0\n" * 6, ["y.txt:2", "NaN"]),
        ("label\n0\nn/a\n" + "0\n" * 5, ["y.txt:3", "n/a"]),
        ("0,5\n" * 7, ["y.txt:1", "0,5"]),
    ],
)
def test_bad_text_labels(npz, tmp_path, text, parts):
    (tmp_path / "y.txt").write_text(text)
    assert_mentions(refusal(npz(x=X), INPUT, labels="y.txt"), *parts)


def test_a_folder_of_batches_is_passed_whole(npz, tmp_path):
    sizes = [(2, 3), (1, 5), (3, 9), (2, 4)]
    for index, (rows, length) in enumerate(sizes):
        arrays = {"state": np.zeros((2, rows, 4)), "scales": np.ones(3), "rate": np.array(index)}
        x = np.full((rows, length), index)
        npz(f"data/{index}.npz", np.savez_compressed, x=x, labels=x[:, 0], **arrays)
    (tmp_path / "data" / "._0.npz").write_bytes(b"metadata")
    inputs = ["x:float32:-1,-1", "state:float32:2,-1,4", "scales:float32:3", "rate:int64:"]

    batches = read(tmp_path / "data", inputs)
    assert [x.shape for x in batches.each("inputs/x")] == sizes
    assert_array_equal(batches.each("counts"), [[0, 2, 2], [2, 1, 1], [3, 3, 3], [6, 2, 2]])
    assert batches.output.splitlines()[4] == "data/2.npz: labels[1]"

    np.save(tmp_path / "y.npy", batches.labels + 10)
    limited = read(tmp_path / "data", inputs, limit=4, labels="y.npy")
    files = [int(rate) for rate in limited.each("inputs/rate")]
    assert files == sorted(files) and len(files) < 4 and len(limited.labels) >= 4
    assert limited.labels.tolist() == [file + 10 for file in files for _ in range(sizes[file][0])]

    npz("data/4.npz", x=np.zeros((1, 2)), **arrays)
    assert_mentions(refusal(tmp_path / "data", inputs), "4.npz", "label")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_images_are_preprocessed(tmp_path, pack):
    path = tmp_path / "images-idx3-ubyte"
    path.write_bytes(pack(idx_bytes(X.astype("u1"))))
    (tmp_path / "labels").write_bytes(pack(idx_bytes(np.arange(7, dtype="i4"), 0x0C)))
    for shape in [(1, 2, 3), (2, 3, 1), (2, 3), (6,)]:
        spec = "x:float32:-1," + ",".join(map(str, shape))
        batches = read(path, spec, labels="labels", mean=0.1, std=0.5)
        assert_allclose(batches.x, (X.reshape(7, *shape) / 255 - 0.1) / 0.5, rtol=1e-6)
        assert_array_equal(batches.labels, np.arange(7))


def test_idx_of_other_types_is_an_array(tmp_path):
    (tmp_path / "a.idx").write_bytes(idx_bytes(X.astype("f4"), 0x0D))
    assert_array_equal(read(tmp_path / "a.idx", INPUT).x, X)


def test_unpacking_leaves_nothing_behind(npz, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    assert_array_equal(read(npz(writer=np.savez_compressed, x=X), INPUT).x, X)
    assert not list((tmp_path / "scratch").iterdir())


def test_files_of_other_kinds(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    (tmp_path / "a.h5").write_bytes(b"\x89HDF\r\n\x1a\n\0\0")
    assert "no NumPy arrays" in refusal(tmp_path / "a.pt", INPUT)
    assert ".npy or .npz" in refusal(tmp_path / "a.h5", INPUT)
    assert "missing.npz" in refusal(tmp_path / "missing.npz", INPUT)
