"""How time and private memory grow with depth, for GPTQ, AdaRound and `prune`.

Each figure is the median of three whole runs, checks and evaluation included, taken in turns.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from harness.results import Results, run_benchmark
from harness.usage import Usage, measure_command
from harness.wring import Recipe, Wring

RUNS = 3
SAMPLES = 1024
MOST_GROWTH_IN_TIME = 11


@dataclass(frozen=True)
class Case:
    step: Recipe
    width: int
    layers: int  # of the shallower model
    most_added_mb: float | None = None  # on each rank


CASES = {
    "gptq": Case({"quantize_weights": {"bits": 4, "rounding": "gptq"}}, 768, 8, most_added_mb=60),
    "adaround": Case({"quantize": {"weight_bits": 4, "rounding": "adaround"}}, 64, 100),
    "prune": Case({"prune": {}}, 32, 300),
}


def write_blocks(folder: Path, layers: int, width: int) -> Recipe:
    """Residual blocks of two dense layers, with random weights and samples."""
    blocks = layers // 2
    lines = [
        f"u{at} = MatMul(x{at}, up{at}) r{at} = Relu(u{at}) d{at} = MatMul(r{at}, down{at}) "
        f"x{at + 1} = Add(d{at}, x{at})"
        for at in range(blocks)
    ]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[N, {width}] x0) => '
        f"(float[N, {width}] x{blocks}) {{ {' '.join(lines)} }}"
    )
    random = np.random.default_rng(0)
    for at in range(blocks):
        for name, gain in (("up", 1), ("down", 1 / blocks)):
            weight = random.standard_normal((width, width), np.float32) * (gain / width**0.5)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{at}"))
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "calibration.npy", random.standard_normal((SAMPLES, width), np.float32))
    calibration = {"path": str(folder / "calibration.npy"), "batch_size": SAMPLES // 4}
    return {"model": str(folder / "model.onnx"), "data": {"calibration": calibration}}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    case = CASES[folder.name]
    recipes = {
        layers: write_blocks(wring.scratch / str(layers), layers, case.width)
        | {"steps": [case.step]}
        for layers in (case.layers, 10 * case.layers)
    }
    runs: dict[int, list[Usage]] = {layers: [] for layers in recipes}
    for _ in range(RUNS):
        for layers, recipe in recipes.items():
            command = wring.command("wring", recipe)
            runs[layers].append(measure_command(command, wring.scratch / "wring.log"))

    seconds, megabytes = [], []
    for layers, usages in runs.items():
        seconds.append(statistics.median(usage.seconds for usage in usages))
        megabytes.append(statistics.median(usage.peak_private_mb for usage in usages) / wring.ranks)
        results.rows.append(
            {"layers": layers, "seconds": seconds[-1], "private MB a rank": megabytes[-1]}
        )
    results.at_most("growth in time", seconds[1] / seconds[0], MOST_GROWTH_IN_TIME)
    if case.most_added_mb is not None:
        results.at_most("added private MB a rank", megabytes[1] - megabytes[0], case.most_added_mb)


if __name__ == "__main__":
    run_benchmark(__doc__, CASES, measure, prepared=False)
