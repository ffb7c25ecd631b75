"""Looks at what the `train` step wrote."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from quantized import graphs

PLAIN_SGD = {
    "optimizer": "sgd",
    "momentum": 0,
    "learning_rate": 0.1,
    "schedule": "constant",
    "warmup": 0,
}


def constants_of(path):
    return {
        tensor.name: numpy_helper.to_array(tensor)
        for graph in graphs(onnx.load(path).graph)
        for tensor in graph.initializer
    }


@dataclass
class Trained:
    source: Path
    model: Path
    messages: str

    @property
    def weights(self):
        return constants_of(self.model)

    @property
    def log(self):
        return json.loads((self.model.parent / "report.json").read_text())["steps"][-1]["training"]

    @property
    def changed(self):
        """The names of the source's constants that have other values now."""
        before = constants_of(self.source)
        return {
            name
            for name, value in self.weights.items()
            if name in before and not np.array_equal(value, before[name])
        }

    def assert_matches(self, expected, tolerance=1e-5):
        weights = self.weights
        for name, value in expected.items():
            np.testing.assert_allclose(weights[name], value, rtol=0, atol=tolerance, err_msg=name)
