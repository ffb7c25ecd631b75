"""store.py FOLDER: keeps checkpoints of this build's format, which every later one must open."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import yaml

sys.path.insert(0, str(Path(__file__).parents[1]))
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught

RECIPE = {
    "model": "model.onnx",
    "threads": 1,
    "default_gate": False,  # the labels are random
    "data": {
        split: {"path": "data.npz", "batch_size": 2}
        for split in ("calibration", "train", "tune", "eval")
    },
    "steps": [{"prune": {"ratio": 0.5}}, {"quantize": {}}, {"train": {"iterations": 4}}],
    "metrics": [{"metric": "top1"}],
}


def write_inputs(folder):
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]> g (float[N, 4] x) => (float[N, 3] y) {
            a = MatMul(x, first) b = Relu(a) y = MatMul(b, second)
        }"""
    )
    for name, shape in {"first": (4, 16), "second": (16, 3)}.items():
        values = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    x = random.standard_normal((24, 4), np.float32)
    np.savez(folder / "data.npz", x=x, labels=np.arange(24) % 3)


target = Path(sys.argv[1])
target.mkdir()
write_inputs(target)
(target / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))
with tempfile.TemporaryDirectory() as name:
    work = Path(shutil.copytree(target, name, dirs_exist_ok=True))
    catching = {"metrics": [*RECIPE["metrics"], KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}
    (work / "recipe.yaml").write_text(yaml.safe_dump(RECIPE | catching))
    launcher = Path(__file__).resolve().parents[3] / "launch/local"
    command = [launcher, "-n", "2", "run", "recipe.yaml", "--output", "out"]
    subprocess.run(command, cwd=work, check=True)
    caught = Caught.after_run(work)
    for done, stage, next_line in [(1, "calibrating", "choosing"), (2, "training", "keeping")]:
        (target / stage).mkdir()
        for file in (f"step-{done}.checkpoint", caught.names[caught.last_before(next_line)]):
            shutil.copy(caught.kept / file, target / stage)
