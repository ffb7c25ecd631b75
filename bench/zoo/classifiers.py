"""Image classifiers."""

import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from harness import REPOSITORY
from numpy.typing import NDArray
from PIL import Image
from transformers import AutoModelForImageClassification

from zoo.common import (
    BATCH,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Builder,
    Exporter,
    Sources,
    export,
    normalize,
    save,
    share_data,
)

CALIBRATION_SAMPLES = 256
SIDE = 224


def center_crop(image: Image.Image) -> NDArray[np.float32]:
    scale = 256 / min(image.size)
    image = image.resize(
        (int(image.width * scale), int(image.height * scale)), Image.Resampling.BILINEAR
    )
    left, top = round((image.width - SIDE) / 2), round((image.height - SIDE) / 2)
    return normalize(image.crop((left, top, left + SIDE, top + SIDE)), IMAGENET_MEAN, IMAGENET_STD)


def stretch(image: Image.Image) -> NDArray[np.float32]:
    return normalize(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR), 0.5, 0.5)


def read_images(
    listing: Path, preprocess: Callable[[Image.Image], NDArray[np.float32]], stride: int = 1
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    rows = [line.split() for line in listing.read_text().splitlines()[::stride]]
    images = [preprocess(Image.open(listing.parent / file).convert("RGB")) for file, _ in rows]
    return np.stack(images), np.array([int(label) for _, label in rows])


def write_imagenet(
    sources: Sources,
    folder: Path,
    preprocess: Callable[[Image.Image], NDArray[np.float32]],
    eval_stride: int = 1,
) -> None:
    root = sources.data / "imagenet-1k-sample"
    (folder / "jpeg").symlink_to(root)
    images, _ = read_images(root / "calib_list.txt", preprocess)
    np.save(
        folder / "calibration.npy",
        np.concatenate([images, images[..., ::-1]])[:CALIBRATION_SAMPLES],
    )
    images, labels = read_images(root / "val_list.txt", preprocess, eval_stride)
    save(folder / "eval.npz", {"image": images, "labels": labels})


def share_imagenet(sources: Sources, folder: Path) -> None:
    share_data(
        sources.build_once("imagenet", partial(write_imagenet, preprocess=center_crop)), folder
    )


def export_classifier(
    model: torch.nn.Module, folder: Path, exporter: Exporter = "torchscript"
) -> None:
    example = torch.tensor(np.load(folder / "calibration.npy", mmap_mode="r")[:2])
    export(model, folder, {"image": (example, BATCH)}, {"logits": BATCH}, exporter)


def pretrained(
    sources: Sources, folder: Path, name: str, exporter: Exporter = "torchscript"
) -> None:
    share_imagenet(sources, folder)
    export_classifier(timm.create_model(name, pretrained=True), folder, exporter)


def untrained(sources: Sources, folder: Path, name: str) -> None:
    """For speed and float parity. Batch norms fitted to images keep the activations in scale."""
    share_imagenet(sources, folder)
    model = timm.create_model(name)
    images = torch.tensor(np.load(folder / "calibration.npy", mmap_mode="r")[::16])
    torch.optim.swa_utils.update_bn([images], model)
    export_classifier(model, folder)


def mobilenet_v1_fashion(sources: Sources, folder: Path) -> None:
    """MobileNetV1 at a quarter of its width, trained like the quickstart's model."""
    quickstart: dict[str, Any] = runpy.run_path(
        str(REPOSITORY / "configs" / "quickstart" / "train.py")
    )

    def read(split: str) -> tuple[torch.Tensor, torch.Tensor]:
        images = quickstart["read_idx"](sources.fashion_mnist / f"{split}-images-idx3-ubyte.gz")
        labels = quickstart["read_idx"](sources.fashion_mnist / f"{split}-labels-idx1-ubyte.gz")
        return quickstart["normalize"](images), torch.tensor(labels).long()

    model: Any = timm.models.efficientnet._gen_mobilenet_v1(
        "mobilenetv1_100", 0.25, in_chans=1, num_classes=10
    )
    model.conv_stem.stride = (1, 1)  # 28 pixels do not survive five halvings
    images, labels = read("train")
    quickstart["train"](model, images, labels, epochs=2)
    np.save(folder / "calibration.npy", images[:CALIBRATION_SAMPLES].numpy())
    images, labels = read("t10k")
    save(folder / "eval.npz", {"image": images.numpy(), "labels": labels.numpy()})
    export_classifier(model, folder)


def vit(sources: Sources, folder: Path) -> None:
    write_imagenet(sources, folder, stretch, eval_stride=3)
    export_classifier(
        AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), folder
    )


BUILDERS: dict[str, Builder] = {
    "resnet18": partial(pretrained, name="resnet18.a1_in1k"),
    "resnet18_dynamo": partial(pretrained, name="resnet18.a1_in1k", exporter="dynamo"),
    "resnet18_unfolded": partial(pretrained, name="resnet18.a1_in1k", exporter="unfolded"),
    "resnet50": partial(pretrained, name="resnet50.a1_in1k"),
    "mobilenet_v1": partial(untrained, name="mobilenetv1_100"),
    "mobilenet_v2": partial(untrained, name="mobilenetv2_100"),
    "mobilenet_v3": partial(untrained, name="mobilenetv3_large_100"),
    "mobilenet_v1_fashion": mobilenet_v1_fashion,
    "vit": vit,
}
