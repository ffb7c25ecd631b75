"""Paddle's models in wring, and converted in ONNX Runtime, against Paddle Inference."""

import subprocess
from pathlib import Path

import numpy as np
from harness import REPOSITORY
from harness.data import Arrays
from harness.paddle_runtime import paddle_python, run_in_paddle
from harness.parity import TOLERANCE, relative_error
from harness.results import Results, run_benchmark
from harness.runtime import run_model
from harness.wring import Wring
from PIL import Image, ImageDraw, ImageFont

SAVED = ["lenet", "mobilenet_v1", "resnet50", "transformer", "vocoder", "conditional"]
FORMATS = {2: ("paddle", "inference.pdmodel"), 3: ("paddle3", "inference.json")}
# The published models, and the shapes of the images that they are tried on.
PUBLISHED = {
    "ppocr_cls": [(1, 3, 48, 192), (4, 3, 48, 192)],
    "ppocr_v3_det": [(1, 3, 96, 320), (2, 3, 160, 128)],
}


def compare(
    program: Path, batches: list[Arrays], release: int, wring: Wring, results: Results
) -> None:
    expected = run_in_paddle(program, batches, release)
    converted = wring.scratch / "converted.onnx"
    wring.execute("convert", [REPOSITORY / "build/wring", "convert", program, converted])
    for runtime, outputs in (
        ("wring predict", [wring.predict(program, batch) for batch in batches]),
        ("ONNX Runtime", run_model(converted, batches)),
    ):
        errors = [
            relative_error(array, actual[name])
            for wanted, actual in zip(expected, outputs, strict=True)
            for name, array in wanted.items()
        ]
        results.at_most(f"{program.name} in {runtime}, relative", float(np.max(errors)), TOLERANCE)


def text_images(shape: tuple[int, ...]) -> Arrays:
    """The detector gives noise a map of zeros, which would show no error."""
    rows, _, height, width = shape
    pages = [Image.new("RGB", (width, height), "white") for _ in range(rows)]
    for row, page in enumerate(pages):
        font = ImageFont.load_default(24 + 2 * row)
        ImageDraw.Draw(page).text((4, 6), f"Invoice {row}47", "black", font)
    pixels = np.stack([np.asarray(page.rotate(180 * row)) for row, page in enumerate(pages)])
    return {"x": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)}


def measure(named: Path, wring: Wring, results: Results) -> None:
    work, name = named.parent, named.name
    if name in PUBLISHED:
        batches = [text_images(shape) for shape in PUBLISHED[name]]
        compare(work / "paddle" / name / "inference.pdmodel", batches, 2, wring, results)
        return
    for release, (kind, file) in FORMATS.items():
        folder = work / kind / name
        if not (folder / "inputs-1.npz").exists():
            script = REPOSITORY / "bench/zoo/paddle_models.py"
            subprocess.run([paddle_python(release), script, folder.parent, name], check=True)
        batches = [dict(np.load(path)) for path in sorted(folder.glob("inputs-*.npz"))]
        compare(folder / file, batches, release, wring, results)


if __name__ == "__main__":
    run_benchmark(__doc__, [*PUBLISHED, *SAVED], measure, prepared=False)
