"""What repair and training win back after pruning. Each model has its own experiment.

mobilenet_v2_fashion: half the multiply-adds and an epoch of training, against Torch-Pruning.
resnet18: repair alone.
mobilenet_v2_deep_fashion: configs/prune_chain.yaml.

wring's figures are of the written models in ONNX Runtime.
"""

import statistics
from pathlib import Path

import yaml
from harness import REPOSITORY
from harness.results import Results, run_benchmark
from harness.runtime import Classifier
from harness.torch_pruner import METHODS, Recovery, peer_result
from harness.wring import Recipe, Wring
from recovery import SEEDS, top1_percent

RECOVERY = Recovery(
    keep_macs=0.5,
    calibration_samples=512,
    epochs=1,
    batch_size=64,
    learning_rate=0.002,
    warmup=0.05,
)


def recovery_recipe(folder: Path) -> Recipe:
    source = {"path": str(folder / "train.npz"), "batch_size": RECOVERY.batch_size}
    training = {key: getattr(RECOVERY, key) for key in ("epochs", "learning_rate", "warmup")}
    return {
        "model": str(folder / "model.onnx"),
        "data": {"calibration": source | {"limit": RECOVERY.calibration_samples}, "train": source},
        "steps": [
            {"prune": {"keep_macs": RECOVERY.keep_macs}},
            {"train": training | {"batch_norm": "sync"}},
        ],
    }


def against_the_peer(folder: Path, wring: Wring, results: Results) -> None:
    def add_row(name: str, runs: list[dict[str, float]]) -> float:
        means = {key: statistics.mean(run[key] for run in runs) for key in runs[0]}
        by_seed = ", ".join(f"{run['eval']:.2f}" for run in runs)
        results.rows.append({"run": name, "by seed": by_seed, **means})
        return means["eval"]

    def score(model: Path) -> dict[str, float]:
        return {split: top1_percent(model, folder, split) for split in ("eval", "held_out")}

    def run(seed: int) -> dict[str, float]:
        output = wring.run(f"seed{seed}", recovery_recipe(folder) | {"seed": seed})
        macs = output.report["macs"]
        return score(output.model) | {"macs": macs["compressed"] / macs["baseline"]}

    original = add_row("original", [score(folder / "model.onnx")])
    own = add_row("wring", [run(seed) for seed in SEEDS])
    peers = [
        add_row(
            f"Torch-Pruning, {method}",
            [peer_result(folder, method, RECOVERY, seed) for seed in SEEDS],
        )
        for method in METHODS
    ]
    results.at_least("mean top-1, against the peer's best", own, max(peers))
    results.at_most("points lost", original - own, 1)


def repair_alone(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    calibration = {"path": str(folder / "calibration.npy"), "batch_size": 8}
    recipe: Recipe = {"model": str(classifier.model), "data": {"calibration": calibration}}

    def run(name: str, step: Recipe) -> tuple[float, Recipe]:
        output = wring.run("pruned", recipe | {"steps": [{"prune": step}]})
        quality = classifier.quality(output.model)
        results.rows.append({"run": name} | vars(quality))
        return 1 - quality.agreement, output.report["steps"][0]["tables"]

    repaired, tables = run("repaired", {"keep_macs": 0.8})
    # Repair also sways which groups are cut.
    overrides = [
        {"match": group["name"], "ratio": 1 - group["kept"] / group["units"], "align": 1}
        for group in tables["groups"]
        if group["kept"] < group["units"]
    ]
    plain: dict[str, Recipe] = {
        "repair: false": {"keep_macs": 0.8},
        "the same cut": {"overrides": overrides},
    }
    for name, step in plain.items():
        lost, _ = run(name, step | {"repair": False})
        results.at_most(f"lost agreement, against {name}", repaired / lost, 0.5)


def chain(folder: Path, wring: Wring, results: Results) -> None:
    text = (REPOSITORY / "configs/prune_chain.yaml").read_text()
    output = wring.run("chain", yaml.safe_load(text.replace("../out/models", str(folder.parent))))
    models = {"original": folder / "model.onnx", "compressed": output.model}
    top1 = {name: top1_percent(model, folder, "eval") for name, model in models.items()}
    size = {name: model.stat().st_size for name, model in models.items()}
    results.rows += [{"model": name, "bytes": size[name], "top-1": top1[name]} for name in models]
    results.at_least("original's megabytes", size["original"] / 1e6, 1)
    results.at_least("times smaller", size["original"] / size["compressed"], 6)
    results.at_most("points lost", top1["original"] - top1["compressed"], 1)


EXPERIMENTS = {
    "mobilenet_v2_fashion": against_the_peer,
    "resnet18": repair_alone,
    "mobilenet_v2_deep_fashion": chain,
}

if __name__ == "__main__":
    run_benchmark(
        __doc__, EXPERIMENTS, lambda folder, *rest: EXPERIMENTS[folder.name](folder, *rest)
    )
