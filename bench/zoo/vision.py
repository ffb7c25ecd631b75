"""Transformers over images that do not classify them."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoModel, DetrForObjectDetection

from zoo.classifiers import center_crop, read_images
from zoo.common import (
    BATCH,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Builder,
    Named,
    Sources,
    export,
    normalize,
    save_batches,
)

DETR_SIZE = (384, 288)


def landscape(image: Image.Image) -> NDArray[np.float32]:
    return normalize(
        image.resize(DETR_SIZE, Image.Resampling.BILINEAR), IMAGENET_MEAN, IMAGENET_STD
    )


def write(
    sources: Sources, folder: Path, model: torch.nn.Module, outputs: list[str], crop: bool
) -> None:
    """16 images to calibrate and 24 to evaluate, in batches of 2."""
    root = sources.data / "imagenet-1k-sample"
    for split, listing, stride in (("calibration", "calib", 16), ("eval", "val", 32)):
        images, _ = read_images(
            root / f"{listing}_list.txt", center_crop if crop else landscape, stride
        )
        batches = np.split(images, len(images) // 2)
        save_batches(folder / split, ({"pixel_values": batch} for batch in batches))
    inputs = {"pixel_values": (torch.tensor(batches[0]), BATCH)}
    export(Named(model, inputs, outputs), folder, inputs, dict.fromkeys(outputs, BATCH))


def detr(sources: Sources, folder: Path) -> None:
    model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    write(sources, folder, model, ["logits", "pred_boxes"], crop=False)


def dinov2(sources: Sources, folder: Path) -> None:
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    write(sources, folder, model, ["last_hidden_state"], crop=True)


BUILDERS: dict[str, Builder] = {"detr": detr, "dinov2": dinov2}
