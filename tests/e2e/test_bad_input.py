"""Bad input gives status 2 and one message, stops every rank, and damages no earlier result."""

import numpy as np
import pytest
from PIL import Image
from wording import lacks

RECIPE = """\
model: model.onnx
output: out
data:
  calibration: {path: data.npz, batch_size: 2}
  eval: {path: data.npz, batch_size: 2}
steps:
  - quantize:
      calibrator: kl
"""


@pytest.fixture
def refused(wring, write_recipe, classifier):
    """Runs RECIPE, with `old` replaced by `new`, over an earlier result; gives the one message."""
    wring("run", write_recipe(RECIPE))
    earlier = classifier.result()

    def run(old="", new="", *arguments, ranks=None, status=2, before_work=True):
        assert old in RECIPE
        write_recipe(RECIPE.replace(old, new, 1))
        done = wring("run", "recipe.yaml", *arguments, ranks=ranks, status=status)
        (message,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
        assert done.stdout == ""
        assert lacks(done.stderr, "calibrating") == before_work
        assert classifier.result() == earlier
        return message

    return run


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_misspelt_key(refused):
    message = refused("calibrator", "calibator", ranks=2)
    assert "recipe.yaml:8: unknown key 'calibator'" in message
    assert "did you mean 'calibrator'?" in message


def test_a_missing_recipe(wring):
    assert wring("run", "absent.yaml", ranks=2, status=2).stderr.count("absent.yaml") == 1


@pytest.mark.parametrize("name", ["model.onnx", "data.npz"])
def test_a_truncated_or_missing_file(refused, tmp_path, name):
    truncate(tmp_path / name)
    assert name in refused(ranks=2)
    (tmp_path / name).unlink()
    assert name in refused(ranks=2)


def test_data_of_the_wrong_shape(refused, classifier, tmp_path):
    np.savez(tmp_path / "small.npz", image=classifier.images[:, :, :7])
    message = refused("data.npz", "small.npz", ranks=2)
    assert "small.npz" in message
    assert "3, 7, 8]" in message
    assert "3, 8, 8]" in message


def test_a_label_out_of_range_in_the_last_batch(refused, classifier, tmp_path):
    classifier.labels[9] = 10
    np.savez(tmp_path / "data.npz", image=classifier.images, labels=classifier.labels)
    assert "data.npz: labels[9]" in refused(ranks=2)


def test_a_damaged_image_that_only_one_rank_reads(refused, tmp_path):
    (tmp_path / "images").mkdir()
    for index in range(4):
        pixels = np.random.default_rng(index).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"images/{index}.png")
    truncate(tmp_path / "images/3.png")
    assert "3.png" in refused("data.npz", "images", ranks=3, before_work=False)


def test_a_sample_that_the_model_fails_on_is_located(wring, write_recipe, write_model, tmp_path):
    write_model(
        "g (int64[N] ids) => (float[N, 3] y) { [lookup] e = Gather(table, ids) y = MatMul(e, w) }",
        {"table": (5, 4), "w": (4, 3)},
    )
    (tmp_path / "batches").mkdir()
    np.savez(tmp_path / "batches/a.npz", ids=[0, 1])
    np.savez(tmp_path / "batches/b.npz", ids=[2, 77])
    recipe = write_recipe("model: model.onnx\ndata: {calibration: batches}\nsteps: [quantize]")
    for done in [
        wring("run", recipe, ranks=2, status=2),
        wring("predict", "model.onnx", "batches/b.npz", "out.npz", status=2),
    ]:
        (message,) = [line for line in done.stderr.splitlines() if line.startswith("error: ")]
        assert all(part in message for part in ["b.npz", "lookup", "77"])


def test_a_mistake_in_the_last_step_is_found_before_the_first_starts(refused):
    steps = "exclude: [head]\n  - quantize: {exclude: [no_such_layer]}"
    assert "no_such_layer" in refused("calibrator: kl", steps, ranks=2)


def test_a_failure_after_the_model_is_written(refused):
    assert "false" in refused(
        "", "", "--fresh", "--set", "evaluate.command=false", status=1, before_work=False
    )


def test_a_batch_size_of_one_fixed_inside_the_graph(refused, write_model):
    write_model(
        """g (float[N, 3, 8, 8] image) => (float[N, 10] scores) {
            [flatten] row = Reshape(image, shape)
            scores = MatMul(row, w)
        }""",
        {"shape": np.array([1, 192]), "w": (192, 10)},
    )
    assert "flatten" in refused("  eval: {path: data.npz, batch_size: 2}\n", "")


def test_mistakes_in_a_recipe(refused):
    calibration = "  calibration: {path: data.npz, batch_size: 2}\n"
    evaluation = "  eval: {path: data.npz, batch_size: 2}\n"
    for old, new, expected in [
        (RECIPE, "", "recipe.yaml: model: this is required"),
        ("model:", "modle:", "recipe.yaml:1: unknown key 'modle' at the top level; did you mean"),
        ("  calibration", "  calibraton", "did you mean 'calibration'?"),
        ("  eval", "eval", "recipe.yaml:5: unknown key 'eval' at the top level; it belongs under"),
        ("{path: data.npz, batch_size: 2}", "[a.npz, b.npz]", "a split has one path"),
        ("{path", "{pth", "did you mean 'path'?"),
        ("      calibrator", "    calibrator", "'calibrator' stands beside 'quantize'"),
        ("      calibrator", "\tcalibrator", "recipe.yaml:8: this line is indented with a tab"),
        ("quantize", "quantise", "unknown step 'quantise'; did you mean 'quantize'?"),
        ("batch_size: 2", "batch_size: 0", "recipe.yaml:4: data.calibration.batch_size: expected"),
        (calibration, "", "add `calibration: PATH` under `data`"),
        (evaluation, "evaluate: {max_drop: 0.01}\n", "top1 cannot be computed without data"),
        ("", "evaluate: {metric: sqnr, max_drop: 1}\n", "it has no drop"),
        ("", "evaluate: {metric: top1, output: score}\n", "did you mean 'scores'?"),
        ("", "evaluate: top1\nmetrics: [top5]\n", "has `evaluate` too"),
        (evaluation, "evaluate: {command: ./absent.sh}\n", "absent.sh"),
        ("", "version: 2\n", "upgrade wring"),
        ("", "communication: {group_size: 2}\n", "no effect without `hierarchical: true`"),
        ("output: out", "output: .", "this is the input model"),
        ("output: out", "output: data.npz/out", "data.npz is not a folder"),
    ]:
        assert expected in refused(old, new)


def test_a_recipe_is_never_overwritten(wring, write_recipe, classifier):
    recipe = write_recipe("model: model.onnx\noutput: .\n")
    assert "recipe.yaml: wring did not write" in wring("run", recipe, status=2).stderr
    assert recipe.read_text() == "model: model.onnx\noutput: .\n"


def test_mistakes_on_the_command_line(wring, classifier):
    for arguments, expected in [
        ([], "give a command"),
        (["inspct", "model.onnx"], "did you mean 'inspect'?"),
        (["run"], "RECIPE is required"),
        (["run", "model.onnx"], "this is a model"),
        (["run", "recipe.yaml", "--ouput", "x"], "--ouput"),
        (["predict", "model.onnx", "data.npz", "data.npz"], "would overwrite"),
    ]:
        assert expected in wring(*arguments, status=2).stderr
    assert wring("inspct", ranks=2, status=2).stderr.count("unknown command") == 1
