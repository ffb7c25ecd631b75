"""Which checkpoints a run uses, and what it does with bad ones."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkout import BUILD
from PIL import Image
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught, result_in, reused_in
from wording import lacks

STORED = Path(__file__).parent / "checkpoints"


@pytest.fixture
def chain(classifier, write_recipe):
    """Three steps, which read nothing; `train` and a teacher; and `calibration`."""
    folder = classifier.folder
    for name in ("calibration", "train", "eval"):
        shutil.copy(folder / "data.npz", folder / f"{name}.npz")
    teacher = onnx.load(folder / "model.onnx")
    onnx.save(teacher, folder / "teacher.onnx", save_as_external_data=True, location="weights")
    steps = [
        {"sparsify": {"ratio": 0.2}},
        {"distill": {"teacher": "teacher.onnx", "iterations": 2, "learning_rate": 0.0001}},
        {"quantize": {}},
    ]
    data = {name: {"path": f"{name}.npz"} for name in ("calibration", "train", "eval")}
    return write_recipe(classifier.recipe | {"data": data, "steps": steps})


def flip_a_bit(path, place):
    """Keeps the size and the time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def reverse_samples(path):
    np.savez(path, **{name: values[::-1] for name, values in dict(np.load(path)).items()})


@pytest.mark.parametrize(
    ("change", "reused", "cause"),
    [
        ("threads=1", 3, None),
        ("evaluate={metric: top1, max_drop: 1}", 3, None),
        ("steps.quantize.calibrator=kl", 2, "its settings"),
        ("data.calibration.batch_size=3", 2, "data.calibration"),
        ("data.train.shuffle=false", 1, "data.train"),
        ("steps.sparsify.ratio=0.3", 0, "its settings"),
        ("seed=1", 0, "seed"),
        ("target=arm", 0, "target"),
        (lambda folder: reverse_samples(folder / "eval.npz"), 3, None),
        (lambda folder: reverse_samples(folder / "calibration.npz"), 2, "data.calibration"),
        (lambda folder: flip_a_bit(folder / "weights", 40), 1, "its settings"),
        (lambda folder: flip_a_bit(folder / "model.onnx", 5000), 0, "the model"),
    ],
)
def test_only_the_steps_that_a_change_affects_are_redone(
    tmp_path, wring, chain, change, reused, cause
):
    wring("run", chain)
    arguments = ["--set", change] if isinstance(change, str) else change(tmp_path) or []
    messages = wring("run", chain, *arguments).stderr
    assert reused_in(tmp_path / "out") == [step < reused for step in range(3)]
    if cause:
        assert f"step {reused + 1}, " in messages
        assert f"starts again; changed since its checkpoint: {cause}\n" in messages
    wring("run", chain, *arguments, "--output", "whole")
    assert result_in(tmp_path / "out") == result_in(tmp_path / "whole")


def test_steps_may_be_added_and_removed(tmp_path, wring, chain):
    wring("run", chain, "--set", "steps=[{sparsify: {ratio: 0.2}}]")
    first = result_in(tmp_path / "out")
    wring("run", chain)
    assert reused_in(tmp_path / "out") == [True, False, False]
    wring("run", chain, "--output", "whole")
    assert result_in(tmp_path / "out") == result_in(tmp_path / "whole")
    wring("run", chain, "--set", "steps=[{sparsify: {ratio: 0.2}}]")
    assert (result_in(tmp_path / "out"), reused_in(tmp_path / "out")) == (first, [True])


def test_inputs_may_move_and_fresh_starts_again(tmp_path, tmp_path_factory, wring, chain):
    wring("run", chain)
    moved = tmp_path_factory.mktemp("moved") / "job"
    shutil.copytree(tmp_path, moved, copy_function=shutil.copy)
    wring("run", moved / chain.name)
    assert reused_in(moved / "out") == [True] * 3
    (moved / "out/checkpoints/mine.txt").write_text("kept")
    wring("run", moved / chain.name, "--fresh")
    assert reused_in(moved / "out") == [False] * 3
    assert (moved / "out/checkpoints/mine.txt").exists()


@pytest.mark.parametrize("source", ["images", "list.txt"])
def test_a_changed_image_or_label_is_noticed(tmp_path, wring, write_recipe, classifier, source):
    def paint(name, level):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (level, 9, 99)).save(tmp_path / name)

    def is_reused():
        wring("run", "recipe.yaml")
        return reused_in(tmp_path / "out") == [True]

    paint("images/b/0.png", 0)
    paint("images/c/1.png", 200)
    (tmp_path / "list.txt").write_text("images/b/0.png 0\nimages/c/1.png 1\n")
    data = {"train": source, "classes": "bytewise"}
    write_recipe(
        classifier.recipe | {"data": data, "steps": [{"train": {}}], "default_gate": False}
    )
    assert [is_reused(), is_reused()] == [False, True]
    paint("images/c/1.png", 201)
    assert not is_reused()
    (tmp_path / "list.txt").write_text("images/b/0.png 0\nimages/c/1.png 0\n")
    if source == "images":
        (tmp_path / "images/c/1.png").rename(tmp_path / "images/b/1.png")
    assert not is_reused()


def test_a_steps_paddle_model_counts_with_the_params_that_it_names(tmp_path, wring, write_recipe):
    model = STORED.parent / "paddle/v2/separate"
    wide = shutil.copytree(model, tmp_path / "wide")
    (wide / "__model__").rename(wide / "wide.pdmodel")
    step = {"subnet": {"supernet": {"path": "wide/wide.pdmodel", "params": "wide"}}}
    write_recipe({"model": model, "output": "out", "steps": [step]})
    for changes, is_reused in [(False, False), (False, True), (True, False)]:
        if changes:
            flip_a_bit(wide / "head.w", -4)
        wring("run", "recipe.yaml")
        assert reused_in(tmp_path / "out") == [is_reused]


def test_weights_that_a_step_left_alone_are_not_stored(tmp_path, wring, write_recipe, write_model):
    model = write_model(
        "g (int64[N] id) => (float[N, 64] y) { y = Gather(table, id) }", {"table": (20000, 64)}
    )
    write_recipe({"model": model, "output": "out", "steps": [{"quantize_embeddings": {}}]})
    wring("run", "recipe.yaml")
    first = result_in(tmp_path / "out")
    assert (tmp_path / "out/checkpoints/step-1.checkpoint").stat().st_size < 200_000
    wring("run", "recipe.yaml", ranks=2)
    assert (result_in(tmp_path / "out"), reused_in(tmp_path / "out")) == (first, [True])


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: flip_a_bit(path, 8),
        lambda path: flip_a_bit(path, -1000),
    ],
    ids=["empty", "cut", "format", "content"],
)
def test_a_damaged_checkpoint_gives_way_to_an_earlier(tmp_path, wring, chain, damage):
    catching = f"metrics=[{{metric: top1}}, {KEEP_A_COPY}]"
    wring("run", chain, "--set", catching, "--set", f"checkpoint={AT_EVERY_CHANCE}")
    caught, expected = Caught.after_run(tmp_path), result_in(tmp_path / "out")
    again = ["run", chain, "--set", "metrics=[{metric: top1}]"]

    damage(tmp_path / "out/checkpoints/step-3.checkpoint")
    assert "step-3.checkpoint: this checkpoint is damaged" in wring(*again).stderr
    assert reused_in(tmp_path / "out") == [True, True, False]
    assert result_in(tmp_path / "out") == expected

    last = caught.names.index("step-2.checkpoint") - 1
    caught.put_back(last, tmp_path / "out")
    damage(tmp_path / "out/checkpoints" / caught.names[last])
    assert (
        f"resuming from {tmp_path}/out/checkpoints/{caught.names[last - 1]}" in wring(*again).stderr
    )
    assert result_in(tmp_path / "out") == expected


def with_room_for(size):
    """Makes a write fail past `size`, as on a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return {"preexec_fn": limit}


def test_a_full_disk_damages_nothing(tmp_path, wring, start_wring, chain):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("out/**/*") if path.is_file()}

    wring("run", chain)
    before = contents()
    again = ["run", chain, "--set", "steps.distill.iterations=3", "--set", "checkpoint=0"]
    messages = wring(*again, status=1, **with_room_for(4000)).stderr
    assert "cannot write the checkpoint (File too large); the job goes on" in messages
    assert contents() == before

    process = start_wring(*again[:3], "steps.distill.iterations=9999999", **with_room_for(4000))
    next(line for line in process.stderr if line.startswith("training:"))
    process.send_signal(signal.SIGUSR1)
    assert "error: " in process.communicate(timeout=60)[1]
    assert (process.returncode, contents()) == (1, before)


def test_a_job_ends_well_though_no_checkpoint_can_be_written(tmp_path, wring, chain):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/checkpoints").write_text("mine")
    assert "cannot write the checkpoint" in wring("run", chain, "--set", "checkpoint=0").stderr
    assert (tmp_path / "out/checkpoints").read_text() == "mine"


def test_checkpoints_can_be_turned_off(tmp_path, wring, chain):
    wring("run", chain, "--set", "checkpoint=false")
    assert not (tmp_path / "out/checkpoints").exists()
    wring("run", chain)
    wring("run", chain, "--set", "checkpoint=false")
    assert reused_in(tmp_path / "out") == [False] * 3


def test_only_the_last_few_are_kept(tmp_path, wring, chain):
    wring(
        "run", chain, "--set", f"evaluate={KEEP_A_COPY}", "--set", "checkpoint={every: 0, keep: 3}"
    )
    assert len(list(tmp_path.glob("kept/progress-*"))) == 3


@pytest.mark.parametrize("every", ["soon", "10 epochs", "-1", "-1m", "1h30", "1:30", "nan m", "''"])
def test_other_times_are_refused(wring, chain, every):
    messages = wring("check", chain, "--set", f"checkpoint.every={every}", status=2).stderr
    assert "checkpoint.every" in messages


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*/*/")), ids=lambda path: path.name)
def test_the_checkpoints_of_every_release_open(tmp_path, wring, stored):
    shutil.copytree(stored, tmp_path / "out/checkpoints")
    # Its labels are random.
    arguments = ["--output", "out", "--set", "default_gate=false"]
    messages = wring("run", stored.parent / "recipe.yaml", *arguments).stderr
    assert "going on after" in messages
    assert reused_in(tmp_path / "out").count(True) == int(next(stored.glob("step-*")).stem[-1])


@pytest.mark.parametrize(
    ("job", "was_right"), [("padded", False), ("photos", False), ("named", True)]
)
def test_a_step_is_redone_if_its_release_misread_the_data(tmp_path, wring, job, was_right):
    stored = STORED / "misread-by-format-1"
    (tmp_path / "out/checkpoints").mkdir(parents=True)
    shutil.copy(stored / f"{job}.checkpoint", tmp_path / "out/checkpoints/step-1.checkpoint")
    messages = wring("run", stored / f"{job}.yaml", "--output", "out").stderr
    assert reused_in(tmp_path / "out") == [was_right]
    assert ("how data.calibration is read, which was wrong" in messages) != was_right


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ("steps.quantize.weight_bits=8", 2),
        ("steps.quantize.weight_bits=7", 1),
        ("steps.prune={keep_macs: 0.5}", 0),
        ("data.calibration.batch_size=3", 0),
    ],
)
def test_a_released_checkpoint_serves_only_its_own_keys(tmp_path, wring, change, reused):
    shutil.copytree(STORED / "format-1/training", tmp_path / "out/checkpoints")
    shutil.copy(STORED / "format-1/calibrating/step-1.checkpoint", tmp_path / "out/checkpoints")
    arguments = ["--output", "out", "--set", "default_gate=false", "--set", change]
    wring("run", STORED / "format-1/recipe.yaml", *arguments)
    assert reused_in(tmp_path / "out").count(True) == reused


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
@pytest.mark.parametrize(
    ("keys", "goes_on"),
    [("", True), (", learning_rate: 0.0001", True), (", learning_rate: 0.001", False)],
)
def test_unfinished_training_keeps_its_former_rate(tmp_path, wring, folder, keys, goes_on):
    shutil.copytree(STORED / folder / "training", tmp_path / "out/checkpoints")
    step = f"steps.train={{iterations: 4{keys}}}"
    arguments = ["--output", "out", "--set", "default_gate=false", "--set", step]
    messages = wring("run", STORED / folder / "recipe.yaml", *arguments).stderr
    assert ("training: going on after step" in messages) == goes_on
    assert lacks(messages, "a trial of")
    curve = result_in(tmp_path / "out")[1][-1]["training"]["curve"]
    assert (curve[1]["learning_rate"] == 0.0001) == goes_on
    assert curve[-1]["learning_rate"] < curve[1]["learning_rate"]


def test_a_released_sensitivity_file_opens(tmp_path, wring):
    stored = STORED / "format-1/prune.sensitivity.json"
    step = f"steps=[{{prune: {{keep_macs: 0.5, criterion: l1, sensitivity: {stored}}}}}]"
    arguments = ["--output", "out", "--set", "default_gate=false", "--set", step]
    wring("run", STORED / "format-1/recipe.yaml", *arguments)
    before, after = (
        json.loads(path.read_text()) for path in (stored, tmp_path / "out" / stored.name)
    )
    assert (before["format"], after["format"], after["groups"]) == (1, 2, before["groups"])


def test_writing_a_default_out_changes_nothing(tmp_path, wring, chain):
    wring("run", chain)
    wring("run", "out/recipe.yaml")
    assert reused_in(tmp_path / "out") == [True] * 3


def test_a_job_that_goes_on_with_other_hardware_says_so(classifier, wring, chain, monkeypatch):
    def warnings():
        wring("run", chain)
        return [line for line in classifier.report()["warnings"] if "other hardware" in line]

    with monkeypatch.context() as patch:
        patch.setenv("WRING_PROGRAM", str(BUILD / "tests/emulated_wring"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        assert warnings() == warnings() == []
    assert len(warnings()) == 1
