"""A wide-and-deep recommender, trained on synthetic clicks that a hidden model draws."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.data import Arrays
from torch import nn
from torch.nn import functional

from zoo.common import BATCH, Builder, Sources, export, save

VOCABULARIES = (20000, 10000, 5000, 2000, 1000, 500, 200, 100)
NUMBERS, WIDTH = 4, 16
SPLITS = {"train": 300_000, "calibration": 1024, "eval": 100_000}


def draw_clicks(count: int) -> Arrays:
    """Categories are as skewed as Zipf's law. Each has a bias, and tastes that meet in pairs."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((count, NUMBERS)).astype(np.float32)
    logits = 0.4 * numbers[:, 0] - 0.3 * np.abs(numbers[:, 1]) - 1
    columns, tastes = [], []
    for size in VOCABULARIES:
        popularity = 1 / np.arange(1, size + 1)
        columns.append(random.choice(size, count, p=popularity / popularity.sum()))
        logits += random.normal(0, 0.4, size)[columns[-1]]
        tastes.append(random.normal(0, 0.5, (size, 4))[columns[-1]])
    logits += sum((a * b).sum(1) for a, b in zip(tastes[:4], tastes[4:], strict=True))
    labels = (random.logistic(size=count) < logits).astype(np.int64)
    return {"categories": np.stack(columns, 1), "numbers": numbers, "labels": labels}


class WideAndDeep(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.wide = nn.ModuleList(nn.Embedding(size, 1, sparse=True) for size in VOCABULARIES)
        self.deep = nn.ModuleList(nn.Embedding(size, WIDTH, sparse=True) for size in VOCABULARIES)
        for table in self.tables():
            nn.init.normal_(table, std=0.02)
        self.layers = nn.Sequential(
            nn.Linear(len(VOCABULARIES) * WIDTH + NUMBERS, 64),
            nn.ReLU(),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Linear(32, 1),
        )

    def tables(self) -> list[nn.Parameter]:
        return [*self.wide.parameters(), *self.deep.parameters()]

    def forward(self, categories: torch.Tensor, numbers: torch.Tensor) -> Any:
        fields = [categories[:, field] for field in range(len(VOCABULARIES))]
        wide = sum(table(ids) for table, ids in zip(self.wide, fields, strict=True))
        deep = [table(ids) for table, ids in zip(self.deep, fields, strict=True)]
        return torch.sigmoid(wide + self.layers(torch.cat([*deep, numbers], 1)))

    def fit(self, data: Arrays, batch_size: int, rate: float, epsilon: float = 1e-8) -> None:
        """One pass, in order: Adam, and SparseAdam for the tables."""
        optimizers = [
            torch.optim.SparseAdam(self.tables(), rate, eps=epsilon),
            torch.optim.Adam(self.layers.parameters(), rate, eps=epsilon),
        ]
        arrays = (torch.tensor(data[name]) for name in ("categories", "numbers", "labels"))
        for *inputs, labels in zip(*(array.split(batch_size) for array in arrays), strict=True):
            self.zero_grad()
            loss = functional.binary_cross_entropy(self(*inputs)[:, 0], labels.float())
            torch.autograd.backward(loss)
            for optimizer in optimizers:
                optimizer.step()

    def write(self, folder: Path, data: Arrays) -> None:
        inputs = {name: (torch.tensor(data[name][:2]), BATCH) for name in ("categories", "numbers")}
        export(self, folder, inputs, {"click": BATCH})


def wide_and_deep(_: Sources, folder: Path) -> None:
    data = draw_clicks(sum(SPLITS.values()))
    start = 0
    for split, count in SPLITS.items():
        part = {name: array[start : start + count] for name, array in data.items()}
        save(folder / f"{split}.npz", part)
        start += count
    model = WideAndDeep()
    model.fit(dict(np.load(folder / "train.npz")), batch_size=1024, rate=0.01)
    model.write(folder, data)


BUILDERS: dict[str, Builder] = {"wide_and_deep": wide_and_deep}
