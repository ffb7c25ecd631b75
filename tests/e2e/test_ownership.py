"""wring replaces only what wring wrote."""

import json
import os
import random
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from checkout import PROGRAM

RUN_FILES = ["model.onnx", "recipe.yaml", "report.html", "report.json", "wring.log"]
CASE = "cases/small-int8"


def snapshot(folder):
    """The content of every file, and the target of every link."""
    return {
        path: path.readlink() if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def save_with_data(source, target, location):
    target.parent.mkdir(exist_ok=True)
    onnx.save(
        onnx.load(source), target, save_as_external_data=True, location=location, size_threshold=0
    )


def plant(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.fixture
def refused(wring, tmp_path):
    """refused(*arguments) gives the message of a command that exits 2 and changes no file."""

    def run(*arguments):
        before = snapshot(tmp_path)
        message = wring(*arguments, status=2).stderr
        assert snapshot(tmp_path) == before
        return message

    return run


@pytest.fixture
def matrix(classifier, write_recipe):
    model = {"name": "small", "model": "model.onnx", "data": classifier.recipe["data"]}
    recipes = [{"name": "int8", "steps": ["quantize"]}]
    content = {"output": "out", "timing": False, "models": [model], "recipes": recipes}
    return write_recipe(content, "matrix.yaml")


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize("name", [*RUN_FILES, "checkpoints/step-1.checkpoint"])
def test_a_run_spares_anothers_file(refused, write_recipe, classifier, tmp_path, name, command):
    plant(tmp_path / "out" / name, '{"format": 1}')
    assert f"{name}: wring did not write" in refused(command, write_recipe(classifier.recipe))


@pytest.mark.parametrize(
    ("step", "name"),
    [
        ({"prune": {"keep_macs": 0.7, "allocation": "sensitivity"}}, "prune.sensitivity.json"),
        ({"quantize": {"max_drop": 0.5}}, "plain.yaml"),
        ({"search": {"keep_macs": 0.7, "name": "best"}}, "best.steps.yaml"),
    ],
)
def test_a_step_spares_anothers_file(refused, write_recipe, classifier, tmp_path, step, name):
    plant(tmp_path / "out" / name)
    recipe = write_recipe(classifier.recipe | {"steps": [step]})
    assert f"{name}: wring did not write" in refused("run", recipe)


@pytest.mark.parametrize("name", ["report.csv", "junit.xml", "report.json", "report.html"])
def test_a_matrix_spares_anothers_file(refused, matrix, tmp_path, name):
    plant(tmp_path / "out" / name)
    assert f"{name}: wring did not write" in refused("bench", matrix)
    assert f"{name}: wring did not write" in refused("bench", matrix, "--check")


@pytest.mark.parametrize("name", ["case.json", "model.onnx", "checkpoints/step-1.checkpoint"])
def test_a_case_spares_anothers_file(wring, matrix, tmp_path, name):
    plant(tmp_path / "out" / CASE / name)
    assert "wring did not write" in wring("bench", matrix, "--fresh", status=2).stdout
    assert (tmp_path / "out" / CASE / name).read_text() == "mine"


def test_a_case_whose_model_is_lost_runs_again(wring, matrix, tmp_path):
    def is_reused():
        wring("bench", matrix)
        return json.loads((tmp_path / "out/report.json").read_text())["cases"][0]["reused"]

    assert [is_reused(), is_reused()] == [False, True]
    model = tmp_path / "out" / CASE / "model.onnx"
    written = model.read_bytes()
    model.write_bytes(b"")
    assert (is_reused(), model.read_bytes()) == (False, written)


def as_first_released(report):
    """Reports once had no digests."""
    content = json.loads(report.read_text())
    content.pop("digests", None)
    report.write_text(json.dumps(content))


@pytest.mark.parametrize("has_digests", [True, False])
def test_a_model_put_in_the_place_of_wrings_is_spared(
    wring, refused, write_recipe, classifier, tmp_path, has_digests
):
    recipe = write_recipe(classifier.recipe)
    for _ in range(2):
        wring("run", recipe)
        if not has_digests:
            as_first_released(tmp_path / "out/report.json")
    shutil.copy(tmp_path / "model.onnx", tmp_path / "out/model.onnx")
    assert "model.onnx: this file has changed since wring wrote it" in refused("run", recipe)
    wring("run", recipe, "--set", "output_files=small.onnx")
    assert (tmp_path / "out/model.onnx").read_bytes() == (tmp_path / "model.onnx").read_bytes()


def test_a_matrix_folder_without_digests_is_ours(wring, matrix, tmp_path):
    wring("bench", matrix)
    for folder in ("out", f"out/{CASE}"):
        as_first_released(tmp_path / folder / "report.json")
    wring("bench", matrix, "--fresh")
    assert len(json.loads((tmp_path / "out/report.json").read_text())["digests"]) == 3


@pytest.mark.parametrize("teacher", ["big/model.onnx", "link.onnx", "hard.onnx", "big"])
def test_a_teacher_that_wring_wrote_is_spared(
    wring, refused, write_recipe, classifier, tmp_path, teacher
):
    first = classifier.recipe | {"output": "big", "steps": [{"sparsify": {"ratio": 0.01}}]}
    wring("run", write_recipe(first))
    (tmp_path / "link.onnx").symlink_to("big/model.onnx")
    os.link(tmp_path / "big/model.onnx", tmp_path / "hard.onnx")
    recipe = write_recipe(first | {"steps": [{"distill": {"teacher": teacher, "iterations": 1}}]})
    assert "this is the input" in refused("run", recipe)
    # The earlier result's files go, whatever the new one's are called.
    assert "this is the input" in refused("run", recipe, "--set", "output_files=student.onnx")


def test_a_saved_sensitivity_serves_in_its_own_folder(wring, write_recipe, classifier, tmp_path):
    step = {"prune": {"keep_macs": 0.9, "allocation": "sensitivity"}}
    recipe = write_recipe(classifier.recipe | {"steps": [step], "default_gate": False})
    wring("run", recipe)
    saved = (tmp_path / "out/prune.sensitivity.json").read_bytes()
    wring("run", recipe, "--set", "steps.prune.sensitivity=out/prune.sensitivity.json")
    assert (tmp_path / "out/prune.sensitivity.json").read_bytes() == saved


def test_the_inputs_external_weights_are_spared(refused, write_model, write_recipe, tmp_path):
    text = "g (int64[N] id) => (float[N, 64] y) { y = Gather(table, id) }"
    model = write_model(text, {"table": (2000, 64)}, name="table.onnx")
    save_with_data(model, model, "model.onnx.data")
    step = {"quantize_embeddings": {"storage": "external"}}
    recipe = write_recipe({"model": model, "output": ".", "steps": [step]}, "mine.yaml")
    assert "model.onnx.data: this is the input" in refused("run", recipe)


def test_a_file_that_appears_during_the_run_is_spared(wring, write_recipe, classifier, tmp_path):
    intruder = {"command": ["sh", "-c", "echo mine > out/report.html; echo 1"]}
    done = wring("run", write_recipe(classifier.recipe | {"evaluate": intruder}), status=1)
    assert "report.html: wring did not write" in done.stderr
    assert classifier.result() == {"report.html": b"mine\n"}


def test_failed_training_leaves_the_earlier_result(wring, write_recipe, classifier, tmp_path):
    images = np.tile(classifier.images, (2, 1, 1, 1))
    images[-1] = np.nan
    np.savez(tmp_path / "spoilt.npz", image=images, labels=np.tile(classifier.labels, 2))
    recipe = write_recipe(classifier.recipe)
    wring("run", recipe)
    earlier = classifier.result()
    training = ["--set", "steps=[{train: {learning_rate: 0.0001}}]"]
    training += ["--set", "data.train={path: spoilt.npz, batch_size: 4}"]
    for ranks in (None, 2):
        done = wring("run", recipe, *training, "--fresh", status=1, ranks=ranks)
        assert classifier.result() == earlier
        assert "out/checkpoints/failed/model.onnx" in done.stdout
        assert classifier.report("out/checkpoints/failed")["exit_status"] == 1

    kept = classifier.result("out/checkpoints/failed")
    onward = ["--set", "model=out/checkpoints/failed/model.onnx"]
    assert "this is the input" in wring("run", recipe, *training, *onward, status=1).stderr
    assert (classifier.result(), classifier.result("out/checkpoints/failed")) == (earlier, kept)


def test_predict_and_convert_replace_only_their_own(wring, refused, classifier, tmp_path):
    save_with_data(tmp_path / "model.onnx", tmp_path / "m.onnx", "w.npz")
    np.savez(tmp_path / "in.npz", image=classifier.images)
    plant(tmp_path / "new.onnx.partial")
    assert "overwrite this input" in refused("predict", "m.onnx", "in.npz", "w.npz")
    assert "did not write" in refused("predict", "m.onnx", "in.npz", "data.npz")
    assert "did not write" in refused("convert", "m.onnx", "model.onnx")
    (tmp_path / "out.npz").touch()
    for _ in range(2):
        wring("predict", "m.onnx", "in.npz", "out.npz")
        wring("convert", "m.onnx", "new.onnx")
        wring("convert", "m.onnx", "paddle/")
    assert (tmp_path / "new.onnx.partial").read_text() == "mine"
    np.savez(tmp_path / "out.npz", mine=[1])
    assert "did not write" in refused("predict", "m.onnx", "in.npz", "out.npz")


def test_own_outputs_are_known_without_extended_attributes(classifier, tmp_path):
    (tmp_path / "ram").mkdir()
    mounted = ["unshare", "--mount", "sh", "-c"]
    mount = "mount -t ramfs none ram"
    if subprocess.run([*mounted, mount], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("it needs the right to mount a file system")
    convert = '"$0" convert model.onnx ram/new.onnx >&2; echo $?'
    script = f"{mount}; {convert}; {convert}; cp model.onnx ram/new.onnx; {convert}"
    done = subprocess.run([*mounted, script, PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "0", "2"]


@pytest.mark.parametrize("seed", range(6))
def test_no_command_changes_a_file_that_wring_did_not_write(
    wring, write_recipe, classifier, tmp_path, seed
):
    draw = random.Random(seed)
    folders = [".", "a", "b", "to_a", f"a/{CASE}"]
    names = [*RUN_FILES, "model.onnx.data", "report.csv", "junit.xml", "case.json", "x.npz"]
    names += ["inference.pdmodel", "inference.pdiparams", "checkpoints/step-1.checkpoint"]
    (tmp_path / "model.onnx").rename(tmp_path / "first.onnx")
    for folder in ("a", "b"):
        save_with_data(
            tmp_path / "first.onnx", tmp_path / folder / "net.onnx", draw.choice(names[5:10])
        )
    (tmp_path / "to_a").symlink_to("a")
    np.savez(tmp_path / "in.npz", image=classifier.images)
    theirs = snapshot(tmp_path)

    def a_path():
        return f"{draw.choice(folders)}/{draw.choice(names)}"

    def a_model():
        found = sorted(path.relative_to(tmp_path) for path in tmp_path.glob("*/*.onnx"))
        return str(draw.choice([*found, "first.onnx"]))

    def add_a_file():
        path = tmp_path / a_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.parent.resolve() / path.name
        if path in theirs:
            return
        path.unlink(missing_ok=True)
        if draw.random() < 0.3:
            path.symlink_to(tmp_path / "first.onnx")
        else:
            path.write_text(f"mine {draw.random()}")
        theirs[path] = snapshot(path.parent)[path]

    def a_command():
        step = draw.choice(["quantize", {"distill": {"teacher": a_model(), "iterations": 1}}])
        job = {"model": a_model(), "data": classifier.recipe["data"], "default_gate": False}
        way = {"steps": [step], "format": draw.choice(["onnx", "onnx", "paddle"])}
        output = {"output": draw.choice(folders)}
        matrix = {"models": [job | {"name": "small"}], "recipes": [way | {"name": "int8"}]}
        return draw.choice(
            [
                ["run", write_recipe(job | way | output, "one.yaml"), "--fresh"],
                ["run", tmp_path / "one.yaml"],
                ["bench", write_recipe(matrix | output | {"timing": False}, "many.yaml")],
                ["predict", job["model"], "in.npz", a_path()],
                ["convert", job["model"], draw.choice([a_path(), draw.choice(folders)])],
            ]
        )

    statuses = set()
    for _ in range(20):
        if draw.random() < 0.3:
            add_a_file()
        command = a_command()
        statuses.add(wring(*command, status=None).returncode)
        now = snapshot(tmp_path)
        assert {path: now.get(path) for path in theirs} == theirs, command
    assert statuses == {0, 2}
