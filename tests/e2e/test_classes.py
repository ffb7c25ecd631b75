"""The numbering of class folders across a recipe's splits, through the whole program."""

import json

import numpy as np
import pytest
from batches import assert_mentions
from pictures import save, save_flat
from PIL import Image

PETS = ["ant", "bee", "cat", "dog"]


@pytest.fixture
def run(tmp_path, wring, write_model, write_recipe):
    """run(classes, data, ...) gives top1 of a model that takes grey level 20 n for class n.

    With status 2 it gives the message instead.
    """

    def run(classes, data, status=0, **recipe):
        levels = np.arange(classes, dtype=np.float32) * 20 / 255
        write_model(
            f"""levels (float[N, 1, 4, 4] x) => (float[N, {classes}] y) {{
                flat = Flatten(x)
                y = Gemm(flat, w, b)
            }}""",
            {"w": np.tile(levels * 100 / 8, (16, 1)), "b": -100 * levels**2},
        )
        content = {"model": "model.onnx", "output": "out", "data": data} | recipe
        result = wring("run", write_recipe(content), status=status)
        if status:
            return result.stderr
        return json.loads((tmp_path / "out" / "report.json").read_text())["metrics"][0]["baseline"]

    return run


@pytest.fixture
def folder(tmp_path):
    """folder(name, classes, without) saves two images of each class but those, and gives `name`."""

    def write(name, classes, without=()):
        for number, each in enumerate(classes):
            for file in [] if each in without else ["a.png", "b.png"]:
                save_flat(tmp_path / name / str(each) / file, 20 * number)
        return name

    return write


@pytest.mark.parametrize("other", ["calibration", "train", "tune"])
def test_another_split_supplies_a_missing_class(run, folder, other):
    data = {other: folder("all", PETS, ["dog"]), "eval": folder("val", PETS, ["ant"])}
    assert run(4, data) == 1


def test_a_missing_class_that_nothing_supplies(run, folder, tmp_path):
    data = {
        "calibration": folder("other", ["a", "b", "c", "d"]),
        "eval": folder("val", PETS, ["bee"]),
    }
    assert_mentions(run(4, data, 2), "data.eval", "4 classes", "3 class folders", "`classes:")
    assert run(4, data, evaluate="cosine") == 1
    assert run(4, data | {"classes": PETS}) == 1
    (tmp_path / "names.txt").write_text("\n".join(PETS))
    assert run(4, data | {"classes": "names.txt"}) == 1
    (tmp_path / "names.txt").write_text("\n".join(["name", *PETS[:3], "x"]))
    data = {"classes": "names.txt", "eval": folder("few", PETS[:2])}
    assert_mentions(run(4, data, 2), "names.txt", "names 5 classes")


def test_folders_that_need_no_word(run, folder, tmp_path):
    assert run(4, {"eval": folder("val", PETS), "train": "not-here"}) == 1
    assert run(4, {"eval": folder("first", [0, 1, 2])}) == 1
    assert run(4, {"eval": folder("from-one", [1, 2, 3, 4])}) == 1
    assert run(12, {"eval": folder("padded", [f"{n:02}" for n in range(12)])}) == 1
    data = {"eval": folder("shifted", ["background", *PETS], ["background"])}
    assert run(5, data, evaluate={"metric": "top1", "label_offset": 1}) == 1
    data = {"eval": folder("partly", [*PETS, "unlabelled"])}
    assert run(4, data, evaluate={"metric": "top1", "ignore_label": 4}) == 1
    assert run(9, {"eval": "val", "classes": "bytewise"}) == 1


@pytest.mark.parametrize("name", ["{}", "class_{}"])
def test_numbered_folders_need_their_order(run, folder, name):
    names = [name.format(number) for number in range(12)]
    data = {"eval": folder("numeric", names)}
    assert_mentions(run(12, data, 2), "classes: numeric", "classes: bytewise")
    assert run(12, data | {"classes": "numeric"}) == 1
    assert run(12, {"eval": folder("gaps", names, names[1:4]), "classes": "numeric"}) == 1
    assert run(12, {"eval": folder("bytewise", sorted(names)), "classes": "bytewise"}) == 1


def test_splits_that_name_their_classes_differently(run, folder):
    data = {"train": folder("train", PETS), "eval": folder("val", ["Bee", "ant", "cat", "dog"])}
    assert_mentions(run(4, data, 2), "5 class folders", "Bee")
    data["eval"] = folder("plural", [name + "s" for name in PETS])
    assert "none in common" in run(4, data, 2, steps=[{"train": {"epochs": 1}}])


@pytest.mark.parametrize("step", [{"train": {"epochs": 1}}, {"distill": {"label_weight": 1}}])
def test_training_numbers_its_classes_likewise(run, folder, tmp_path, step):
    data = {"train": folder("train", PETS, ["ant"])}
    assert_mentions(run(4, data, 2, steps=[step]), "data.train", "3 class folders")
    data["eval"] = folder("val", PETS)
    run(4, data, steps=[step])
    from_folders = (tmp_path / "out" / "model.onnx").read_bytes()
    lines = [f"train/{PETS[n]}/{file}.png {n}\n" for n in [1, 2, 3] for file in "ab"]
    (tmp_path / "train.txt").write_text("".join(lines))
    run(4, data | {"train": "train.txt"}, steps=[step])
    assert (tmp_path / "out" / "model.onnx").read_bytes() == from_folders


def test_tuning_and_scoring_need_settled_classes(run, folder):
    few = folder("few", PETS, ["ant"])
    search = {"quantize": {"max_drop": 0.01}}
    assert "data.calibration" in run(4, {"calibration": few}, 2, steps=[search])
    data = {"calibration": few, "tune": few}
    assert "data.tune" in run(4, data, 2, steps=["quantize", {"distill": {"epochs": 1}}])


def test_calibration_needs_no_settled_labels(run, folder, tmp_path):
    (tmp_path / "list.csv").write_text("path,kind,size\nval/ant/a.png,x,1\nval/dog/a.png,y,2\n")
    data = {"calibration": "list.csv", "eval": folder("val", PETS)}
    assert run(4, data, steps=[{"quantize": {}}]) == 1


def test_the_cases_of_a_matrix_number_their_own_classes(run, folder, wring, write_recipe, tmp_path):
    run(4, {"eval": folder("all", PETS)})
    val = folder("val", PETS, ["ant"])
    matrix = {
        "output": "bench",
        "timing": False,
        "models": [{"name": "m", "model": "model.onnx", "data": {"eval": val}}],
        "recipes": [
            {"name": "wrong", "data": {"classes": ["bee", "cat", "dog", "ant"]}},
            {"name": "listed", "data": {"classes": PETS}},
            {"name": "found", "data": {"train": "all"}},
        ],
    }
    wring("bench", write_recipe(matrix, "matrix.yaml"), status=None)
    for name, top1 in [("listed", 1), ("found", 1)]:
        report = json.loads((tmp_path / "bench/cases" / f"m-{name}" / "report.json").read_text())
        assert report["metrics"][0]["baseline"] == top1


def test_the_keys_for_order_and_orientation(run, tmp_path):
    for number in range(12):
        save_flat(tmp_path / "flat" / f"{number}.png", 20 * number)
    np.savetxt(tmp_path / "y.txt", range(12))
    split = {"path": "flat", "labels": "y.txt"}
    assert "label_order: numeric" in run(12, {"eval": split}, 2)
    assert run(12, {"eval": split | {"label_order": "numeric"}}) == 1

    # The crop takes the third to sixth of seven columns: dark as stored, and brighter if turned.
    tags = Image.Exif()
    tags[0x0112] = 3
    pixels = np.tile(np.array([80, 80, 0, 0, 1, 0, 80], "u1"), (4, 1))
    save(Image.fromarray(pixels), tmp_path / "turned.png", exif=tags)
    (tmp_path / "list.txt").write_text("turned.png 1\n")
    data = {"eval": "list.txt", "preprocess": {"crop": 4}}
    assert run(4, data) == 1
    (tmp_path / "list.txt").write_text("turned.png 0\n")
    assert run(4, data | {"preprocess": {"crop": 4, "exif": False}}) == 1
