"""Saves models with Paddle's own exporter: .pdmodel under Paddle 2, and .json under Paddle 3.

Run it with a Python that has Paddle: paddle_models.py FOLDER [NAME...]. The weights are seeded and
random. Each model's folder also gets inputs-0.npz and inputs-1.npz, which differ in shape.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import InputSpec

Arrays = dict[str, Any]
Built = tuple[Any, list[Any], list[Arrays]]
RANDOM = np.random.default_rng(0)


def normal(*shape: int) -> Any:
    return RANDOM.standard_normal(shape).astype("float32")


def classifier(model: Any, *shape: int) -> Built:
    """Batch norms take a batch's statistics, or the input would fade out on its way through."""
    for name, layer in model.named_sublayers():
        if isinstance(layer, nn.BatchNorm2D):
            layer._momentum = 0.0
            # As training leaves them: a residual branch adds little, and most units are active.
            scale = 0.2 if name.endswith("bn3") else 1.0
            layer.weight.set_value(scale * (1 + 0.1 * normal(*layer.weight.shape)))
            layer.bias.set_value(scale * (0.5 + 0.1 * normal(*layer.bias.shape)))
    with paddle.no_grad():
        model(paddle.to_tensor(normal(2, *shape)))
    batches = [{"image": normal(rows, *shape)} for rows in (1, 2)]
    return model, [InputSpec([None, *shape], "float32", "image")], batches


class Ernie(nn.Layer):  # type: ignore[misc]
    """PaddleNLP's ErnieForSequenceClassification in outline, with two narrow layers."""

    def __init__(self, vocabulary: int = 500, width: int = 64) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width, padding_idx=0)
        self.positions = nn.Embedding(64, width)
        self.types = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width, epsilon=1e-12)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu")
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.pooler = nn.Linear(width, width)
        self.head = nn.Linear(width, 3)

    def forward(self, input_ids: Any, token_type_ids: Any) -> Any:
        ones = paddle.ones_like(input_ids)
        places = paddle.cumsum(ones, axis=1) - ones
        x = self.words(input_ids) + self.positions(places) + self.types(token_type_ids)
        mask = paddle.unsqueeze((input_ids == 0).astype("float32") * -1e4, axis=[1, 2])
        x = self.encoder(self.norm(x), mask)
        return self.head(paddle.tanh(self.pooler(x[:, 0])))


def transformer() -> Built:
    batches = []
    for rows, length in ((2, 9), (3, 24)):
        ids = RANDOM.integers(1, 500, (rows, length))
        ids[0, -3:] = 0
        batches.append({"input_ids": ids, "token_type_ids": RANDOM.integers(0, 2, ids.shape)})
    return Ernie(), [InputSpec([None, None], "int64", name) for name in batches[0]], batches


class Vocoder(nn.Layer):  # type: ignore[misc]
    """Parallel WaveGAN's generator in outline: 16 samples a frame, from a spectrogram and noise."""

    def __init__(self, bands: int = 20, width: int = 16) -> None:
        super().__init__()
        self.context = nn.Conv1D(bands, bands, 5, bias_attr=False)
        self.smooth = nn.Conv2D(1, 1, (1, 9), padding=(0, 4), bias_attr=False)
        self.stretch = nn.Conv1DTranspose(bands, bands, 8, stride=4, padding=2)
        self.first = nn.Conv1D(1, width, 1)
        self.dilated = nn.LayerList(
            [nn.Conv1D(width, 2 * width, 3, padding=d, dilation=d) for d in (1, 2, 4, 8)]
        )
        self.guides = nn.LayerList([nn.Conv1D(bands, 2 * width, 1) for _ in range(4)])
        self.exits = nn.LayerList([nn.Conv1D(width, width, 1) for _ in range(4)])
        self.last = nn.Sequential(nn.LeakyReLU(0.2), nn.Conv1D(width, 1, 1), nn.Tanh())

    def forward(self, noise: Any, mel: Any) -> Any:
        guide = self.context(functional.pad(mel, [2, 2], mode="replicate", data_format="NCL"))
        guide = functional.interpolate(guide.unsqueeze(1), scale_factor=(1, 4), mode="nearest")
        guide = self.stretch(self.smooth(guide).squeeze(1))
        x = self.first(noise)
        for layer, dilated in enumerate(self.dilated):
            signal, gate = paddle.chunk(dilated(x) + self.guides[layer](guide), 2, axis=1)
            x = (self.exits[layer](paddle.tanh(signal) * functional.sigmoid(gate)) + x) * 0.5**0.5
        return self.last(x)


def vocoder() -> Built:
    specs = [InputSpec([None, 1, None], name="noise"), InputSpec([None, 20, None], name="mel")]
    batches = [
        {"noise": normal(rows, 1, 16 * frames), "mel": normal(rows, 20, frames)}
        for rows, frames in ((1, 11), (2, 37))
    ]
    return Vocoder(), specs, batches


class TwoBranches(nn.Layer):  # type: ignore[misc]
    """The sign of the input's mean chooses between two convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2D(3, 8, 3, padding=1)
        self.bright = nn.Sequential(nn.Conv2D(8, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU())
        self.dark = nn.Sequential(nn.Conv2D(8, 16, 1), nn.Hardswish())
        self.head = nn.Sequential(nn.AdaptiveAvgPool2D(1), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, image: Any) -> Any:
        x = functional.relu(self.stem(image))
        x = paddle.static.nn.cond(image.mean() > 0, lambda: self.bright(x), lambda: self.dark(x))
        return self.head(x)


def conditional() -> Built:
    batches = [{"image": normal(rows, 3, 16, 16) + shift} for rows, shift in ((1, 0.5), (2, -0.5))]
    return TwoBranches(), [InputSpec([None, 3, 16, 16], name="image")], batches


MODELS: dict[str, Callable[[], Built]] = {
    "lenet": lambda: classifier(paddle.vision.models.LeNet(), 1, 28, 28),
    "mobilenet_v1": lambda: classifier(paddle.vision.models.mobilenet_v1(), 3, 224, 224),
    "resnet50": lambda: classifier(paddle.vision.models.resnet50(), 3, 224, 224),
    "transformer": transformer,
    "vocoder": vocoder,
    "conditional": conditional,
}


def save(name: str, folder: Path) -> None:
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        model, specs, batches = MODELS[name]()
        model.eval()
        paddle.jit.save(model, str(folder / "inference"), specs)
    for index, batch in enumerate(batches):
        np.savez(folder / f"inputs-{index}.npz", **batch)


if __name__ == "__main__":
    for chosen in sys.argv[2:] or MODELS:
        save(chosen, Path(sys.argv[1]) / chosen)
