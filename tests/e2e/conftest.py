"""Fixtures that run the built program, and make small seeded models, data and recipes."""

import itertools
import json
import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from checkout import PROGRAM, ROOT
from folders import shrink  # noqa: F401
from job import Job
from linear_models import linear  # noqa: F401
from onnx import helper, numpy_helper
from packing import pack  # noqa: F401
from pruning import cnn, mlp, prune  # noqa: F401
from quantized import Quantized, normal
from training import Trained


@pytest.fixture
def start_wring(tmp_path):
    """start_wring(*arguments, ranks=None, **popen_options) gives the running process.

    It starts in tmp_path: directly, or with `ranks` through launch/local and mpirun.
    """
    processes = []

    def start(*arguments, ranks=None, **options):
        program = os.environ.get("WRING_PROGRAM", PROGRAM)
        launcher = [program] if ranks is None else [ROOT / "launch" / "local", "-n", ranks]
        defaults = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = Job(
            [str(word) for word in [*launcher, *arguments]],
            stdin=subprocess.DEVNULL,
            errors="replace",
            start_new_session=True,
            **(defaults | options),
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)  # mpirun passes it on to the ranks
            process.communicate(timeout=30)


@pytest.fixture
def wring(start_wring):
    """wring(*arguments, ranks=None, status=0, timeout=120) gives a CompletedProcess.

    The test fails on a time-out, and on any exit status but `status`, unless that is None.
    """

    def run(*arguments, status=0, timeout=120, **options):
        process = start_wring(*arguments, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert status in (None, process.returncode), f"status {process.returncode}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    return run


@pytest.fixture
def write_recipe(tmp_path):
    """write_recipe(content, name="recipe.yaml") saves a dict or YAML text, and gives its path."""

    def write(content, name="recipe.yaml"):
        if not isinstance(content, str):
            content = yaml.safe_dump(json.loads(json.dumps(content, default=str)), sort_keys=False)
        path = tmp_path / name
        path.write_bytes(content.encode())
        return path

    return write


@pytest.fixture
def write_model(tmp_path):
    """write_model(text, weights={}, name="model.onnx", opset=17) saves a model, and gives its path.

    `text` is a graph in ONNX's text syntax. Each weight is an array, or the shape of seeded ones.
    """

    def write(text, weights=None, name="model.onnx", opset=17):
        graph = onnx.parser.parse_graph(text)
        random = np.random.default_rng(0)
        for weight, value in (weights or {}).items():
            if isinstance(value, tuple):
                fan_in = np.prod(value[1:]) if len(value) > 1 else 100
                value = (random.standard_normal(value) / np.sqrt(fan_in)).astype(np.float32)
            graph.initializer.append(numpy_helper.from_array(value, weight))
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return write


@dataclass
class Classifier:
    """A small CNN in model.onnx, with ten samples in data.npz, seven of them labelled rightly."""

    folder: Path
    images: np.ndarray
    labels: np.ndarray
    recipe: dict  # quantizes and evaluates, into out/

    def report(self, output="out"):
        return json.loads((self.folder / output / "report.json").read_text())

    def result(self, output="out"):
        """The content of everything in the output folder but its checkpoints, by name."""
        paths = (path for path in (self.folder / output).iterdir() if path.name != "checkpoints")
        return {path.name: path.read_bytes() if path.is_file() else None for path in paths}


@pytest.fixture
def classifier(tmp_path, write_model):
    model = write_model(
        """classifier (float[N, 3, 8, 8] image) => (float[N, 10] scores) {
            [conv1] a = Conv<pads = [1, 1, 1, 1]>(image, w1, b1)
            [relu1] b = Relu(a)
            [conv2] c = Conv<strides = [2, 2]>(b, w2, b2)
            [relu2] d = Relu(c)
            [flatten] e = Flatten(d)
            [head] scores = Gemm<transB = 1>(e, w3, b3)
        }""",
        {
            "w1": (8, 3, 3, 3),
            "b1": (8,),
            "w2": (16, 8, 2, 2),
            "b2": (16,),
            "w3": (10, 256),
            "b3": (10,),
        },
    )
    images = np.random.default_rng(1).standard_normal((10, 3, 8, 8)).astype(np.float32)
    (scores,) = onnxruntime.InferenceSession(model).run(None, {"image": images})
    labels = np.concatenate([scores[:7].argmax(1), scores[7:].argmin(1)])
    np.savez(tmp_path / "data.npz", image=images, labels=labels)
    recipe = {
        "model": "model.onnx",
        "output": "out",
        "data": {
            "calibration": {"path": "data.npz", "batch_size": 2},
            "eval": {"path": "data.npz", "batch_size": 3},
        },
        "steps": [{"quantize": {}}],
    }
    return Classifier(tmp_path, images, labels, recipe)


@pytest.fixture
def quantize(tmp_path, wring, write_recipe):
    """quantize(model, inputs, options={}, ranks=None, status=0, **recipe) gives a Quantized.

    `inputs` is a dict of arrays, or a list of them, one a batch; it is both the calibration and the
    evaluation data. With another status than 0, it gives the message instead.
    """
    numbers = itertools.count()

    def run(model, inputs, options=None, ranks=None, status=0, split=None, **recipe):
        folder = tmp_path / f"run{next(numbers)}"
        data = folder / "data"
        data.mkdir(parents=True)
        if isinstance(inputs, list):
            for number, batch in enumerate(inputs):
                np.savez(data / f"{number}.npz", **batch)
            inputs = inputs[0]
        else:
            data /= "all.npz"
            np.savez(data, **inputs)
        source = {"path": data, **(split or {})}
        defaults = {
            "model": model,
            "output": folder / "out",
            "data": {"calibration": source, "eval": source},
            "steps": [{"quantize": options or {}}],
            "default_gate": False,  # many tests round coarsely on purpose
        }
        result = wring("run", write_recipe(defaults | recipe), ranks=ranks, status=status)
        return result.stderr if status else Quantized(model, folder / "out", inputs, result.stderr)

    return run


@pytest.fixture
def train(tmp_path, wring, write_recipe):
    """train(model, arrays, options, ranks=None, status=0, split={}, ...) gives a Trained.

    `arrays` is a dict, or a list of them, one a batch. With status 2 it gives the message instead.
    """
    numbers = itertools.count()

    def save(arrays, path):
        if isinstance(arrays, dict):
            np.savez(path.with_suffix(".npz"), **arrays)
            return path.with_suffix(".npz")
        path.mkdir()
        for number, batch in enumerate(arrays):
            np.savez(path / f"{number}.npz", **batch)
        return path

    def run(model, arrays, options, ranks=None, status=0, split=None, tune=None, **recipe):
        folder = tmp_path / f"run{next(numbers)}"
        folder.mkdir()
        data = {"train": {"path": save(arrays, folder / "train"), **(split or {})}}
        if tune is not None:
            data["tune"] = {"path": save(tune, folder / "tune")}
        steps = [*recipe.pop("before", []), {"train": options}]
        if len(steps) > 1:
            data["calibration"] = {"path": data["train"]["path"]}
        content = {"model": model, "output": folder / "out", "threads": 1, "data": data}
        path = write_recipe(content | {"steps": steps, "default_gate": False} | recipe)
        result = wring("run", path, ranks=ranks, status=status)
        if status == 2:
            assert not (folder / "out" / "model.onnx").exists()
            return result.stderr
        return Trained(model, folder / "out" / "model.onnx", result.stderr)

    return run


@pytest.fixture
def resnet(write_model):
    """A stem, a residual block, an inverted block and a head; and 32 inputs for it."""
    model = write_model(
        """resnet (float[N, 3, 16, 16] x) => (float[N, 10] y) {
            [stem] s0 = Conv<pads = [1, 1, 1, 1]>(x, w0)
            [norm] s1 = BatchNormalization(s0, gamma, beta, mean, variance)
            s2 = Relu(s1)
            [pool] p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s2)
            ["/block/conv1"] a0 = Conv<pads = [1, 1, 1, 1]>(p, w1, b1)
            a1 = Relu(a0)
            ["/block/conv2"] a2 = Conv<pads = [1, 1, 1, 1]>(a1, w2, b2)
            [residual] a3 = Add(a2, p)
            a4 = Relu(a3)
            [depthwise] d0 = Conv<group = 16, pads = [1, 1, 1, 1]>(a4, w3, b3)
            d1 = Clip(d0, zero, six)
            [pointwise] d2 = Conv(d1, w4, b4)
            d3 = HardSwish(d2)
            [average] g = GlobalAveragePool(d3)
            f = Flatten(g)
            [head] y = Gemm<transB = 1>(f, w5, b5)
        }""",
        {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (16, 16, 3, 3), "w3": (16, 1, 3, 3)}
        | {"w4": (32, 16, 1, 1), "b4": (32,), "w5": (10, 32), "b5": (10,)}
        | dict.fromkeys(["b1", "b2", "b3", "beta", "mean"], (16,))
        | dict.fromkeys(["gamma", "variance"], np.linspace(0.5, 2, 16, dtype=np.float32))
        | {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)},
    )
    return model, {"x": normal(32, 3, 16, 16)}
