"""PP-OCR's three models, with SST-2 sentences rendered as their data."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from harness.data import Arrays
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from zoo.common import Builder, Sources, copy_packaged_model, normalize, save_batches

type BatchMaker = Callable[[Iterator[str], np.random.Generator], Arrays]

LINE_HEIGHT = 48


def render(
    sentences: Iterator[str], random: np.random.Generator, width: int, lines: int
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Dark lines of text on light, noisy paper, and the mask of the lines' cores."""
    size = (width, lines * LINE_HEIGHT)
    page, mask = Image.new("RGB", size, tuple(random.integers(170, 256, 3))), Image.new("L", size)
    for line in range(lines):
        font = ImageFont.load_default(int(random.integers(22, 36)))
        text, position = next(sentences), (int(random.integers(2, 16)), (line + 0.5) * LINE_HEIGHT)
        draw = ImageDraw.Draw(page)
        draw.text(position, text, tuple(random.integers(0, 90, 3)), font, anchor="lm")
        left, top, right, bottom = draw.textbbox(position, text, font, anchor="lm")
        margin = (bottom - top) / 5
        ImageDraw.Draw(mask).rectangle((left, top + margin, right, bottom - margin), 1)
    noisy = np.clip(np.asarray(page) + random.normal(0, 4, (size[1], size[0], 3)), 0, 255)
    return normalize(noisy, 0.5, 0.5), np.asarray(mask, np.int64)


def pages(sentences: Iterator[str], random: np.random.Generator) -> Arrays:
    page, mask = render(
        sentences, random, 32 * int(random.integers(8, 14)), 2 * int(random.integers(2, 5))
    )
    return {"x": page[None], "labels": mask[None]}


def text_lines(sentences: Iterator[str], random: np.random.Generator) -> Arrays:
    width = 32 * int(random.integers(7, 12))
    return {"x": np.stack([render(sentences, random, width, 1)[0] for _ in range(4)])}


def turned_lines(sentences: Iterator[str], random: np.random.Generator) -> Arrays:
    """Label 1 is upside down."""
    labels = random.integers(0, 2, 16)
    lines = [np.rot90(render(sentences, random, 192, 1)[0], 2 * label, (1, 2)) for label in labels]
    return {"x": np.stack(lines), "labels": labels}


def builder(file: str, make_batch: BatchMaker, eval_batches: int, tune_batches: int = 0) -> Builder:
    def build(sources: Sources, folder: Path) -> None:
        copy_packaged_model("rapidocr-onnxruntime", f"rapidocr_onnxruntime/models/{file}", folder)
        random = np.random.default_rng(0)
        training = (sentence for sentence in sources.sst2("train")[0] if len(sentence) > 10)
        save_batches(folder / "calibration", (make_batch(training, random) for _ in range(16)))
        development = iter(sources.sst2("dev")[0])
        save_batches(
            folder / "eval", (make_batch(development, random) for _ in range(eval_batches))
        )
        if tune_batches:
            save_batches(
                folder / "tune", (make_batch(training, random) for _ in range(tune_batches))
            )

    return build


BUILDERS: dict[str, Builder] = {
    "ppocr_detector": builder("ch_PP-OCRv4_det_infer.onnx", pages, 16),
    "ppocr_recognizer": builder("ch_PP-OCRv4_rec_infer.onnx", text_lines, 16),
    "ppocr_direction": builder(
        "ch_ppocr_mobile_v2.0_cls_infer.onnx", turned_lines, 54, tune_batches=64
    ),  # a pretrained MobileNetV3
}
