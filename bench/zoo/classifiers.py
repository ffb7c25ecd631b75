"""Image classifiers."""

import itertools
import runpy
import shutil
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
HELD_OUT = 5000  # of Fashion-MNIST's training images
QUICKSTART = REPOSITORY / "configs" / "quickstart"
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


def quickstart_script() -> dict[str, Any]:
    return runpy.run_path(str(QUICKSTART / "train.py"))


def read_fashion(sources: Sources, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    quickstart = quickstart_script()
    images = quickstart["read_idx"](sources.fashion_mnist / f"{split}-images-idx3-ubyte.gz")
    labels = quickstart["read_idx"](sources.fashion_mnist / f"{split}-labels-idx1-ubyte.gz")
    return quickstart["normalize"](images), torch.tensor(labels).long()


def write_fashion(sources: Sources, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes the calibration and evaluation sets, and returns the training set."""
    images, labels = read_fashion(sources, "t10k")
    save(folder / "eval.npz", {"image": images.numpy(), "labels": labels.numpy()})
    images, labels = read_fashion(sources, "train")
    np.save(folder / "calibration.npy", images[:CALIBRATION_SAMPLES].numpy())
    return images, labels


def mobilenet_v1_fashion(sources: Sources, folder: Path) -> None:
    """MobileNetV1 at a quarter of its width, trained like the quickstart's model."""
    model: Any = timm.models.efficientnet._gen_mobilenet_v1(
        "mobilenetv1_100", 0.25, in_chans=1, num_classes=10
    )
    model.conv_stem.stride = (1, 1)  # 28 pixels do not survive five halvings
    quickstart_script()["train"](model, *write_fashion(sources, folder), epochs=2)
    export_classifier(model, folder)


def write_fashion_splits(sources: Sources, folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Also writes `train` and `held_out`, and returns the first of them."""
    images, labels = write_fashion(sources, folder)
    for split, part in {"train": slice(-HELD_OUT), "held_out": slice(-HELD_OUT, None)}.items():
        arrays = {"image": images[part].numpy(), "labels": labels[part].numpy()}
        save(folder / f"{split}.npz", arrays)
    return images[:-HELD_OUT], labels[:-HELD_OUT]


def mobilenet_v2_fashion(sources: Sources, folder: Path) -> None:
    """The quickstart's model, data to train it further, and an untrained student.onnx."""
    write_fashion_splits(sources, folder)
    convolution = quickstart_script()["convolution"]
    layers = []
    for inputs, outputs in itertools.pairwise([1, 16, 32, 32]):
        layers += [*convolution(inputs, outputs, 3, stride=2), torch.nn.ReLU()]
    student = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32 * 4 * 4, 10))
    export_classifier(student, folder, "unfolded")
    (folder / "model.onnx").rename(folder / "student.onnx")
    shutil.copyfile(QUICKSTART / "model.onnx", folder / "model.onnx")


def mobilenet_v2_deep_fashion(sources: Sources, folder: Path) -> None:
    """The quickstart's design with a third stage, which takes it past 1 MB."""
    quickstart = quickstart_script()
    model = quickstart["Classifier"]()
    for block in [(64, 128, 2), (128, 128, 1), (128, 128, 1)]:
        model.blocks.append(quickstart["InvertedResidual"](*block))
    model.widen[0], model.widen[1] = quickstart["convolution"](128, 256, 1)
    model.head = torch.nn.Linear(256, 10)
    quickstart["train"](model, *write_fashion_splits(sources, folder), epochs=3)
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
    "mobilenet_v2_imagenet": partial(pretrained, name="mobilenetv2_100.ra_in1k"),
    "mobilenet_v3": partial(untrained, name="mobilenetv3_large_100"),
    "mobilenet_v1_fashion": mobilenet_v1_fashion,
    "mobilenet_v2_fashion": mobilenet_v2_fashion,
    "mobilenet_v2_deep_fashion": mobilenet_v2_deep_fashion,
    "vit": vit,
}
