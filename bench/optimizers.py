"""Ten steps of each optimizer on seeded random data, against PyTorch's."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from harness.results import Results, run_benchmark
from harness.wring import Wring
from onnx import numpy_helper
from torch import nn
from torch.nn import functional
from zoo.common import BATCH, export, save

STEPS, BATCH_SIZE, CLASSES = 10, 7, 10
TOKENS, LENGTH, WIDTH, HEADS = 50, 12, 32, 4
TOLERANCE = 1e-4
WEIGHT_DECAY, CLIP_NORM = 0.05, 1.0

OPTIMIZERS: dict[str, tuple[Any, float, dict[str, Any]]] = {
    "sgd": (torch.optim.SGD, 0.05, {"momentum": 0.9}),
    "adam": (torch.optim.Adam, 0.001, {}),
    "adamw": (torch.optim.AdamW, 0.001, {}),
}

# Neither model has a bias that the loss cannot depend on, as one before a batch norm or on the keys
# is. Its gradient would be rounding noise, which Adam scales up to full steps.


class Cnn(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU6(),
            nn.Conv2d(16, 16, 1),
        )
        self.head = nn.Sequential(
            nn.Conv2d(16, 32, 3, stride=2),
            nn.Hardswish(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(32, CLASSES),
        )

    def forward(self, x: torch.Tensor) -> Any:
        x = self.stem(x)
        return self.head(x + self.block(x))


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.mask = nn.Buffer(torch.full((LENGTH, LENGTH), -1e9).triu(1))

    def forward(self, x: torch.Tensor) -> Any:
        heads = self.project(x).reshape(-1, LENGTH, 3, HEADS, WIDTH // HEADS)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()
        scores = query @ key.transpose(2, 3) / (WIDTH // HEADS) ** 0.5 + self.mask
        x = x + self.merge((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    """A causal language model whose head is tied to its embeddings."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(TOKENS, WIDTH) * 0.1)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) * 0.1)
        self.body = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))

    def forward(self, x: torch.Tensor) -> Any:
        return self.body(functional.embedding(x, self.tokens) + self.positions) @ self.tokens.T


def make(name: str) -> tuple[nn.Module, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    samples = STEPS * BATCH_SIZE
    if name == "transformer":
        return Transformer(), {"x": torch.randint(TOKENS, (samples, LENGTH))}
    return Cnn(), {
        "x": torch.randn(samples, 3, 16, 16),
        "labels": torch.randint(CLASSES, (samples,)),
    }


def train_in_pytorch(model: nn.Module, data: dict[str, torch.Tensor], kind: str) -> list[float]:
    """Returns the loss of each step. As in wring, biases and gains do not decay."""
    optimizer_type, rate, options = OPTIMIZERS[kind]
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = optimizer_type(groups, lr=rate, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    model.train()
    losses = []
    for rows in torch.arange(STEPS * BATCH_SIZE).split(BATCH_SIZE):
        x = data["x"][rows]
        if "labels" in data:
            loss = functional.cross_entropy(model(x), data["labels"][rows])
        else:
            loss = functional.cross_entropy(model(x)[:, :-1].transpose(1, 2), x[:, 1:])
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return losses


def recipe(folder: Path, kind: str) -> dict[str, Any]:
    _, rate, options = OPTIMIZERS[kind]
    step = {"optimizer": kind, "learning_rate": rate, "warmup": 0, "batch_norm": "sync"}
    step |= {"weight_decay": WEIGHT_DECAY, "clip_norm": CLIP_NORM, **options}
    split = {"path": str(folder / "train.npz"), "batch_size": BATCH_SIZE, "shuffle": False}
    return {
        "model": str(folder / "model.onnx"),
        "data": {"train": split},
        "steps": [{"train": step}],
    }


def state_of(model: nn.Module) -> dict[str, Any]:
    """Parameters and running statistics."""
    return {
        name: value.numpy().copy()
        for name, value in model.state_dict().items()
        if not name.endswith(("num_batches_tracked", "mask"))
    }


def farthest(first: dict[str, Any], second: dict[str, Any]) -> float:
    return max(float(np.abs(value - second[name]).max()) for name, value in first.items())


def measure(folder: Path, wring: Wring, results: Results) -> None:
    torch.set_num_threads(1)
    model, data = make(folder.name)
    start = state_of(model)
    export(model, wring.scratch, {"x": (data["x"][:2], BATCH)}, {"y": BATCH}, "unfolded")
    save(wring.scratch / "train.npz", {name: array.numpy() for name, array in data.items()})
    for kind in OPTIMIZERS:
        model, _ = make(folder.name)
        losses = train_in_pytorch(model, data, kind)
        output = wring.run(kind, recipe(wring.scratch, kind))
        initializers = onnx.load(output.model).graph.initializer
        ours = {tensor.name: numpy_helper.to_array(tensor) for tensor in initializers}
        curve = [point["loss"] for point in output.report["steps"][0]["training"]["curve"]]
        theirs = state_of(model)
        weights_apart = farthest(theirs, ours)
        losses_apart = float(np.abs(np.subtract(curve, losses)).max())
        results.rows.append(
            {
                "optimizer": kind,
                "largest move": farthest(theirs, start),
                "weights apart": weights_apart,
                "losses apart": losses_apart,
            }
        )
        results.at_most(f"{kind}: weights from PyTorch's", weights_apart, TOLERANCE)
        results.at_most(f"{kind}: losses from PyTorch's", losses_apart, TOLERANCE)


if __name__ == "__main__":
    run_benchmark(__doc__, ["cnn", "transformer"], measure, prepared=False)
