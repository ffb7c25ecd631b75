"""PyTorch's eager QAT, set up as wring's is.

Batch norms are folded, and there is no dropout. Weights have 8-bit quantizers by channel, and
activations moving averages. The loss is cross-entropy, and the optimizer fused SGD with momentum.
"""

import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import transformers
from torch import nn
from torch.ao import quantization
from torch.ao.nn.intrinsic import ConvReLU2d
from torch.ao.nn.quantized import FloatFunctional

from harness.data import Arrays

LEARNING_RATE, MOMENTUM = 1e-5, 0.9
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FORMATS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}

type Step = Callable[[], None]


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


def prepare(model: Any) -> None:
    model.qconfig = quantization.get_default_qat_qconfig("x86")  # type: ignore[no-untyped-call, unused-ignore]
    quantization.prepare_qat(model.train(), inplace=True)


def step_of(logits: Callable[[], torch.Tensor], batch: Arrays, *optimizers: Any) -> Step:
    def step() -> None:
        torch.autograd.backward(
            nn.functional.cross_entropy(logits(), torch.tensor(batch["labels"]))
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def image_step(name: str, batch: Arrays, layout: torch.memory_format) -> Step:
    layers, width = {"resnet18": resnet18, "mobilenet_v1": mobilenet_v1}[name]()
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]
    model = nn.Sequential(quantization.QuantStub(), *layers, *head)  # type: ignore[no-untyped-call, unused-ignore]
    prepare(model)
    model.to(memory_format=layout)
    images = torch.tensor(batch["image"]).contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)
    return step_of(lambda: model(images), batch, optimizer)


def distilbert_step(batch: Arrays) -> Step:
    """The table of words is updated by rows, as wring's is."""
    model: Any = transformers.AutoModelForSequenceClassification.from_pretrained(
        DISTILBERT, dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
    )
    words = model.get_input_embeddings()
    words.sparse = True
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.LayerNorm):
            module.qconfig = None  # type: ignore[assignment, unused-ignore]
    prepare(model)
    dense = [parameter for parameter in model.parameters() if parameter is not words.weight]
    inputs = {name: torch.tensor(batch[name]) for name in ("input_ids", "attention_mask")}
    return step_of(
        lambda: model(**inputs).logits,
        batch,
        torch.optim.SGD(dense, LEARNING_RATE, MOMENTUM, fused=True),
        torch.optim.SGD([words.weight], LEARNING_RATE),
    )


def pytorch_steps(name: str, batch: Arrays) -> dict[str, Step]:
    """Each way of running a step on `batch`, warmed up."""
    torch.set_num_threads(len(psutil.Process().cpu_affinity()))
    if name == "distilbert":
        steps = {"PyTorch": distilbert_step(batch)}
    else:
        steps = {f"PyTorch, {key}": image_step(name, batch, FORMATS[key]) for key in FORMATS}
    for step in steps.values():
        step()
    return steps


def seconds_a_step(step: Step, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) / count
