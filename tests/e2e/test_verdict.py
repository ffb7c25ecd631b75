"""Every result is measured, and a ruined one is never passed."""

import gzip
import html
import json

import numpy as np
import pytest
import yaml
from checkout import PROGRAM, ROOT
from quantized import normal

QUICKSTART = ROOT / "configs/quickstart"
RUINOUS = {"quantize": {"weight_bits": 2, "activation_bits": 2}}
UNREPAIRED = [{"quantize": {"repair": False}}]


def read_idx(name, header):
    return np.frombuffer(gzip.decompress((QUICKSTART / name).read_bytes()), np.uint8, offset=header)


@pytest.fixture
def run(wring, write_recipe, tmp_path):
    """run(status=0, ranks=None, **recipe) gives the report, with the process's `said` added."""

    def run(status=0, ranks=None, **recipe):
        recipe = {"model": "model.onnx", "output": "out", "steps": ["quantize"]} | recipe
        done = wring("run", write_recipe(recipe), status=status, ranks=ranks)
        if status == 2:
            assert not (tmp_path / "out").exists()
            return done.stderr
        report = json.loads((tmp_path / "out/report.json").read_text())
        return report | {"said": done.stdout, "page": (tmp_path / "out/report.html").read_text()}

    return run


@pytest.fixture
def fashion(tmp_path):
    """The quickstart's trained model, and 128 of its images: good.npz has them normalized."""
    (tmp_path / "model.onnx").symlink_to(QUICKSTART / "model.onnx")
    pixels = read_idx("eval-images.idx.gz", 16).reshape(-1, 1, 28, 28)[:128].astype(np.float32)
    arrays = {
        "x": (pixels / 255 - 0.286) / 0.353,
        "labels": read_idx("eval-labels.idx.gz", 8)[:128],
    }
    np.savez(tmp_path / "good.npz", **arrays)
    np.savez(tmp_path / "raw.npz", **arrays | {"x": pixels})
    return arrays


def gates(report):
    return {each["name"]: each["passed"] for each in report["metrics"] if each["default_gate"]}


def test_without_eval_data_calibration_samples_serve(run, fashion):
    report = run(data={"calibration": "good.npz"})
    assert (report["measured_on"], report["eval_samples"]) == ("calibration", 128)
    assert gates(report) == {"agreement": True, "sqnr": True}
    assert "128 samples of data.calibration" in report["said"]
    assert "128 samples of data.calibration" in report["page"]
    on_three = run(data={"calibration": "good.npz"}, ranks=3, checkpoint=False)
    assert on_three["metrics"] == report["metrics"]


@pytest.mark.parametrize("splits", [["calibration"], ["calibration", "eval"]])
@pytest.mark.parametrize("step", [RUINOUS, {"sparsify": {"ratio": 0.95}}], ids=str)
def test_a_ruined_model_is_written_with_status_3(run, fashion, tmp_path, splits, step):
    report = run(3, data=dict.fromkeys(splits, "good.npz"), steps=[step])
    assert gates(report)["top1" if "eval" in splits else "agreement"] is False
    assert (tmp_path / "out/model.onnx").exists()
    worst, remedy = report["diagnosis"]["worst_layers"][0], report["diagnosis"]["remedies"][0]
    for text in (report["said"], html.unescape(report["page"].split("<h2>")[0])):
        assert f"{worst['name']} ({worst['harm']})" in text
        assert remedy in text
    assert "<h1>Ruined" in report["page"]


def test_the_users_gate_or_one_key_replaces_the_default(run, fashion):
    recipe = {"data": {"calibration": "good.npz", "eval": "good.npz"}, "steps": [RUINOUS]}
    assert gates(run(**recipe, evaluate={"metric": "top1", "max_drop": 0.99})) == {}
    assert gates(run(**recipe, default_gate=False)) == {}
    assert gates(run(3, **recipe, evaluate="top1"))["top1"] is False


def test_a_costly_model_gets_a_closer_look_only_if_it_needs_one(run, write_model, tmp_path):
    text = "g (float[N, 2000, 256] x) => (float[N, 2000, 512] y) { y = MatMul(x, w) }"
    write_model(text, {"w": (256, 512)})
    np.save(tmp_path / "x.npy", normal(12, 2000, 256))
    data = {"calibration": {"path": "x.npy", "batch_size": 4}}
    assert run(data=data)["eval_samples"] == 4
    assert run(3, data=data, steps=[RUINOUS])["eval_samples"] == 12


def test_a_recipe_with_no_data_is_measured_on_made_up_inputs(run, fashion):
    report = run(steps=[{"quantize_weights": {"bits": 8}}])
    assert (report["measured_on"], gates(report)) == ("made-up", {"sqnr": True})
    assert [each["name"] for each in report["metrics"]] == ["sqnr", "cosine"]
    assert "made-up inputs" in report["said"]
    assert gates(run(3, steps=[{"sparsify": {"ratio": 0.97}}])) == {"sqnr": False}


def test_a_result_whose_figures_are_no_numbers_is_ruined(run, write_model, tmp_path):
    """As in a voice, rounding changes the length of the output."""
    write_model(
        """g (float[1, 16] x) => (float[T] y) {
            a = MatMul(x, w) b = Abs(a) total = ReduceSum<keepdims = 0>(b)
            frames = Mul(total, rate) y = Range(zero, frames, one)
        }""",
        {"w": (16, 16), "rate": np.float32(20000), "zero": np.float32(0), "one": np.float32(1)},
    )
    np.save(tmp_path / "x.npy", normal(4, 16))
    report = run(3, data={"calibration": "x.npy"}, steps=UNREPAIRED)
    assert (report["sqnr_db"], gates(report)) == (None, {"sqnr": False, "cosine": False})


@pytest.mark.parametrize("suppresses", [False, True])
def test_coordinates_do_not_hide_ruined_scores(run, write_model, tmp_path, suppresses):
    """One grid for both leaves every score at zero, and the output's SQNR high."""
    ending = "e = MatMul(both, same) y = Abs(e)"
    if suppresses:
        ending = """z = MatMul(both, same) boxes, column = Split<axis = 2>(z, sizes)
            scores = Transpose<perm = [0, 2, 1]>(column)
            kept = NonMaxSuppression(boxes, scores, most) y = Cast<to = 1>(kept)"""
    write_model(
        f"""g (float[1, 64, 8] x) => (float{"[K, 3]" if suppresses else "[1, 64, 5]"} y) {{
            a = MatMul(x, w) b = Sigmoid(a) pixels = Mul(b, side)
            c = MatMul(x, v) chance = Sigmoid(c) d = Concat<axis = 2>(pixels, chance)
            both = Identity(d) [last] {ending}
        }}""",
        {"w": (8, 4), "v": (8, 1), "side": np.array(640, np.float32)}
        | {"same": np.eye(5, dtype=np.float32), "sizes": np.array([4, 1]), "most": np.array([8])},
    )
    np.save(tmp_path / "x.npy", normal(8, 64, 8))
    report = run(3, data={"calibration": "x.npy"}, steps=UNREPAIRED)
    assert [each["output"] for each in report["metrics"] if each["passed"] is False] == [
        "the boxes' scores"
    ]
    run(data={"calibration": "x.npy"}, steps=[{"quantize": {"exclude": "last"}}])


def test_a_step_that_learns_from_labels_is_judged_by_them(run, write_model, tmp_path):
    write_model("g (float[N, 4] x) => (float[N, 3] y) { y = Gemm(x, w) }", {"w": (4, 3)})
    x = normal(256, 4)
    np.savez(tmp_path / "rows.npz", x=x, labels=x[:, :3].argmax(1))
    data = {"train": {"path": "rows.npz", "batch_size": 32}}
    report = run(data=data, steps=[{"train": {"epochs": 10, "learning_rate": 0.05}}])
    assert (report["measured_on"], gates(report)) == ("train", {"top1": True})
    assert report["metric"]["compressed"] > 0.9
    assert report["sqnr_db"] < 3

    np.savez(tmp_path / "rows.npz", x=x, labels=np.arange(256) % 3)
    assert gates(run(3, data=data, steps=[{"train": {"iterations": 1}}])) == {"top1": False}


@pytest.mark.parametrize("gate", [{}, {"metric": "top1", "max_drop": 0.01}])
def test_a_baseline_at_chance_is_bad_input(run, fashion, gate):
    recipe = {"data": {"calibration": "raw.npz", "eval": "raw.npz"}, "evaluate": gate}
    message = run(2, **recipe)
    assert "no better than guessing" in message
    assert message.splitlines()[-2].startswith("evaluating")
    assert run(**recipe, default_gate=False, steps=[])["metric"]["baseline"] < 0.21


def test_evaluation_alone_refuses_a_baseline_at_chance(run, fashion):
    assert "no better than guessing" in run(2, data={"eval": "raw.npz"}, steps=[])


@pytest.mark.parametrize(
    ("split", "step"),
    [
        ("calibration", "quantize"),
        ("calibration", {"prune": {"ratio": 0.3}}),
        ("calibration", {"quantize_weights": {"rounding": "gptq"}}),
        ("train", "distill"),
        ("tune", {"quantize": {"max_drop": 0.1}}),
        ("eval", "quantize"),
    ],
    ids=str,
)
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "is NaN"), (0, "blank"), (-0.81, "blank")])
def test_data_that_shows_nothing_is_refused(run, fashion, tmp_path, split, step, value, cause):
    np.savez(tmp_path / "bad.npz", **fashion | {"x": np.full_like(fashion["x"], value)})
    message = run(2, data={"calibration": "good.npz", split: "bad.npz"}, steps=[step])
    assert f"data.{split}: " in message
    assert cause in message


def test_blank_samples_among_real_ones_are_no_fault(run, fashion, tmp_path):
    np.save(tmp_path / "x.npy", np.concatenate([np.zeros_like(fashion["x"][:70]), fashion["x"]]))
    assert run(data={"calibration": "x.npy"})["sqnr_db"] > 20


def test_a_model_that_gives_no_number_is_refused(run, write_model, tmp_path):
    write_model("g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", {"w": (4, 3)})
    rows = normal(8, 4)
    rows[:, 1] = np.nan
    np.save(tmp_path / "x.npy", rows)
    assert "8 of the 8 samples" in run(2, data={"calibration": "x.npy"})
    write_model("g (float[N, 4] x) => (float[N, 4] y) { y = Log(x) }")
    np.save(tmp_path / "x.npy", -np.abs(normal(8, 4)))
    assert "gives only NaN" in run(2, data={"eval": "x.npy"}, steps=[])


def test_one_number_at_the_end_of_a_large_output_counts(run, write_model, tmp_path):
    write_model(
        "g (float[N, 4] x) => (float[N, 2200000] y) { a = MatMul(x, v) b = Mul(a, w) y = Log(b) }",
        {"v": np.ones((4, 1), np.float32), "w": np.r_[-np.ones(2199999), 1].astype(np.float32)},
    )
    np.save(tmp_path / "x.npy", np.abs(normal(2, 4)))
    run(data={"eval": "x.npy"}, steps=[])


def test_data_that_is_mostly_nan_is_refused(run, fashion, tmp_path):
    fashion["x"][1:] = np.nan
    np.save(tmp_path / "x.npy", fashion["x"])
    assert "127 of the 128" in run(
        2, data={"calibration": "x.npy"}, steps=[{"prune": {"ratio": 0.3}}]
    )


def test_nan_may_stand_for_a_missing_value(run, write_model, tmp_path):
    text = """g (float[N, 4] x) => (float[N, 3] y) {
        missing = IsNaN(x) filled = Where(missing, zero, x) y = MatMul(filled, w)
    }"""
    write_model(text, {"w": (4, 3), "zero": np.float32(0)})
    np.save(tmp_path / "x.npy", np.where(np.eye(4)[np.arange(16) % 4], np.nan, normal(16, 4)))
    assert run(data={"calibration": "x.npy"})["sqnr_db"] > 30


def test_one_steps_budget_does_not_answer_for_another(run, fashion):
    steps = [{"sparsify": {"ratio": 0.9}}, {"quantize": {"max_drop": 0.5}}]
    assert (
        gates(run(3, data={"calibration": "good.npz", "eval": "good.npz"}, steps=steps))["top1"]
        is False
    )


def test_a_budget_is_not_met_at_chance(run, fashion):
    data = {"calibration": "raw.npz", "tune": "raw.npz"}
    message = run(2, data=data, steps=[{"quantize": {"max_drop": 0.02}}])
    assert "data.tune: the original model scores" in message


def test_a_large_output_does_not_hide_a_ruined_one(run, write_model, tmp_path):
    text = """g (float[N, 64] x) => (float[N, 64] large, float[N, 10] y) {
        large = Mul(x, thousand) [head] a = MatMul(x, w) y = Softmax(a)
    }"""
    write_model(text, {"w": normal(64, 10), "thousand": np.float32(1000)})
    np.save(tmp_path / "x.npy", normal(64, 64))
    report = run(3, data={"calibration": "x.npy"}, steps=[{"sparsify": {"ratio": 0.95}}])
    assert [each["output"] for each in report["metrics"] if each["passed"] is False] == ["y"]
    assert report["sqnr_db"] > 40


def test_boxes_that_change_places_are_no_ruin(run, write_model, tmp_path):
    text = """g (float[1, 2000, 8] x) => (float[1, 1, 100, 8] y) {
        a = MatMul(x, w) b = Sigmoid(a) scores = Squeeze(b, two)
        best, places = TopK(scores, hundred) y = Gather<axis = 1>(x, places)
    }"""
    write_model(text, {"w": (8, 1), "two": np.array([2]), "hundred": np.array([100])})
    np.save(tmp_path / "x.npy", normal(4, 2000, 8))
    report = run(data={"calibration": "x.npy"})
    assert report["sqnr_db"] < 3 < report["metrics"][-1]["compressed"]


def test_a_model_that_takes_no_made_up_inputs_is_not_called_ruined(run, write_model):
    text = "g (float[N, 32] x) => (float[N, 4] y) { a = Acosh(x) y = MatMul(a, w) }"
    write_model(text, {"w": (32, 4)})
    report = run(steps=["quantize_weights"])
    assert (report["measured_on"], report["metrics"]) == (None, [])
    assert "cannot be measured" in report["warnings"][0]


@pytest.mark.parametrize(
    ("gate", "status"),
    [
        ({"metric": "sqnr", "at_least": 20}, 0),
        ({"metric": "sqnr", "at_least": 60}, 3),
        ({"metric": "top1", "at_least": 0.8}, 0),
        ({"metric": "top1", "at_least": 0.99, "max_drop": 0.5}, 3),
        ({"metric": "top1", "at_most": 0.5}, 3),
    ],
    ids=str,
)
def test_gates_on_a_metrics_own_value(run, fashion, gate, status):
    report = run(status, data={"calibration": "good.npz", "eval": "good.npz"}, evaluate=gate)
    assert report["metric"]["passed"] is (status == 0)
    for bound in ("at_least", "at_most"):
        assert report["metric"][bound] == gate.get(bound)


def test_a_bound_in_percent_is_refused(run, fashion):
    assert "write 0.9" in run(2, data={"eval": "good.npz"}, evaluate={"at_least": 90})


POOLED = "a = Conv(x, w) b = Relu(a) c = GlobalAveragePool(b) d = Flatten(c)"


@pytest.mark.parametrize(
    ("output", "ending", "labelled", "expected"),
    [
        ("y", "y = Identity(d)", False, "cosine sqnr"),
        ("y", "y = Identity(d)", True, "cosine sqnr"),
        ("y", "y = LayerNormalization(d, gain)", False, "cosine sqnr"),
        ("y", "e = MatMul(d, v) n = ReduceL2<axes = [1]>(e) y = Div(e, n)", False, "cosine sqnr"),
        ("image_embeds", "image_embeds = MatMul(d, v)", False, "cosine sqnr"),
        ("y", "e = MatMul(d, v) y = Add(e, gain)", False, "agreement sqnr cosine"),
    ],
)
def test_an_embedding_is_not_taken_for_class_scores(
    run, write_model, tmp_path, output, ending, labelled, expected
):
    text = f"g (float[N, 3, 4, 4] x) => (float[N, 32] {output}) {{ {POOLED} {ending} }}"
    write_model(text, {"w": (32, 3, 3, 3), "v": (32, 32), "gain": (32,)})
    labels = {"labels": np.arange(32) % 4} if labelled else {}
    np.savez(tmp_path / "x.npz", x=normal(32, 3, 4, 4), **labels)
    report = run(data={"calibration": "x.npz", "eval": "x.npz"})
    assert [each["name"] for each in report["metrics"]] == expected.split()
    assert gates(report)[expected.split()[0]] is True


def test_every_warning_is_in_the_reports(wring, write_recipe, classifier, tmp_path):
    images = classifier.images.copy()
    images[7, 0, 0, 0] = np.inf
    np.save(tmp_path / "x.npy", images)
    classifier.recipe["data"]["calibration"] = {"path": "x.npy", "preprocess": {"mean": 0.5}}
    recipe = write_recipe(classifier.recipe | {"evaluate": {"max_drop": 0.01}})
    for is_reused in (False, True):
        done = wring("run", recipe)
        lines = (done.stderr + done.stdout).splitlines()
        printed = [line.removeprefix("warning: ") for line in lines if line.startswith("warning: ")]
        report = classifier.report()
        assert (report["warnings"], report["steps"][0]["reused"]) == (printed, is_reused)
        assert len(printed) == 3
        top = html.unescape((tmp_path / "out/report.html").read_text().split("<table")[0])
        assert all(warning in top for warning in printed)


def test_a_result_is_checked_though_only_one_rank_can_see_it(wring, classifier, tmp_path):
    del classifier.recipe["data"]["eval"]
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(classifier.recipe))
    (tmp_path / "elsewhere").mkdir()
    wring("run", "recipe.yaml", "--output", "shared")
    arguments = ["run", tmp_path / "recipe.yaml", "--output", "/proc/self/cwd/out"]
    wring(*arguments, ":", "-n", 1, "env", "-C", "elsewhere", PROGRAM, *arguments, ranks=1)
    assert classifier.report()["metrics"] == classifier.report("shared")["metrics"] != []
