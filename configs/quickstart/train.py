"""Trains the quickstart's model on Fashion-MNIST and cuts its data slices."""

import argparse
import gzip
import struct
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import nn

MEAN, STD = 0.286, 0.353  # recipe.yaml repeats these
CALIBRATION_IMAGES, EVALUATION_IMAGES = 512, 2000
EPOCHS, BATCH_SIZE = 4, 64


def read_idx(path: Path) -> NDArray[np.uint8]:
    raw = gzip.decompress(path.read_bytes())
    rank = raw[3]
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(
        struct.unpack_from(f">{rank}I", raw, 4)
    )


def write_idx(path: Path, array: NDArray[np.uint8]) -> None:
    header = struct.pack(f">HBB{array.ndim}I", 0, 0x08, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class InvertedResidual(nn.Module):  # type: ignore[misc, unused-ignore]
    """MobileNetV2's block: widen, filter each channel, narrow."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 3 * inputs
        self.expand = nn.Sequential(*convolution(inputs, wide, 1), nn.ReLU6())
        self.depthwise = nn.Sequential(*convolution(wide, wide, 3, stride, groups=wide), nn.ReLU6())
        self.project = nn.Sequential(*convolution(wide, outputs, 1))
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.project(self.depthwise(self.expand(features)))
        return features + result if self.has_shortcut else result


class Classifier(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(*convolution(1, 16, 3, stride=2), nn.ReLU6())
        widths_and_strides = [(16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)]
        self.blocks = nn.Sequential(*(InvertedResidual(*block) for block in widths_and_strides))
        self.widen = nn.Sequential(
            *convolution(64, 128, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )
        self.head = nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.widen(self.blocks(self.stem(images))))
        return logits


def normalize(images: NDArray[np.uint8]) -> torch.Tensor:
    return (torch.tensor(images).unsqueeze(1) / 255 - MEAN) / STD


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int) -> None:
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    steps = epochs * -(-len(images) // BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, total_steps=steps)
    for epoch in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH_SIZE):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1} of {epochs}", flush=True)
    model.eval()


def export(model: nn.Module, path: Path) -> None:
    """Leaves the batch norms for wring to fold. This exporter records no stack traces."""
    torch.onnx.export(
        model,
        (torch.zeros(2, 1, 28, 28),),
        path,
        dynamo=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        do_constant_folding=False,
        opset_version=17,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
    )
    onnx.checker.check_model(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="the IDX files"
    )
    data = parser.parse_args().data
    here = Path(__file__).parent
    train_images = read_idx(data / "train-images-idx3-ubyte.gz")
    train_labels = read_idx(data / "train-labels-idx1-ubyte.gz")
    test_images = read_idx(data / "t10k-images-idx3-ubyte.gz")[:EVALUATION_IMAGES]
    test_labels = read_idx(data / "t10k-labels-idx1-ubyte.gz")[:EVALUATION_IMAGES]
    write_idx(here / "calibration-images.idx.gz", train_images[:CALIBRATION_IMAGES])
    write_idx(here / "calibration-labels.idx.gz", train_labels[:CALIBRATION_IMAGES])
    write_idx(here / "eval-images.idx.gz", test_images)
    write_idx(here / "eval-labels.idx.gz", test_labels)

    torch.manual_seed(0)
    model = Classifier()
    train(model, normalize(train_images), torch.tensor(train_labels).long(), EPOCHS)
    with torch.no_grad():
        predictions = model(normalize(test_images)).argmax(1).numpy()
    print(f"top-1 on the evaluation slice: {(predictions == test_labels).mean():.4f}")
    export(model, here / "model.onnx")


if __name__ == "__main__":
    main()
