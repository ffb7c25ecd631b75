"""Small models, and a fixture that prunes them."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from quantized import normal, run_model, sqnr


def weights_of(path):
    return {item.name: numpy_helper.to_array(item) for item in onnx.load(path).graph.initializer}


class Pruned:
    def __init__(self, folder, log):
        self.folder, self.path, self.log = folder, folder / "model.onnx", log
        onnx.checker.check_model(self.path, full_check=True)
        self.weights = weights_of(self.path)
        self.report = json.loads((folder / "report.json").read_text())
        self.step = self.report["steps"][0]
        self.details = {layer["name"]: layer["detail"] for layer in self.step["layers"]}
        self.kept = {row["name"]: row["kept"] for row in self.step["tables"].get("groups", [])}

    def share(self, figure):
        return self.report[figure]["compressed"] / self.report[figure]["baseline"]

    def sqnr(self, original, inputs):
        outputs = (run_model(path, inputs) for path in (original, self.path))
        return sqnr(*(np.concatenate(own, axis=None) for own in outputs))


@pytest.fixture
def prune(tmp_path, wring, write_recipe):
    """prune(model, options, arrays=None, then=[], ...) gives a Pruned, or status 2's message."""
    numbers = itertools.count()

    def run(model, options, arrays=None, then=(), split=None, command="run", threads=1, **launch):
        name = f"run{next(numbers)}"
        recipe = {"model": model, "output": name, "threads": threads, "default_gate": False}
        if arrays is not None:
            np.savez(tmp_path / f"{name}.npz", **arrays)
            source = {"path": f"{name}.npz", "batch_size": 5} | (split or {})
            recipe["data"] = {"calibration": source}
        steps = [{"prune": options}, *then]
        result = wring(command, write_recipe(recipe | {"steps": steps}), **launch)
        if command == "check":
            return result.stdout
        return result.stderr if result.returncode == 2 else Pruned(tmp_path / name, result.stderr)

    return run


MLP = """mlp (float[N, 6] x) => (float[N, 4] y) {
    [first] a = Gemm<transB = 1>(x, w1, b1)
    [relu] b = Relu(a)
    [last] y = Gemm<transB = 1>(b, w2, b2)
}"""


@pytest.fixture
def mlp(write_model):
    return write_model(MLP, {"w1": (12, 6), "b1": (12,), "w2": (4, 12), "b2": (4,)})


@pytest.fixture
def cnn(write_model):
    text = """cnn (float[N, 3, 8, 8] x) => (float[N, 10] y) {
        ["/stem"] s0 = Conv<pads = [1, 1, 1, 1]>(x, w0, b0)
        s = Relu(s0)
        ["/block/conv1"] a0 = Conv<pads = [1, 1, 1, 1]>(s, w1)
        a1 = Relu(a0)
        ["/block/conv2"] a2 = Conv(a1, w2)
        a = Add(a2, s)
        ["/widen"] c0 = Conv<strides = [2, 2]>(a, w3)
        c = Relu(c0)
        g = GlobalAveragePool(c)
        f = Flatten(g)
        ["/head"] y = Gemm<transB = 1>(f, w4, b4)
    }"""
    shapes = {"w0": (32, 3, 3, 3), "b0": (32,), "w1": (48, 32, 3, 3), "w2": (32, 48, 1, 1)}
    return write_model(text, shapes | {"w3": (64, 32, 1, 1), "w4": (10, 64), "b4": (10,)})


IMAGES = {"x": normal(23, 3, 8, 8)}
LABELLED = IMAGES | {"labels": np.arange(23) % 10}
MASK = {"ratio": 0.5, "criterion": "l1", "mode": "mask"}
