"""The commands, their exit status, and what they leave in the output folder."""

import fcntl
import json
import os
import platform
import pty
import subprocess
import sys
import termios
import time

import numpy as np
import onnxruntime
import pytest
import yaml
from checkout import PROGRAM, ROOT, SANITIZER
from quantized import normal
from wording import lacks

RESULT_FILES = ["model.onnx", "recipe.yaml", "report.html", "report.json", "wring.log"]
MULTIPLY_ADDS = 8 * 8 * 8 * 27 + 16 * 4 * 4 * 32 + 10 * 256  # of the classifier


def run_in_onnx_runtime(model, **inputs):
    return onnxruntime.InferenceSession(model).run(None, inputs)[0]


def score_by_command(folder, original, compressed):
    """A `command` metric that gives the two models these scores."""
    (folder / "my score.py").write_text(
        f"import sys\nprint({compressed!r} if 'out' in sys.argv[-1].split('/') else {original!r})\n"
    )
    return {"metric": "command", "command": f"{sys.executable} -S 'my score.py'"}


def test_run_reports_what_onnx_runtime_measures(wring, write_recipe, classifier, tmp_path):
    done = wring("run", write_recipe(classifier.recipe), ranks=2)
    report = classifier.report()
    original = run_in_onnx_runtime(tmp_path / "model.onnx", image=classifier.images)
    written = run_in_onnx_runtime(tmp_path / "out/model.onnx", image=classifier.images)

    assert sorted(classifier.result()) == sorted(report["files"]) == RESULT_FILES
    assert (report["format"], report["ranks"], report["target"]) == (1, 2, "onnxruntime")
    assert [each["name"] for each in report["metrics"]] == ["top1", "top5", "agreement", "sqnr"]
    assert report["metric"]["baseline"] == 0.7
    assert report["metric"]["compressed"] == np.mean(written.argmax(1) == classifier.labels)
    sqnr = 10 * np.log10(np.sum(original**2) / np.sum((original - written) ** 2))
    assert report["sqnr_db"] == pytest.approx(sqnr, abs=0.5)
    assert report["macs"] == {"baseline": MULTIPLY_ADDS, "compressed": MULTIPLY_ADDS}
    assert report["size_bytes"] == {
        "baseline": (tmp_path / "model.onnx").stat().st_size,
        "compressed": (tmp_path / "out/model.onnx").stat().st_size,
    }
    assert {"conv1", "conv2", "head"} <= {layer["name"] for layer in report["steps"][0]["layers"]}
    assert done.stdout.count("top1") == 1
    assert lacks(done.stdout, "calibrating")
    assert done.stderr.count("calibrating") == 1
    assert "calibrating" in (tmp_path / "out/wring.log").read_text()


def test_idle_ranks_change_nothing(wring, write_recipe, classifier):
    recipe = write_recipe(classifier.recipe)
    two_samples = ["--set", "data.calibration.limit=2", "--set", "data.eval.limit=2"]
    wring("run", recipe, *two_samples)
    wring("run", *two_samples, recipe, "--output", "three", "--fresh", ranks=3)
    assert classifier.result()["model.onnx"] == classifier.result("three")["model.onnx"]
    assert classifier.report()["metrics"] == classifier.report("three")["metrics"]


@pytest.mark.parametrize("batch_size", [1, 3, 10])
def test_batch_size_does_not_change_the_score(wring, write_recipe, classifier, batch_size):
    wring("run", write_recipe(classifier.recipe), "--set", f"data.eval.batch_size={batch_size}")
    metric = classifier.report()["metric"]
    assert (metric["baseline"], metric["compressed"]) == (0.7, 0.7)


def test_the_filled_in_recipe_gives_the_same_model(wring, write_recipe, classifier, tmp_path):
    recipe = "model: model.onnx\ndata: {calibration: data.npz}\nsteps: [quantize]\nseed: 3\n"
    overrides = ["--set", "steps.quantize.calibrator=avg", "--set", "data.calibration.limit=4"]
    wring("run", write_recipe(recipe, "int8.yaml"), *overrides)
    first = classifier.result("out/int8")
    filled = yaml.safe_load(first["recipe.yaml"])
    assert filled["model"] == str(tmp_path / "model.onnx")
    assert filled["steps"][0]["quantize"]["calibrator"] == "avg"
    assert filled["steps"][0]["quantize"]["weight_bits"] == 8

    (tmp_path / "out/int8/model.onnx").unlink()
    wring("run", "int8/recipe.yaml", cwd=tmp_path / "out")
    assert classifier.result("out/int8")["model.onnx"] == first["model.onnx"]
    assert yaml.safe_load(classifier.result("out/int8")["recipe.yaml"]) == filled


def test_without_eval_data_no_labels_are_scored(wring, write_recipe, classifier):
    classifier.recipe["data"] = {"calibration": "data.npz", "train": "never opened"}
    done = wring("run", write_recipe(classifier.recipe))
    assert classifier.report()["metric"]["name"] == "agreement"
    assert "10 samples of data.calibration" in done.stdout


def test_without_labels_the_models_are_compared(wring, write_recipe, classifier, tmp_path):
    np.save(tmp_path / "images.npy", classifier.images)
    wring("run", write_recipe(classifier.recipe), "--set", "data.eval=images.npy")
    names = [each["name"] for each in classifier.report()["metrics"]]
    assert names == ["agreement", "sqnr", "cosine"]


ROWS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)
PRODUCT = "g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": (4, 3)}
SCALAR = "g (float[N, 4] x) => (float[N] y) { y = MatMul(x, w) }", {"w": (4,)}
UNBATCHED = (
    "g (float[1, 4] x) => (float[3] y) { row = MatMul(x, w) y = Squeeze(row) }",
    {"w": (4, 3)},
)
DENOISER = "g (float[N, 4] x) => (float[N, 4] y) { y = Tanh(x) }", {}
VOCODER = "g (float[N, T] x) => (float[N, S] y) { y = Concat<axis = 1>(x, x) }", {}
DETECTOR = (
    """g (float[1, 4] x) => (float[K, 3] y) {
        boxes = Unsqueeze(x, zero)
        kept = NonMaxSuppression(boxes, scores, one)
        y = Cast<to = 1>(kept)
    }""",
    {"zero": np.array([0]), "one": np.array([1]), "scores": np.ones((1, 1, 1), np.float32)},
)


@pytest.mark.parametrize(
    ("model", "labels", "expected"),
    [
        (PRODUCT, np.arange(6) % 3, "top1 agreement sqnr"),
        (PRODUCT, np.eye(3)[np.arange(6) % 3], "top1 agreement sqnr"),
        (UNBATCHED, np.arange(6) % 3, "top1 agreement sqnr"),
        (PRODUCT, None, "sqnr cosine agreement"),
        (PRODUCT, ROWS[:, :3], "sqnr cosine agreement"),
        (SCALAR, np.arange(6.0), "sqnr"),
        (DENOISER, None, "sqnr cosine"),
        (VOCODER, None, "sqnr cosine"),
        (DETECTOR, None, "sqnr"),
    ],
)
def test_default_metrics_suit_the_output(
    wring, write_recipe, write_model, tmp_path, model, labels, expected
):
    write_model(*model)
    np.savez(tmp_path / "rows.npz", x=ROWS, **({} if labels is None else {"labels": labels}))
    done = wring("run", write_recipe("model: model.onnx\noutput: out\ndata: {eval: rows.npz}"))
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [each["name"] for each in report["metrics"]] == expected.split()
    assert ("only compared" in done.stderr) == ("top1" not in expected)
    assert ("name a metric" in done.stderr) == (labels is not None and "top1" not in expected)


def test_settings_that_can_have_no_effect_are_warned_of(wring, write_recipe, classifier):
    recipe = write_recipe(classifier.recipe | {"evaluate": {"max_drop": 0.5}})
    assert lacks(wring("check", recipe).stderr, "warning")
    overrides = ["--set", "data.eval.preprocess.mean=0.5", "--set", "evaluate.max_drop=1"]
    messages = wring("check", recipe, *overrides).stderr
    assert "data.eval: `preprocess` applies only to images" in messages
    assert "for 1%, write 0.01" in messages


@pytest.mark.skipif(bool(SANITIZER), reason="sanitizers hold freed memory back")
def test_memory_does_not_grow_with_the_samples(wring, write_recipe, write_model, tmp_path):
    layers = " ".join(f"x{i + 1} = Conv<pads = [1, 1, 1, 1]>(x{i}, w{i})" for i in range(8))
    write_model(
        f"g (float[N, 1, 16, 16] x0) => (float[N, 16, 16, 16] x8) {{ {layers} }}",
        {f"w{i}": (16, 16 if i else 1, 3, 3) for i in range(8)},
    )
    np.save(tmp_path / "x.npy", normal(1000, 1, 16, 16))
    # A command runs after both passes, as a child of wring.
    (tmp_path / "peak.sh").write_text("awk '/VmHWM/ {print $2}' /proc/$PPID/status")

    def peak_kilobytes(samples):
        split = {"path": "x.npy", "batch_size": 2, "limit": samples}
        recipe = {"model": "model.onnx", "output": "out", "threads": 1, "steps": ["quantize"]}
        recipe["data"] = {"calibration": split, "eval": split}
        wring("run", write_recipe(recipe | {"evaluate": {"command": "sh peak.sh"}}))
        return json.loads((tmp_path / "out/report.json").read_text())["metric"]["compressed"]

    # The mapped file adds 1 MB. Keeping even one layer's outputs would add 16 MB.
    assert peak_kilobytes(1000) - peak_kilobytes(10) < 6000


def test_a_missed_gate_gives_status_3_and_the_model(wring, write_recipe, classifier):
    classifier.recipe["steps"] = [{"quantize": {"weight_bits": 2}}]
    classifier.recipe["metrics"] = ["top1", {"metric": "cosine", "max_drop": 1e-6}]
    done = wring("run", write_recipe(classifier.recipe), ranks=2, status=3)
    assert sorted(classifier.result()) == RESULT_FILES
    assert [each["passed"] for each in classifier.report()["metrics"][:2]] == [None, False]
    assert "MISSED" in done.stdout
    assert done.stderr.count("gate missed") == 1


@pytest.mark.parametrize(
    ("keys", "compressed", "drop", "status"),
    [
        ({"max_drop": 0.01}, 0.9, 0.01, 0),
        ({"max_relative_drop": 0.01}, 0.9, 0.01, 3),
        ({"max_drop": 0.01, "higher_is_better": False}, 0.95, 0.04, 3),
    ],
)
def test_gates_on_a_command(
    wring, write_recipe, classifier, tmp_path, keys, compressed, drop, status
):
    del classifier.recipe["data"]["eval"]
    classifier.recipe["evaluate"] = score_by_command(tmp_path, 0.91, compressed) | keys
    wring("run", write_recipe(classifier.recipe), status=status, cwd="/")
    assert classifier.report()["metric"]["drop"] == pytest.approx(drop)


def test_a_new_result_replaces_only_the_old_one(wring, write_recipe, classifier, tmp_path):
    recipe = write_recipe(classifier.recipe)
    wring("run", recipe)
    (tmp_path / "out/notes.txt").write_text("mine")
    earlier = classifier.result()
    wring("run", recipe, "--set", "steps.quantize.weight_bits=5")
    assert sorted(classifier.result()) == sorted(["notes.txt", *RESULT_FILES])
    assert classifier.result()["model.onnx"] != earlier["model.onnx"]


def test_a_run_with_no_steps_only_evaluates(wring, write_recipe, classifier):
    recipe = write_recipe(classifier.recipe)
    wring("run", recipe)
    earlier = classifier.result()
    assert "holds a compressed model" in wring("run", recipe, "--set", "steps=[]", status=2).stderr
    assert classifier.result() == earlier

    wring("run", recipe, "--set", "steps=[]", "--output", "plain")
    assert sorted(classifier.result("plain")) == RESULT_FILES[1:]
    report = classifier.report("plain")
    assert (report["metric"]["drop"], report["sqnr_db"], report["steps"]) == (0, None, [])


def test_a_killed_run_leaves_the_earlier_result(
    wring, start_wring, write_recipe, classifier, tmp_path
):
    recipe = write_recipe(classifier.recipe)
    wring("run", recipe)
    earlier = classifier.result()
    # The command runs once the new model is staged, and lasts as long as wring does.
    (tmp_path / "wait.sh").write_text("touch started; while kill -0 $PPID; do sleep 0.05; done")
    overrides = ["--set", "steps.quantize.weight_bits=4", "--set", "evaluate.command=sh wait.sh"]
    process = start_wring("run", recipe, *overrides)
    deadline = time.monotonic() + 60
    while not (tmp_path / "started").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)

    assert "another run of wring" in wring("run", recipe, status=2).stderr
    # Other hosts see only a lock on an ordinary file.
    with (tmp_path / "out/.wring-lock").open("r+") as lock, pytest.raises(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    process.kill()
    process.wait()
    assert classifier.result() == earlier | {".wring-staging": None, ".wring-lock": b""}
    wring("run", recipe)
    assert sorted(classifier.result()) == RESULT_FILES


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it lowers an x86 instruction set")
def test_a_rank_on_an_older_cpu_is_noticed(wring, write_recipe, classifier):
    arguments = ["run", write_recipe(classifier.recipe)]
    second = ["env", "ONEDNN_MAX_CPU_ISA=SSE41", PROGRAM, *arguments]
    messages = wring(*arguments, ":", "-n", 1, *second, ranks=1, status=1).stderr
    assert messages.count("different kinds of CPU") == 1
    assert messages.count("rank 1: ") == messages.count("needs an x86 processor with AVX2") == 1


def test_an_output_folder_that_is_not_shared_is_noticed(wring, write_recipe, classifier, tmp_path):
    # The second rank gets another folder behind the same path.
    (tmp_path / "elsewhere").mkdir()
    arguments = ["run", write_recipe(classifier.recipe), "--output", "/proc/self/cwd/out"]
    second = ["env", "-C", "elsewhere", PROGRAM, *arguments]
    messages = wring(*arguments, ":", "-n", 1, *second, ranks=1, status=2).stderr
    assert messages.count("a file system that all hosts share") == 1
    assert lacks(messages, "calibrating")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranks", [None, 2])
def test_progress_is_a_bar_on_a_terminal_only(wring, write_recipe, classifier, ranks):
    recipe = write_recipe(classifier.recipe)
    assert lacks(wring("run", recipe, ranks=ranks).stderr, "%")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 50))
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "wb") as stderr:
        wring("run", recipe, ranks=ranks, stderr=stderr)
        bars = [line for line in shown.read(1 << 16).splitlines() if b"%" in line]
    assert any(b"100%" in line for line in bars)
    assert max(map(len, bars)) < 50


def test_check_prints_the_plan_and_writes_nothing(wring, write_recipe, classifier, tmp_path):
    recipe = write_recipe(classifier.recipe)
    plan = wring("check", recipe, "--set", "steps.quantize.exclude=head").stdout
    assert "10 samples in 5 batches" in plan
    assert "1 to calibrate, 1 to evaluate" in plan
    assert any("head" in line and "exclude" in line for line in plan.splitlines())
    assert not (tmp_path / "out").exists()


def test_multiply_adds_follow_the_data_where_shapes_vary(
    wring, write_recipe, write_model, classifier, tmp_path
):
    write_model("g (float[N, T, 8] x) => (float[N, T, 4] y) { y = MatMul(x, w) }", {"w": (8, 4)})
    np.save(tmp_path / "x.npy", normal(6, 5, 8))
    wring("run", write_recipe(classifier.recipe), "--set", "data={calibration: x.npy}")
    assert classifier.report()["macs"] == {"baseline": 5 * 8 * 4, "compressed": 5 * 8 * 4}


def test_inspect(wring, write_recipe, write_model, classifier):
    rows = [line.split() for line in wring("inspect", "model.onnx").stdout.splitlines()]
    facts = {row[0]: " ".join(row[1:]) for row in rows if row}
    assert facts["image"] == "float32 [N, 3, 8, 8]"
    assert (facts["opset"], facts["Conv"], facts["quantized"]) == ("17", "2", "no")
    assert facts["parameters"].startswith(f"{8 * 28 + 16 * 33 + 10 * 257} ")
    assert facts["multiply-adds"].startswith(f"{MULTIPLY_ADDS} ")
    assert "unsupported" not in facts

    wring("run", write_recipe(classifier.recipe))
    assert "quantized yes" in " ".join(wring("inspect", "out/model.onnx").stdout.split())
    odd = write_model("g (float[2] x) => (float[2] y) { y = com.example.Mystery(x) }")
    assert "Mystery" in wring("inspect", odd).stdout.split("unsupported")[1]


def test_inspect_counts_layers_whose_shapes_inference_loses(wring, write_model):
    text = """g (float[N, T, 8] x) => (float[N, T, 4] y) {
        sizes = Shape(x) same = Abs(sizes) a = Reshape(x, same) y = MatMul(a, w)
    }"""
    printed = wring("inspect", write_model(text, {"w": (8, 4)})).stdout
    assert "multiply-adds 32 " in " ".join(printed.split())


def test_predict_matches_onnx_runtime(wring, classifier, tmp_path):
    np.savez(tmp_path / "in.npz", image=classifier.images.astype(np.float64))
    wring("predict", "model.onnx", "in.npz", "out.npz")
    expected = run_in_onnx_runtime(tmp_path / "model.onnx", image=classifier.images)
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["scores"], expected, atol=1e-5)


def test_predict_converts_integers_only_without_loss(wring, write_model, tmp_path):
    write_model("g (int8[2] x) => (int8[2] y) { y = Identity(x) }")
    np.savez(tmp_path / "fits.npz", x=[-3.0, 127.0])
    np.savez(tmp_path / "overflows.npz", x=[1, 128])
    wring("predict", "model.onnx", "fits.npz", "out.npz")
    assert "int8" in wring("predict", "model.onnx", "overflows.npz", "out.npz", status=2).stderr
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [-3, 127]


def test_help_and_version(wring):
    assert all(name in wring("--help").stdout for name in ["run", "check", "inspect", "predict"])
    assert "--set" in wring("run", "--help").stdout
    version = wring("--version").stdout
    assert version.startswith("wring 0.")
    assert wring("--version", ranks=2).stdout == version


def test_the_toolchain_is_never_installed_over_other_files(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/thesis.txt").touch()
    (tmp_path / "micromamba").write_text("#!/bin/sh\nexit 99\n")
    (tmp_path / "micromamba").chmod(0o755)
    changes = {"WRING_ENV": str(tmp_path / "mine"), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        [ROOT / "launch/build"], env=os.environ | changes, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "would erase it" in done.stderr
