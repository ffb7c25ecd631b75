"""Drives wring through its command line."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from harness import PROGRAM, REPOSITORY
from harness.data import BATCH_SIZE, Arrays, split_path

type Recipe = dict[str, Any]

GATE_MISSED = 3


class WringError(Exception):
    """wring wrote no result."""


def split_recipe(folder: Path, name: str) -> Recipe:
    path = split_path(folder, name)
    keys: Recipe = {"path": str(path)} | ({} if path.is_dir() else {"batch_size": BATCH_SIZE})
    is_text = path.suffix == ".npz" and "attention_mask" in np.load(path)
    return keys | ({"mask": "attention_mask"} if is_text else {})


def quantize_recipe(
    folder: Path, target: str = "onnxruntime", evaluate: bool = False, **options: object
) -> Recipe:
    recipe: Recipe = {"model": str(folder / "model.onnx"), "target": target}
    recipe["data"] = {"calibration": split_recipe(folder, "calibration")}
    recipe["steps"] = [{"quantize": options}]
    if evaluate:
        recipe["data"]["eval"] = split_recipe(folder, "eval")
        recipe["evaluate"] = {"metric": "top1"}
    return recipe


def children_cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


@dataclass(frozen=True)
class Output:
    model: Path
    report: dict[str, Any]
    cpu_seconds: float  # of all the ranks


@dataclass(frozen=True)
class Wring:
    scratch: Path
    ranks: int

    def command(self, name: str, recipe: Recipe, resumes: bool = False) -> list[str]:
        """The command that runs `recipe` into the scratch folder's `name`, afresh by default.

        It has no default gate, since some benchmarks have random weights or ruin a model. A key
        whose value is None, that one too, is left to wring.
        """
        path, output = self.scratch / f"{name}.yaml", self.scratch / name
        keys = ({"default_gate": False} | recipe).items()
        given = {key: value for key, value in keys if value is not None}
        path.write_text(yaml.safe_dump(given, sort_keys=False))
        if not resumes:
            shutil.rmtree(output, ignore_errors=True)
        launcher = [str(REPOSITORY / "launch/local"), "-n", str(self.ranks)]
        return [*launcher, "run", str(path), "--output", str(output)]

    def run(self, name: str, recipe: Recipe, resumes: bool = False) -> Output:
        """A missed gate is no error here: the benchmarks judge the figures themselves."""
        before = children_cpu_seconds()
        self.execute(name, self.command(name, recipe, resumes))
        output = self.scratch / name
        report = json.loads((output / "report.json").read_text())
        return Output(output / "model.onnx", report, children_cpu_seconds() - before)

    def sweep(self, name: str, recipe: Recipe, key: str, values: list[Any]) -> list[Path]:
        """By `wring bench`, which skips the cases that it has finished. Gives their folders."""
        path, output = self.scratch / f"{name}.yaml", self.scratch / name
        recipes = [{"name": name, "steps": recipe["steps"], "sweep": {key: values}}]
        model = {"name": "model"} | {each: recipe[each] for each in recipe if each != "steps"}
        matrix = {"output": str(output), "timing": False, "models": [model], "recipes": recipes}
        path.write_text(yaml.safe_dump(matrix, sort_keys=False))
        self.execute(name, [REPOSITORY / "launch/local", "-n", str(self.ranks), "bench", path])
        cases = json.loads((output / "report.json").read_text())["cases"]
        return [output / case["folder"] for case in cases]

    def predict(self, model: Path, inputs: Arrays) -> Arrays:
        files = [self.scratch / "inputs.npz", self.scratch / "outputs.npz"]
        np.savez(files[0], allow_pickle=False, **inputs)
        self.execute("predict", [PROGRAM, "predict", model, *files])
        return dict(np.load(files[1]))

    def execute(self, name: str, command: list[Any]) -> None:
        log = self.scratch / f"{name}.log"
        with log.open("w") as file:
            status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
        if status not in (0, GATE_MISSED):
            raise WringError(f"exit status {status}; see {log}")
