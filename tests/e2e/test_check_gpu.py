"""check-gpu's verdicts, with the emulated GPU for a GPU and ONNX Runtime for TensorRT."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import BUILD, ROOT

# Runs on few samples. On the GPU, $FAULT overrides a key.
WRING = f"""#!/usr/bin/env bash
more=()
if [[ $1 == run ]]; then
  more=(--set threads=1 --set data.calibration.limit=8 --set data.eval.limit=64)
  [[ $2 != *training.yaml ]] || more+=(--set data.train.batch_size=4)
  [[ $2 != *language.yaml ]] || more+=(--set data.eval.limit=2 --set data.calibration.limit=3)
  [[ $2 != *recipe.yaml ]] || more+=(--set evaluate.max_drop=1)
  [[ -z $FAULT || $* != *device=cuda* ]] || more+=(--set "$FAULT")
fi
CUDA_VISIBLE_DEVICES=0,1 exec "{BUILD}/tests/emulated_wring" "$@" "${{more[@]}}"
"""

TRTEXEC = f"""#!{sys.executable}
import json, os, sys
import numpy as np
sys.path.append("{Path(__file__).parent}")
from quantized import run_model
options = dict(word.partition("=")[::2] for word in sys.argv[1:])
name, path = options["--loadInputs"].split(":")
shape = [int(size) for size in options["--shapes"].removeprefix(name + ":").split("x")]
inputs = {{name: np.fromfile(path, np.float32).reshape(shape)}}
(logits,) = run_model(options["--onnx"], inputs, precise=True)
logits[: int(os.environ.get("WRONG_ROWS", 0))] *= -1
with open(options["--exportOutput"], "w") as file:
    json.dump([{{"name": "logits", "values": logits.ravel().tolist()}}], file)
"""


@pytest.fixture
def check_gpu(tmp_path):
    """check_gpu(*checks, **variables) gives each check's verdict."""
    shutil.copytree(ROOT / "configs/quickstart", tmp_path / "share/quickstart")
    for recipe in ROOT.glob("launch/packed/*.yaml"):
        shutil.copy(recipe, tmp_path / "share/quickstart")
    shutil.copy(ROOT / "bench/tensorrt_agreement.py", tmp_path / "share")
    (tmp_path / "libexec").symlink_to(BUILD / "tests")
    programs = tmp_path / "bin"
    programs.mkdir()
    shutil.copy(ROOT / "launch/packed/check-gpu", programs)
    for name, text in (("wring", WRING), ("trtexec", TRTEXEC)):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)

    def run(*checks, **variables):
        path = f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        done = subprocess.run(
            [programs / "check-gpu", *checks],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        verdicts = [line.split()[0] for line in done.stdout.splitlines()[1:-1]]
        assert done.returncode == ("FAILED" in verdicts), done.stdout + done.stderr
        return verdicts

    return run


def test_a_sound_device_passes(check_gpu):
    checks = ("calibration", "training", "bfloat16", "language", "tensorrt")
    assert check_gpu(*checks) == ["PASSED"] * len(checks)


def test_what_did_not_run_does_not_pass(check_gpu):
    assert check_gpu("tensors", "operators", "sanitizer") == ["FAILED", "SKIPPED", "SKIPPED"]


@pytest.mark.parametrize(
    "check, variables",
    [
        ("calibration", {"FAULT": "steps.quantize.weight_bits=6"}),
        ("training", {"FAULT": "steps.qat.learning_rate=0.0005"}),
        ("language", {"FAULT": "steps.quantize_weights.damping=100"}),
        ("tensorrt", {"WRONG_ROWS": "60"}),
    ],
)
def test_a_faulty_device_fails(check_gpu, tmp_path, check, variables):
    assert check_gpu(check, **variables) == ["FAILED"]
    summary = (tmp_path / f"check-gpu-logs/{check}.log").read_text().splitlines()[-1]
    words = {"calibration": "SQNR", "training": "losses", "language": "KL", "tensorrt": "agrees"}
    assert words[check] in summary
