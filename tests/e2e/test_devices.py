"""The choice of device where no GPU is visible, the routes of the statistics, and the archive."""

import json
import os
import re
import shutil
import subprocess

import pytest
from checkout import BUILD, PROGRAM
from wording import lacks

NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


def test_the_program_needs_none_of_nvidias_libraries():
    libraries = subprocess.run(["ldd", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert "libmpi" in libraries
    assert not [
        name for name in ("libcuda", "libcublas", "libcudnn", "libnccl") if name in libraries
    ]


def test_auto_uses_the_cpu_and_says_why(wring, write_recipe, classifier):
    done = wring("run", write_recipe(classifier.recipe), ranks=2, env=NO_GPU)
    assert done.stderr.count("using the CPU, since") == 1
    assert classifier.report()["device"] == "cpu"
    chosen = wring("check", write_recipe(classifier.recipe | {"device": "cpu"}), env=NO_GPU)
    assert lacks(chosen.stderr, "using the CPU")


def test_cuda_says_what_is_missing(wring, write_recipe, classifier):
    built_in = "cuda (CUDA" in wring("--version").stdout
    causes = ("no NVIDIA driver", "no GPU is visible") if built_in else ("built without CUDA",)
    recipe = write_recipe({"device": "cuda"} | classifier.recipe)
    predict = ("predict", "model.onnx", "data.npz", "out.npz", "--device", "cuda")
    for arguments, ranks, where in [
        (("run", recipe), 2, ":1: device"),
        (predict, None, "--device"),
    ]:
        stderr = wring(*arguments, ranks=ranks, status=2, env=NO_GPU).stderr
        assert stderr.count(f"{where}: cannot use cuda") == 1
        assert any(cause in stderr for cause in causes)


def test_nccl_is_refused_on_the_cpu(wring, write_recipe, classifier):
    recipe = classifier.recipe | {"device": "cpu", "communication": {"library": "nccl"}}
    assert "the device is the CPU" in wring("check", write_recipe(recipe), status=2).stderr


@pytest.mark.parametrize(
    "communication",
    [
        {"communicators": 3},
        {"hierarchical": True},
        {"hierarchical": True, "group_size": 2, "communicators": 2},
    ],
)
def test_every_route_writes_the_same_bytes(wring, write_recipe, classifier, communication):
    wring("run", write_recipe(classifier.recipe), "--output", "alone")
    wring("run", write_recipe(classifier.recipe | {"communication": communication}), ranks=3)
    assert classifier.result()["model.onnx"] == classifier.result("alone")["model.onnx"]


@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind stands in for another CPU")
@pytest.mark.parametrize("program", [PROGRAM, BUILD / "tests/emulated_wring"], ids=["cpu", "gpu"])
def test_cpus_with_one_instruction_set_and_other_caches_are_told_apart(
    monkeypatch, wring, write_recipe, classifier, program
):
    monkeypatch.setenv("WRING_PROGRAM", str(program))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    arguments = ["check", write_recipe(classifier.recipe)]
    second = ["valgrind", "--quiet", "--tool=none", "--trace-children=yes", program, *arguments]
    messages = wring(*arguments, ":", "-n", 1, *second, ranks=1).stderr
    (warning,) = re.findall("different kinds of CPU.*", messages)
    assert warning.count(", AVX2, ") == warning.count(", L2 ") == 2


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-x86_64 stands in for other CPUs")
def test_solvers_give_the_same_bytes_whatever_the_caches(tmp_path):
    def digest(cpu):
        report = tmp_path / "report.json"
        test = [BUILD / "tests/core_tensor_test", "--gtest_filter=*.SolvesALargeSystem"]
        subprocess.run(
            ["qemu-x86_64", "-cpu", cpu, *test, f"--gtest_output=json:{report}"], check=True
        )
        return json.loads(report.read_text())["testsuites"][0]["testsuite"][0]["digest"]

    assert digest("EPYC") == digest("EPYC,legacy-cache=on")  # 32 and 64 KiB in the first level
