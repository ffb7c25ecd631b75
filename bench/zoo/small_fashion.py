"""Two classifiers of Fashion-MNIST that are no MobileNets, and train in under a minute."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from zoo.classifiers import export_classifier, quickstart_script, write_fashion_splits
from zoo.common import Builder, Sources

PATCH, TOKENS, WIDTH, HEADS = 7, 16, 48, 4


def plain_cnn() -> nn.Module:
    """With no normalization and no shortcut."""
    features = [nn.Conv2d(1, 16, 5, stride=2, padding=2), nn.ReLU()]
    features += [nn.Conv2d(16, 32, 3, stride=2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    head = [nn.Linear(288, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*features, *head)


class Block(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.projections = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in "qkv")
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        normal, size = self.norm(tokens), WIDTH // HEADS
        query, key, value = (
            projection(normal).reshape(-1, TOKENS, HEADS, size).transpose(1, 2)
            for projection in self.projections
        )
        attention = (query @ key.transpose(2, 3) / size**0.5).softmax(-1)
        tokens = tokens + self.mix((attention @ value).transpose(1, 2).reshape(-1, TOKENS, WIDTH))
        result: torch.Tensor = tokens + self.feed_forward(tokens)
        return result


class Transformer(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, WIDTH, PATCH, PATCH)
        self.positions = nn.Parameter(0.02 * torch.randn(TOKENS, WIDTH))
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        logits: torch.Tensor = self.head(self.blocks(tokens).mean(1))
        return logits


def trained(sources: Sources, folder: Path, make: Callable[[], nn.Module]) -> None:
    model = make()
    quickstart_script()["train"](model, *write_fashion_splits(sources, folder), epochs=3)
    export_classifier(model, folder)


BUILDERS: dict[str, Builder] = {
    "cnn_fashion": partial(trained, make=plain_cnn),
    "transformer_fashion": partial(trained, make=Transformer),
}
