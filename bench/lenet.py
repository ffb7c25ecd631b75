"""QAT of LeNet from random weights: its accuracy on held-out digits, on 1, 2 and 3 ranks."""

from dataclasses import replace
from pathlib import Path

from harness.data import inputs_of
from harness.kernels import count_kernels
from harness.results import Results, run_benchmark
from harness.runtime import Classifier
from harness.wring import Recipe, Wring, quantize_recipe

STEPS = 500


def qat_recipe(folder: Path, batch_size: int) -> Recipe:
    """The model's random weights are quantized first, so every step is quantization-aware."""
    recipe = quantize_recipe(folder, evaluate=True)
    recipe["threads"] = 1
    recipe["data"]["train"] = {"path": str(folder / "train.npz"), "batch_size": batch_size}
    recipe["steps"].append({"train": {"iterations": STEPS, "learning_rate": 0.001}})
    return recipe


def measure(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    for batch_size in (32, 31):  # 31 divides by neither 2 nor 3
        accuracies = []
        for ranks in (1, 2, 3):
            name = f"batch {batch_size}, ranks {ranks}"
            output = replace(wring, ranks=ranks).run(
                f"batch{batch_size}_ranks{ranks}", qat_recipe(folder, batch_size)
            )
            metric, top1 = output.report["metric"], classifier.quality(output.model).top1
            kernels = count_kernels(
                classifier.model, output.model, inputs_of(classifier.batches[0])
            )
            results.rows.append(
                {"batch": batch_size, "ranks": ranks, "top-1 at first": metric["baseline"]}
                | {"top-1": metric["compressed"], "in ONNX Runtime": top1}
                | {"integer share": kernels.integer_share}
            )
            results.at_least(f"{name}: top-1 in ONNX Runtime", top1, 0.9)
            difference = round(abs(top1 - metric["compressed"]), 6)
            results.at_most(f"{name}: difference from the report", difference, 0.002)
            accuracies.append(metric["compressed"])
        spread = round(max(accuracies) - min(accuracies), 6)
        results.at_most(f"batch {batch_size}: spread of top-1 over ranks", spread, 0.003)


if __name__ == "__main__":
    run_benchmark(__doc__, ["lenet"], measure)
