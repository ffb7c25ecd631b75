"""Torch-Pruning on the quickstart's model, and recovery in PyTorch as wring's `train` does it."""

import copy
import json
import math
import runpy
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import torch
import torch_pruning
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from harness import REPOSITORY

EXAMPLE = torch.zeros(1, 1, 28, 28)
# By name: the importance, and whether channels are ranked across layers.
METHODS = {
    "magnitude, uniform": (torch_pruning.importance.GroupMagnitudeImportance, False),
    "magnitude, global": (torch_pruning.importance.GroupMagnitudeImportance, True),
    "Taylor, global": (torch_pruning.importance.GroupTaylorImportance, True),
}


@dataclass(frozen=True)
class Recovery:
    """What both sides are given. The optimizer is AdamW, with no decay, on a cosine schedule."""

    keep_macs: float
    calibration_samples: int
    epochs: int
    batch_size: int
    learning_rate: float
    warmup: float


def read_split(folder: Path, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(folder / f"{split}.npz") as arrays:
        return torch.tensor(arrays["image"]), torch.tensor(arrays["labels"])


def load_classifier(path: Path) -> nn.Module:
    model: nn.Module = runpy.run_path(str(REPOSITORY / "configs/quickstart/train.py"))[
        "Classifier"
    ]()
    stored = {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in onnx.load(path).graph.initializer
    }
    model.load_state_dict(stored)
    return model.eval()


def operations(model: nn.Module) -> int:
    with FlopCounterMode(display=False) as counter:
        model(EXAMPLE)
    return int(counter.get_total_flops())


def prune_to_budget(
    original: nn.Module, method: str, keep_macs: float, sample: tuple[torch.Tensor, torch.Tensor]
) -> nn.Module:
    """Bisects the pruning ratio, and returns the smallest model that is not under the budget."""
    importance, is_global = METHODS[method]
    torch.autograd.backward(nn.functional.cross_entropy(original(sample[0]), sample[1]))
    best, low, high = original, 0.0, 0.9
    for _ in range(10):
        model, ratio = copy.deepcopy(original), (low + high) / 2
        for weight, source in zip(model.parameters(), original.parameters(), strict=True):
            weight.grad = copy.deepcopy(source.grad)
        torch_pruning.pruner.BasePruner(
            model,
            EXAMPLE,
            importance(),
            global_pruning=is_global,
            pruning_ratio=ratio,
            ignored_layers=[model.head],
        ).step()
        if operations(model) >= keep_macs * operations(original):
            best, low = model, ratio
        else:
            high = ratio
    return best


def recover(model: nn.Module, data: tuple[torch.Tensor, torch.Tensor], plan: Recovery) -> None:
    images, labels = data
    model.train().to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    steps = plan.epochs * -(-len(images) // plan.batch_size)
    rise = round(plan.warmup * steps)

    def rate(step: int) -> float:
        if step < rise:
            return (step + 1) / rise
        return (1 + math.cos(math.pi * (step - rise) / (steps - rise))) / 2

    optimizer = torch.optim.AdamW(
        model.parameters(), plan.learning_rate, weight_decay=0, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    for _ in range(plan.epochs):
        for batch in torch.randperm(len(images)).split(plan.batch_size):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
    model.eval()


def top1_percent(model: nn.Module, data: tuple[torch.Tensor, torch.Tensor]) -> float:
    with torch.no_grad():
        predictions = torch.cat([model(images).argmax(1) for images in data[0].split(250)])
    return 100 * float((predictions == data[1]).float().mean())


def peer_result(folder: Path, method: str, plan: Recovery, seed: int) -> dict[str, float]:
    """The share of multiply-adds kept, and top-1 on `eval` and `held_out`. Kept in cache/."""
    cache = folder / "cache" / f"torch-pruning-{version('torch-pruning')}"
    path = cache / ("_".join(map(str, [method, *asdict(plan).values(), seed])) + ".json")
    if not path.exists():
        torch.manual_seed(seed)
        original, train = load_classifier(folder / "model.onnx"), read_split(folder, "train")
        chosen = torch.randperm(len(train[0]))[: plan.calibration_samples]
        sample = (train[0][chosen], train[1][chosen])
        model = prune_to_budget(original, method, plan.keep_macs, sample)
        recover(model, train, plan)
        result = {
            name: top1_percent(model, read_split(folder, name)) for name in ("eval", "held_out")
        }
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result | {"macs": operations(model) / operations(original)}))
    return dict(json.loads(path.read_text()))
