"""The `arm` target in ONNX Runtime's aarch64 build, under QEMU: accuracy and kernels, not speed."""

from pathlib import Path

import onnx
from harness.arm_runtime import CPUS, run_on_arm
from harness.held_out import choose_batches, pooled_sqnr, save_batches
from harness.kernels import INTEGER_OPERATORS
from harness.results import Results, run_benchmark
from harness.runtime import run_model
from harness.wring import Recipe, Wring

# The batches that each is run on.
MODELS = {"mobilenet_v2_fashion": 32, "mobilenet_v2_imagenet": 1, "resnet18": 1, "minilm": 1}
CALIBRATION_BATCHES = 8
# A value near the middle of two codes may go either way, and the difference spreads.
MOST_GAP_DB = 0.5


def measure(folder: Path, wring: Wring, results: Results) -> None:
    original = folder / "model.onnx"
    batches = choose_batches(folder, "eval", MODELS[folder.name])
    calibration = choose_batches(folder, "calibration", CALIBRATION_BATCHES)
    data = {"calibration": save_batches(wring.scratch / "calibration", calibration)}
    data["eval"] = save_batches(wring.scratch / "eval", batches)
    recipe: Recipe = {"model": str(original), "target": "arm", "data": data, "steps": ["quantize"]}
    output = wring.run("arm", recipe)
    reported = output.report["sqnr_db"]
    planned = sum(
        layer["compressed"] and "float" not in layer["detail"] and layer["op"] != "Gather"
        for layer in output.report["steps"][0]["layers"]
    )
    reference = run_model(original, batches)

    for cpu in CPUS:
        optimized = wring.scratch / f"{cpu}.onnx"
        outputs = run_on_arm(output.model, batches, cpu, optimized)
        measured = pooled_sqnr(batches, reference, outputs)
        integer = sum(node.op_type in INTEGER_OPERATORS for node in onnx.load(optimized).graph.node)
        row = {"cpu": cpu, "samples": output.report["eval_samples"], "reported dB": reported}
        results.rows.append(row | {"measured dB": measured, "integer kernels": integer})
        results.at_most(f"{cpu}: dB from the report", abs(measured - reported), MOST_GAP_DB)
        results.at_least(f"{cpu}: integer kernels", integer, planned)


if __name__ == "__main__":
    run_benchmark(__doc__, MODELS, measure, ranks=1)
