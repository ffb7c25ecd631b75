"""Steady-state time of a QAT step, against PyTorch's eager QAT step on the same cores.

Both train the network with its batch norms folded, 8-bit quantizers on weights (per channel) and
activations (moving average), cross-entropy, and SGD with momentum, on batches of 16. wring's time
is the difference between a longer and a shorter run, so it includes reading the data.
"""

import time
from pathlib import Path

import numpy as np
import psutil
import torch
from harness.results import Results, run_benchmark
from harness.wring import Recipe, Wring
from torch import nn
from torch.ao import quantization
from torch.ao.nn.intrinsic import ConvReLU2d
from torch.ao.nn.quantized import FloatFunctional

BATCH_SIZE = 16
WARM_UP_STEPS, TIMED_STEPS = 1, 4
LEARNING_RATE, MOMENTUM = 1e-5, 0.9
PYTORCHS_RANGES: Recipe = {
    "weight_ranges": "channel_wise_abs_max",
    "activation_ranges": "moving_average_abs_max",
}
SPEED_OVER_PYTORCH = {"resnet18": 0.85, "mobilenet_v1": 1.5}
FORMATS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}


def convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Conv2d:
    """Initialized to keep activations in scale: denormal floats would slow PyTorch down."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def rectified(layer: nn.Conv2d) -> nn.Module:
    return ConvReLU2d(layer, nn.ReLU())  # type: ignore[no-untyped-call, unused-ignore]


class ResidualBlock(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            rectified(convolution(inputs, outputs, 3, stride)), convolution(outputs, outputs, 3)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.join = FloatFunctional()  # type: ignore[no-untyped-call, unused-ignore]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.join.add_relu(self.body(features), self.shortcut(features))
        return result


def resnet18() -> tuple[list[nn.Module], int]:
    layers = [rectified(convolution(3, 64, 7, 2)), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        layers.append(ResidualBlock(inputs, outputs))
        inputs = outputs
    return layers, inputs


def mobilenet_v1() -> tuple[list[nn.Module], int]:
    """With ReLU for ReLU6, which PyTorch cannot fuse."""
    layers = [rectified(convolution(3, 32, 3, 2))]
    inputs = 32
    for outputs in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if 64 <= inputs < outputs else 1
        layers.append(rectified(convolution(inputs, inputs, 3, stride, groups=inputs)))
        layers.append(rectified(convolution(inputs, outputs, 1)))
        inputs = outputs
    return layers, inputs


def pytorch_seconds_a_step(name: str, images: torch.Tensor, layout: torch.memory_format) -> float:
    layers, width = {"resnet18": resnet18, "mobilenet_v1": mobilenet_v1}[name]()
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    model = nn.Sequential(quantization.QuantStub(), *layers, *head)  # type: ignore[no-untyped-call, unused-ignore]
    model.qconfig = quantization.get_default_qat_qconfig("x86")  # type: ignore[no-untyped-call, unused-ignore]
    quantization.prepare_qat(model, inplace=True)
    model.to(memory_format=layout)
    images = images.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def train(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            loss = nn.functional.cross_entropy(model(images), torch.arange(BATCH_SIZE))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
        return time.perf_counter() - start

    train(WARM_UP_STEPS)
    return train(TIMED_STEPS) / TIMED_STEPS


def wring_seconds_a_step(folder: Path, data: Path, wring: Wring) -> float:
    def train(steps: int) -> float:
        options = {"iterations": steps, "learning_rate": LEARNING_RATE} | PYTORCHS_RANGES
        recipe: Recipe = {
            "model": str(folder / "model.onnx"),
            "data": {
                "calibration": {"path": str(data), "limit": 2, "batch_size": 1},
                "train": {"path": str(data), "batch_size": BATCH_SIZE},
            },
            "steps": [
                {"quantize": {"bias_correction": False}},
                {"train": options | {"optimizer": "sgd", "momentum": MOMENTUM}},
            ],
        }
        return float(wring.run(f"steps{steps}", recipe).report["steps"][-1]["seconds"])

    return (train(WARM_UP_STEPS + TIMED_STEPS) - train(WARM_UP_STEPS)) / TIMED_STEPS


def measure(folder: Path, wring: Wring, results: Results) -> None:
    images = np.array(np.load(folder / "calibration.npy", mmap_mode="r")[:BATCH_SIZE])
    data = wring.scratch / "batch.npz"
    np.savez(data, image=images, labels=np.arange(BATCH_SIZE))
    ours = wring_seconds_a_step(folder, data, wring)
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    peers = {
        f"PyTorch, {name}": pytorch_seconds_a_step(folder.name, torch.tensor(images), layout)
        for name, layout in FORMATS.items()
    }
    for name, seconds in ({"wring": ours} | peers).items():
        results.rows.append({"run": name, "ms_an_image": 1000 * seconds / BATCH_SIZE})
    speed = min(peers.values()) / ours
    results.at_least("speed over PyTorch's best", speed, SPEED_OVER_PYTORCH[folder.name])


if __name__ == "__main__":
    run_benchmark(__doc__, SPEED_OVER_PYTORCH, measure)
