"""What the builders share."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from harness.data import Arrays
from numpy.typing import NDArray

type Builder = Callable[[Sources, Path], None]
type Exporter = Literal["torchscript", "unfolded", "dynamo"]
type Axes = dict[int, str]

BATCH: Axes = {0: "batch"}
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Sources:
    data: Path
    fashion_mnist: Path
    work: Path

    def build_once(self, name: str, builder: Builder) -> Path:
        """Returns the folder `name`, which appears only once it is complete."""
        folder = self.work / name
        if not folder.exists():
            partial = self.work / f".{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            torch.manual_seed(0)
            builder(self, partial)
            partial.rename(folder)
        return folder

    def sst2(self, split: Literal["train", "dev"]) -> tuple[list[str], NDArray[np.int64]]:
        rows = [
            line.split("\t")
            for line in (self.data / "sst2" / f"{split}.tsv").read_text().splitlines()[1:]
        ]
        return [sentence.strip() for sentence, _ in rows], np.array(
            [int(label) for _, label in rows]
        )


class Named(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """Gives a Hugging Face model positional `inputs`, and a tuple of `outputs`."""

    def __init__(
        self, model: torch.nn.Module, inputs: Iterable[str], outputs: Iterable[str]
    ) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, values, strict=True)))
        return tuple(result[name] for name in self.outputs)


def share_data(source: Path, folder: Path) -> None:
    """Links everything but the model of a sibling folder into `folder`."""
    for path in source.iterdir():
        if path.stem != "model":
            (folder / path.name).symlink_to(Path("..") / source.name / path.name)


def copy_packaged_model(package: str, file: str, folder: Path) -> None:
    shutil.copyfile(str(distribution(package).locate_file(file)), folder / "model.onnx")


def save(path: Path, arrays: Arrays) -> None:
    np.savez(path, allow_pickle=False, **arrays)


def save_batches(folder: Path, batches: Iterable[Arrays]) -> None:
    folder.mkdir()
    for index, batch in enumerate(batches):
        save(folder / f"{index:04}.npz", batch)


def normalize(pixels: Any, mean: Any, std: Any) -> NDArray[np.float32]:
    """Turns height x width x channel bytes into channel-first floats."""
    scaled = (np.asarray(pixels, np.float32) / 255 - mean) / std
    return np.ascontiguousarray(np.moveaxis(scaled, -1, -3), np.float32)


def export(
    model: torch.nn.Module,
    folder: Path,
    inputs: dict[str, tuple[torch.Tensor, Axes]],
    outputs: dict[str, Axes],
    exporter: Exporter = "torchscript",
) -> None:
    """Writes model.onnx. `inputs` holds each argument's example and dynamic axes, in order."""
    options: dict[str, Any]
    if exporter == "dynamo":
        shapes = tuple(axes for _, axes in inputs.values())
        options = {
            "dynamo": True,
            "external_data": False,
            "dynamic_shapes": (shapes,) if isinstance(model, Named) else shapes,
        }
    else:
        dynamic_axes = {name: axes for name, (_, axes) in inputs.items()} | outputs
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": dynamic_axes}
    if exporter == "unfolded":
        options |= {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
    examples = tuple(example for example, _ in inputs.values())
    torch.onnx.export(
        model.eval(),
        examples,
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=list(outputs),
        **options,
    )
