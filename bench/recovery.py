"""What training wins back on Fashion-MNIST, over three seeds.

QAT and label-free distillation start from W4A8 with nearest rounding. A small student starts from
random weights, with a tenth of the labels. Every figure is of the written model in ONNX Runtime.
The settings were chosen on the held-out training images, never on the test images.
"""

import statistics
from pathlib import Path

import numpy as np
from harness.data import labels_of, read_batches
from harness.results import Results, run_benchmark
from harness.runtime import first_outputs
from harness.wring import Recipe, Wring

SEEDS = (0, 1, 2)
BATCH_SIZE = 64
UNLABELLED = -1

DEFAULT_W4A8: Recipe = {"quantize": {"weight_bits": 4}}
NEAREST_W4A8: Recipe = {
    "quantize": {"weight_bits": 4, "bias_correction": False, "clip_weights": False}
}
QAT: Recipe = {"train": {"iterations": 600}}
FROM_SCRATCH: Recipe = {"initialize": "random", "learning_rate": 0.01}
ALONE: Recipe = {"train": FROM_SCRATCH | {"iterations": 500}}  # with more, it overfits
TAUGHT: Recipe = FROM_SCRATCH | {
    "iterations": 1500,
    "ignore_label": UNLABELLED,
    "label_weight": 0.2,
}


def write_training_sets(folder: Path, scratch: Path) -> dict[str, Path]:
    """The set with all its labels, with none, with a tenth, and that tenth by itself."""
    with np.load(folder / "train.npz") as arrays:
        images, labels = arrays["image"], arrays["labels"]
    tenth = np.arange(len(labels)) % 10 == 0
    paths = {name: scratch / f"{name}.npz" for name in ("unlabelled", "partly", "tenth")}
    np.savez(paths["unlabelled"], image=images)
    np.savez(paths["partly"], image=images, labels=np.where(tenth, labels, UNLABELLED))
    np.savez(paths["tenth"], image=images[tenth], labels=labels[tenth])
    return paths | {"labelled": folder / "train.npz"}


def make_recipes(folder: Path, sets: dict[str, Path]) -> dict[str, Recipe]:
    def recipe(model: str, steps: list[Recipe], train: str | None = None) -> Recipe:
        data: Recipe = {}
        if "quantize" in steps[0]:
            data["calibration"] = {"path": str(sets["unlabelled"]), "limit": 512, "batch_size": 32}
        if train:
            data["train"] = {"path": str(sets[train]), "batch_size": BATCH_SIZE}
        return {"model": str(folder / f"{model}.onnx"), "data": data, "steps": steps}

    taught = {"distill": TAUGHT | {"teacher": str(folder / "model.onnx")}}
    return {
        "nearest rounding": recipe("model", [NEAREST_W4A8]),
        "default W4A8": recipe("model", [DEFAULT_W4A8]),
        "QAT": recipe("model", [NEAREST_W4A8, QAT], "labelled"),
        "label-free distillation": recipe("model", [NEAREST_W4A8, {"distill": {}}], "unlabelled"),
        "student alone": recipe("student", [ALONE], "tenth"),
        "student distilled": recipe("student", [taught], "partly"),
    }


def top1_percent(model: Path, folder: Path, split: str) -> float:
    batches = read_batches(folder, split, 250)
    predictions = np.concatenate(first_outputs(model, batches)).argmax(1)
    return float(100 * np.mean(predictions == labels_of(batches)))


def measure(folder: Path, wring: Wring, results: Results) -> None:
    def score(name: str, models: list[Path]) -> list[float]:
        test = [top1_percent(model, folder, "eval") for model in models]
        held_out = statistics.mean(top1_percent(model, folder, "held_out") for model in models)
        by_seed = ", ".join(f"{value:.2f}" for value in test)
        results.rows.append(
            {"run": name, "test": by_seed, "mean": statistics.mean(test), "held_out": held_out}
        )
        return test

    def run(name: str, recipe: Recipe) -> list[Path]:
        stem = name.replace(" ", "_")
        return [wring.run(f"{stem}_{seed}", recipe | {"seed": seed}).model for seed in SEEDS]

    (original,) = score("float", [folder / "model.onnx"])
    recipes = make_recipes(folder, write_training_sets(folder, wring.scratch))
    top1 = {name: np.array(score(name, run(name, recipe))) for name, recipe in recipes.items()}

    rounded = top1["nearest rounding"]
    for name, share in {"QAT": 2 / 3, "label-free distillation": 1 / 2}.items():
        won_back = (top1[name] - rounded) / (original - rounded)
        results.at_least(f"share that {name} wins back, worst seed", float(won_back.min()), share)
    gain = float((top1["student distilled"] - top1["student alone"]).min())
    results.check("points that the student gains, worst seed", gain, "above 0", gain > 0)


if __name__ == "__main__":
    run_benchmark(__doc__, ["mobilenet_v2_fashion"], measure)
