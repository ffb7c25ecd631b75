"""Inputs are known by their content, and must keep it while a job runs."""

import os
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image
from resuming import result_in, reused_in


def wait_for(process, words):
    assert any(words in line for line in process.stderr), f"it ended before '{words}'"


def overwrite(path, place=-200):
    """Keeps the size and the time."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(place, os.SEEK_END)
        file.write(b"\x3f" * 4)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def long_calibration(classifier, tmp_path, write_recipe):
    """Calibrates for some seconds on x.npy, with a checkpoint at every chance."""
    np.save(tmp_path / "x.npy", np.tile(classifier.images, (1500, 1, 1, 1)))
    data = {"calibration": {"path": "x.npy", "batch_size": 1}}
    return write_recipe(classifier.recipe | {"data": data, "threads": 1, "checkpoint": 0.05})


@pytest.mark.parametrize("ranks", [None, 2])
def test_data_that_is_rewritten_leaves_no_trace(
    wring, start_wring, long_calibration, tmp_path, ranks
):
    good = (tmp_path / "x.npy").read_bytes()
    process = start_wring("run", long_calibration, ranks=ranks)
    wait_for(process, "calibrating")
    with (tmp_path / "x.npy").open("r+b") as file:
        file.seek(128)
        file.write(np.full((len(good) - 128) // 4, 999, np.float32).tobytes())
    assert "x.npy: the file changed while" in process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert not (tmp_path / "out/model.onnx").exists()

    (tmp_path / "x.npy").write_bytes(good)
    wring("run", long_calibration, "--set", "checkpoint=1h")
    wring("run", long_calibration, "--set", "checkpoint=false", "--output", "whole")
    assert result_in(tmp_path / "out") == result_in(tmp_path / "whole")


@pytest.mark.parametrize("ranks", [None, 2])
def test_data_that_is_cut_short_is_named(start_wring, long_calibration, tmp_path, ranks):
    process = start_wring("run", long_calibration, "--set", "checkpoint=false", ranks=ranks)
    wait_for(process, "calibrating")
    os.truncate(tmp_path / "x.npy", 1000)
    assert "x.npy: the file was cut short" in process.communicate(timeout=120)[1]
    assert process.returncode == 1


@pytest.mark.parametrize("name", ["model.onnx", "teacher.onnx", "images/3.png", "list.txt"])
def test_every_kind_of_input_is_watched(start_wring, write_recipe, classifier, tmp_path, name):
    shutil.copy(tmp_path / "model.onnx", tmp_path / "teacher.onnx")
    (tmp_path / "images").mkdir()
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 255, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{number}.png")
    (tmp_path / "list.txt").write_text("".join(f"images/{n}.png {n}\n" for n in range(4)))
    step = {"distill": {"teacher": "teacher.onnx", "iterations": 10**8}}
    recipe = classifier.recipe | {"data": {"train": "list.txt"}, "steps": [step], "checkpoint": 0}
    process = start_wring("run", write_recipe(recipe), ranks=2)
    wait_for(process, "training:")
    shutil.copy(tmp_path / name, tmp_path / "copy")
    (tmp_path / "copy").replace(tmp_path / name)
    assert f"{name}: the file changed while" in process.communicate(timeout=60)[1]
    assert process.returncode == 1


def test_a_huge_input_is_known_by_its_content(tmp_path, wring, write_recipe, classifier):
    """The weights' file is over 1 GiB, most of it a hole."""
    model, weights = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(onnx.load(model), model, save_as_external_data=True, location=weights.name)
    os.truncate(weights, (1 << 30) + 4096)
    write_recipe(classifier.recipe)

    def is_reused(ranks):
        wring("run", "recipe.yaml", ranks=ranks)
        return reused_in(tmp_path / "out") == [True]

    assert not is_reused(None)
    weights.touch()
    assert is_reused(2)
    overwrite(weights)
    assert not is_reused(3)
