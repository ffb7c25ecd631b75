"""wring bench: what its cases share, how they fail, and what it writes."""

import csv
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from checkout import ROOT
from page import HOSTILE, Page, rows
from quantized import normal

CALIBRATORS = ["kl", "hist", "avg", "mse", "emd", "ptf", "abs_max", "min_max"]
INT8 = {"name": "int8", "steps": ["quantize"]}


@pytest.fixture
def bench(wring, write_recipe, classifier, tmp_path):
    """bench(recipes, *arguments, ranks=None, status=0, **matrix) gives the cases, by name."""

    def run(recipes, *arguments, ranks=None, status=0, **keys):
        model = {"name": "cnn", "model": "model.onnx", "data": classifier.recipe["data"]}
        matrix = {"output": "all", "timing": False, "models": [model], "recipes": recipes} | keys
        path = write_recipe(matrix, "matrix.yaml")
        run.done = wring("bench", path.name, *arguments, ranks=ranks, status=status)
        if not (tmp_path / "all/report.json").exists():
            return None
        report = classifier.report("all")
        assert report["exit_status"] == status
        return {case["case"]: case for case in report["cases"]}

    return run


def test_a_sweep_makes_one_pass_and_writes_what_runs_do(bench, wring, write_recipe, classifier):
    cases = bench([INT8 | {"sweep": {"steps.quantize.calibrator": CALIBRATORS}}], ranks=2)
    assert list(cases) == [f"cnn/int8/calibrator={name}" for name in CALIBRATORS]
    assert [case["calibration_passes"] for case in cases.values()] == [1] + [0] * 7
    assert bench.done.stderr.count("calibrating") == 1
    assert bench.done.stdout.count("cnn/int8/") == 8

    recipe = write_recipe(classifier.recipe)
    for name, case in zip(CALIBRATORS, cases.values(), strict=True):
        wring("run", recipe, "--set", f"steps.quantize.calibrator={name}")
        folder, alone = f"all/{case['folder']}", classifier.report()
        assert classifier.result(folder)["model.onnx"] == classifier.result()["model.onnx"]
        assert classifier.report(folder)["metrics"] == alone["metrics"]
        assert [case["drop_low"], case["drop_high"]] == alone["metric"]["drop_interval"]
        assert case["compressed_bytes"] == alone["size_bytes"]["compressed"]
        assert classifier.result(folder)["wring.log"].count(b"plan:") == 1


def test_nothing_is_shared_that_differs(bench, wring, classifier, tmp_path):
    np.savez(tmp_path / "other.npz", image=3 * classifier.images[:7], labels=classifier.labels[3:])
    sweep = {
        "data.calibration.path": ["data.npz", "other.npz"],
        "data.eval.path": ["data.npz", "other.npz"],
    }
    few = {"calibration": {"limit": 3}, "eval": {"limit": 3}}
    cases = bench(
        [
            INT8 | {"sweep": sweep},
            {"name": "rt", "steps": ["quantize"], "target": "tensorrt"},
            {"name": "masked", "steps": [{"sparsify": {"ratio": 0.5}}, "quantize"]},
            {"name": "float"},
            INT8 | {"name": "few", "data": few, "sweep": {"seed": [1, 2]}},
        ]
    )
    assert "cnn/int8/data.calibration.path=other.npz,data.eval.path=data.npz" in cases
    assert [case["calibration_passes"] for case in cases.values()] == [1, 0, 1, 0, 1, 1, 0, 1, 1]
    for number, case in enumerate(cases.values()):
        folder, alone = f"all/{case['folder']}", f"alone{number}"
        wring("run", f"{folder}/recipe.yaml", "--output", alone)
        models = [classifier.result(each).get("model.onnx") for each in (folder, alone)]
        assert models[0] == models[1]
        assert classifier.report(folder)["metrics"] == classifier.report(alone)["metrics"]


def test_later_entries_override_earlier_ones(bench, classifier):
    recipe = INT8 | {"data": {"eval": {"limit": 4}}, "seed": 1, "sweep": {"seed": [2, 3, None]}}
    cases = bench([recipe], "--set", "target=arm", skip=["*seed=3"])
    assert list(cases) == ["cnn/int8/seed=2", "cnn/int8/seed=default"]
    for case, seed in zip(cases.values(), (2, 0), strict=True):
        report = classifier.report(f"all/{case['folder']}")
        assert (report["eval_samples"], report["target"]) == (4, "arm")
        assert f"seed: {seed}".encode() in classifier.result(f"all/{case['folder']}")["recipe.yaml"]


def test_a_command_scores_the_original_once(bench, tmp_path):
    (tmp_path / "score.py").write_text(
        "import sys\nprint(sys.argv[1], file=open('calls', 'a'))\n"
        "print(0.5 if 'cases' in sys.argv[1] else 0.75)\n"
    )
    metrics = ["top1", {"command": f"{sys.executable} -S score.py", "max_drop": 0.3}]
    cases = bench([INT8 | {"metrics": metrics, "sweep": {"seed": [1, 2, 3]}}])
    assert [(case["metric"], case["drop"]) for case in cases.values()] == [("command", 0.25)] * 3
    assert len((tmp_path / "calls").read_text().splitlines()) == 4


def test_the_worst_case_decides_and_stops_no_other(bench, tmp_path):
    recipes = [
        {"name": "typo", "steps": [{"quantize": {"calibator": "kl"}}]},
        INT8 | {"name": "broken", "evaluate": {"command": "false"}},
        INT8 | {"name": "strict", "evaluate": {"max_drop": -0.5}},
        INT8,
    ]
    cases = bench(recipes, ranks=2, status=2)
    assert [case["exit_status"] for case in cases.values()] == [2, 1, 3, 0]
    line = (tmp_path / "matrix.yaml").read_text().splitlines().index("      calibator: kl") + 1
    assert f"matrix.yaml:{line}: unknown key 'calibator'" in cases["cnn/typo"]["message"]
    assert "beyond max_drop -0.5" in cases["cnn/strict"]["message"]

    (suite,) = ElementTree.parse(tmp_path / "all/junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "errors", "failures")] == ["4", "2", "1"]
    assert [case[0].tag for case in suite] == ["error", "error", "failure", "system-out"]
    page = Page(tmp_path / "all")
    assert page.verdict == "4 cases: 1 had bad input, 1 failed, 1 missed a gate"
    links = [link.get("href") for link in page.sections["Cases"].iter("a")]
    assert len(links) == 2 and all((tmp_path / "all" / link).exists() for link in links)

    bench(recipes[1:], status=1)
    bench(recipes[2:], status=3)
    bench(recipes[3:], status=0)


def test_a_rerun_repeats_only_what_changed(bench, classifier, tmp_path):
    def reused(calibrators, *arguments, **options):
        recipe = INT8 | {"sweep": {"steps.quantize.calibrator": calibrators}}
        return [case["reused"] for case in bench([recipe], *arguments, **options).values()]

    assert reused(["kl", "mse"]) == [False, False]
    first = classifier.report("all")["cases"][0]
    assert reused(["kl", "avg", "mse"], ranks=2) == [True, False, True]
    assert classifier.report("all")["cases"][0] == first | {"reused": True}
    (tmp_path / "all/cases/cnn-int8-calibrator=kl/model.onnx").unlink()
    (tmp_path / "all/cases/cnn-int8-calibrator=avg/case.json").write_text('{"format": 1, "fi')
    assert reused(["kl", "avg", "mse"]) == [False, False, True]
    assert reused(["kl"], "--fresh") == [False]
    for name in ("model.onnx", "data.npz"):
        os.utime(tmp_path / name, (1, 1))
        assert reused(["kl"]) == [True]
        with (tmp_path / name).open("ab") as file:
            file.write(b"\x28\x01")  # to ONNX a model_version, and to a zip file nothing
        assert reused(["kl"]) == [False]
    assert reused(["kl"], "--set", "seed=1") == [False]


def test_a_case_is_not_taken_for_another_with_the_same_folder(bench):
    bench([INT8 | {"name": "甲"}])
    assert list(bench([INT8 | {"name": "乙"}])) == ["cnn/乙"]


def test_fresh_holds_for_the_cases_after_an_interruption(bench, classifier, tmp_path):
    interrupting = {"command": ["sh", "-c", "rm stop && kill -USR1 $PPID; echo 1"]}
    last = INT8 | {"name": "last", "evaluate": {"command": ["sh", "-c", "test -e ready && echo 1"]}}
    recipes = [INT8 | {"name": "first", "evaluate": interrupting}, INT8, last]
    bench(recipes, status=1)
    for name in ("stop", "ready"):
        (tmp_path / name).touch()
    for name in classifier.report("all")["files"]:
        (tmp_path / "all" / name).unlink()
    bench(recipes, "--fresh", status=75)
    assert not any(case["reused"] for case in bench(recipes).values())
    assert not classifier.report("all/cases/cnn-last")["steps"][0]["reused"]


def test_another_build_repeats_every_case(bench, tmp_path, monkeypatch):
    recipes = [INT8, INT8 | {"name": "unfinished", "evaluate": {"command": "false"}}]
    bench(recipes, status=1)
    other = tmp_path / "other-wring"
    other.write_bytes(Path(bench.done.args[0]).read_bytes() + b"\0")
    other.chmod(0o755)
    monkeypatch.setenv("WRING_PROGRAM", str(other))
    assert not bench(recipes, status=1)["cnn/int8"]["reused"]
    assert "changed since its checkpoint: the build of wring" in bench.done.stderr


def test_quantized_layers_are_timed_on_integer_kernels(bench, write_model, tmp_path, monkeypatch):
    write_model(
        """g (float[N, 8, 9, 9] x) => (float[N, 4] y) {
            a = Conv<strides = [2, 2], pads = [1, 0, 1, 0], group = 2>(x, w1)
            [up] b = ConvTranspose<strides = [2, 2], output_padding = [1, 1]>(a, w2)
            c = Reshape(b, rows)
            d = Conv<dilations = [2]>(c, w3)
            t = Transpose<perm = [0, 2, 1]>(d)
            [square] e = MatMul(d, t)
            f = Flatten(e)
            y = Gemm<transB = 1>(f, w4)
        }""",
        {"w1": (16, 4, 3, 3), "w2": (16, 8, 2, 2), "w3": (4, 8, 3), "w4": (4, 16)}
        | {"rows": np.array([0, 8, -1])},
    )
    np.savez(tmp_path / "data.npz", x=normal(6, 8, 9, 9))
    whole = {"name": "whole", "target": "tensorrt", "steps": [{"quantize": {"attention": True}}]}
    part = whole | {"name": "part", "steps": [{"quantize": {"exclude": ["up", "square"]}}]}
    dynamic = {"name": "dynamic", "steps": [{"quantize": {"activations": "dynamic"}}]}
    plain = {"name": "float"}
    cases = bench([whole, part, dynamic, plain], timing=True).values()
    assert [(case["products"], case["integer_products"]) for case in cases] == [
        (5, 5),
        (5, 3),
        (5, 3),
        (5, 0),
    ]
    assert [case["timed_in"].split()[0] for case in cases] == 2 * ["oneDNN's"] + 2 * ["ONNX"]
    assert len({case["baseline_latency_ms"] for case in cases if case["simulated"]}) == 1
    for case in cases:
        assert case["compressed_latency_ms"] > 0 and case["compressed_samples_per_second"] > 0

    # oneDNN's own account of the primitives that it made.
    monkeypatch.setenv("ONEDNN_VERBOSE", "profile_create")
    monkeypatch.setenv("WRING_ONNXRUNTIME", "none")
    for recipe, kinds in [(whole, {"convolution", "deconvolution", "matmul"}), (plain, set())]:
        bench([recipe], "--fresh", timing=True)
        integer = [line for line in bench.done.stdout.splitlines() if "wei:s8" in line]
        assert {line.split(",cpu,")[1].split(",")[0] for line in integer} == kinds


def test_names_stay_text(bench, tmp_path):
    model = {"name": '=1+1,"\n../..', "model": "model.onnx"}
    names = [HOSTILE, HOSTILE.replace("<", ">"), "\x01\uffff"]
    cases = bench([{"name": name} for name in names], models=[model])
    assert len(list((tmp_path / "all/cases").iterdir())) == 3
    with (tmp_path / "all/report.csv").open(newline="", encoding="utf-8") as file:
        table = list(csv.DictReader(file))
    assert [(row["model"], row["recipe"]) for row in table] == [
        ("'" + model["name"], name) for name in names
    ]
    assert list(table[0]) == list(next(iter(cases.values())))
    shown = [name.replace("\x01\uffff", "\ufffd\ufffd") for name in cases]
    assert [row[0] for row in rows(Page(tmp_path / "all").sections["Cases"])] == shown
    (suite,) = ElementTree.parse(tmp_path / "all/junit.xml").getroot()
    assert [case.get("name") for case in suite] == [name.replace("\n", " ") for name in shown]


def test_mistakes_in_the_matrix_run_nothing(bench, wring, write_recipe, classifier):
    for recipes, keys, expected in [
        ([], {}, "recipes: a matrix needs at least one"),
        ([INT8], {"skipp": "a"}, "did you mean 'skip'?"),
        ([INT8], {"skip": "cnn/int4"}, "matches no case"),
        ([INT8], {"skip": "*"}, "skips every case"),
        ([INT8, INT8], {}, "has this name too"),
        ([{"steps": []}], {}, "name: this is required"),
        ([INT8 | {"output": "x"}], {}, "its own folder"),
        ([INT8 | {"sweep": {"seed": []}}], {}, "give the values to try"),
        ([INT8 | {"sweep": {"seed": [1, 1]}}], {}, "swept twice"),
        ([INT8 | {"sweep": dict.fromkeys("abc", tuple(range(99)))}], {}, "limit of 10000"),
    ]:
        assert bench(recipes, status=2, **keys) is None
        assert expected in bench.done.stderr
    assert "for `wring run`" in wring("bench", write_recipe(classifier.recipe), status=2).stderr


def test_check_finds_bad_cases_and_writes_nothing(bench, tmp_path):
    recipes = [INT8, INT8 | {"name": "other", "sweep": {"steps.prune.ratio": [0.5]}}]
    bench(recipes, "--check", status=2)
    ready, refused = bench.done.stdout.splitlines()
    assert ready.split() == ["cnn/int8", "ready"]
    assert "matrix.yaml:" in refused and "no step 'prune'" in refused
    assert not (tmp_path / "all").exists()


def test_the_shipped_matrix_has_every_calibrator_and_target(wring, tmp_path):
    few = ["--set", "data.calibration.limit=4", "--set", "data.eval.limit=2"]
    done = wring("bench", ROOT / "configs/quickstart/matrix.yaml", "--check", *few)
    names = [line.split()[0] for line in done.stdout.splitlines()]
    assert {name.rsplit("=")[-1] for name in names} == set(CALIBRATORS)
    assert len(names) == 8 * 6
