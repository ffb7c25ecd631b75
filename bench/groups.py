"""Cuts a random half of every group of real models, and times the finding of groups.

`growth` is a series of made-up networks, each with ten times the layers of the last.
"""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
from harness import REPOSITORY
from harness.data import Arrays, inputs_of, read_batches
from harness.results import Results, run_benchmark
from harness.runtime import run_model
from harness.wring import Wring
from onnx import helper, numpy_helper

MODELS = [
    *("resnet18", "resnet18_dynamo", "resnet18_unfolded", "resnet50"),
    *("mobilenet_v2", "mobilenet_v3", "vit", "distilbert", "distilbert_dynamo", "minilm"),
    *("distilgpt2", "ppocr_detector", "ppocr_recognizer", "ppocr_direction", "detector", "piper"),
]


def cut_groups(*arguments: object) -> str:
    command = [str(word) for word in (REPOSITORY / "build/tests/cut_groups", *arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def seconds_to_find(model: Path) -> float:
    return min(float(cut_groups(model)) for _ in range(3))


def write_residual_network(path: Path, blocks: int, channels: int = 64) -> None:
    """One residual stream runs through it all, so that one group grows with the graph."""
    random = np.random.default_rng(0)
    lines, weights = ["s0 = Conv(x, stem)"], {"stem": (channels, 3, 1, 1)}
    for i in range(blocks):
        lines += [f"a{i} = Conv(s{i}, u{i})", f"b{i} = Relu(a{i})", f"c{i} = Conv(b{i}, v{i})"]
        lines += [f"s{i + 1} = Add(s{i}, c{i})"]
        weights |= dict.fromkeys((f"u{i}", f"v{i}"), (channels, channels, 1, 1))
    lines += [f"y = Conv(s{blocks}, head)"]
    weights["head"] = (10, channels, 1, 1)
    graph = onnx.parser.parse_graph(
        "g (float[N, 3, 8, 8] x) => (float[N, 10, 8, 8] y) {" + "\n".join(lines) + "}"
    )
    for name, shape in weights.items():
        graph.initializer.append(numpy_helper.from_array(random.random(shape, np.float32), name))
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)


def measure_growth(scratch: Path, results: Results) -> None:
    per_layer = []
    for blocks in (25, 250, 2500):
        write_residual_network(scratch / "model.onnx", blocks)
        layers, seconds = 2 * blocks + 2, seconds_to_find(scratch / "model.onnx")
        results.rows.append({"layers": layers, "seconds": seconds})
        per_layer.append(seconds / layers)
    results.at_most("time a layer at 100x, over that at 1x", per_layer[-1] / per_layer[0], 3)


def first_inputs(folder: Path) -> Arrays:
    batch = inputs_of(read_batches(folder, "calibration", 2)[0])
    if folder.name == "piper":
        batch["scales"] = np.array([0, 1, 0], np.float32)  # no noise
    return batch


def logits_of(path: Path, inputs: Arrays) -> Arrays:
    """The outputs, without a last Sigmoid: ONNX Runtime's keeps few digits of a result near 0."""
    model = onnx.load(path)
    if model.graph.node[-1].op_type == "Sigmoid":
        model.graph.node[-1].op_type = "Identity"
        onnx.save(model, path)
    return run_model(path, [inputs])[0]


def largest_difference(scratch: Path, inputs: Arrays) -> float:
    """Between the cut and the masked model's outputs, over the largest of the latter."""
    cut, masked = (logits_of(scratch / name, inputs) for name in ("cut.onnx", "masked.onnx"))
    return float(np.max([abs(cut[name] - y).max() / abs(y).max() for name, y in masked.items()]))


def measure(folder: Path, wring: Wring, results: Results) -> None:
    if folder.name == "growth":
        measure_growth(wring.scratch, results)
        return
    model, inputs = folder / "model.onnx", first_inputs(folder)
    np.savez(wring.scratch / "inputs.npz", allow_pickle=False, **inputs)
    account = json.loads(cut_groups(model, wring.scratch, 0))
    (wring.scratch / "groups.json").write_text(json.dumps(account["groups"], indent=2))
    onnx.checker.check_model(wring.scratch / "cut.onnx", full_check=True)
    kinds = [group["kind"] for group in account["groups"] if not group["whole_because"]]
    results.rows.append(
        {kind: kinds.count(kind) for kind in ("channels", "feed-forward", "heads")}
        | {"whole": len(account["groups"]) - len(kinds)}
        | {"size left": (wring.scratch / "cut.onnx").stat().st_size / model.stat().st_size}
    )
    results.at_least("groups cut", len(kinds), 1)
    results.at_most("cut against masked", largest_difference(wring.scratch, inputs), 1e-3)
    predicted, counted = account["predicted"], account["counted"]
    results.check("multiply-adds and parameters", predicted, str(counted), predicted == counted)
    if folder.name == "resnet50":
        results.at_most("seconds to find the groups", seconds_to_find(model), 1)
    for name in ("cut.onnx", "masked.onnx"):
        (wring.scratch / name).unlink()


if __name__ == "__main__":
    run_benchmark(__doc__, [*MODELS, "growth"], measure, prepared=False)
