"""Builds the quickstart's quantized model with trtexec, and compares its predictions with float's.

It stands alone, so that it runs from wring's archive. It needs numpy, and trtexec in PATH.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

LEAST_AGREEMENT = 0.9
IMAGE_COUNT = 500
IDX_HEADER_BYTES = 16
MEAN, STD = 0.286, 0.353  # as in the quickstart's recipe

Floats = NDArray[np.float32]


def read_images(quickstart: Path) -> Floats:
    content = gzip.decompress((quickstart / "eval-images.idx.gz").read_bytes())
    pixels = np.frombuffer(content, np.uint8, offset=IDX_HEADER_BYTES).reshape(-1, 1, 28, 28)
    return ((pixels[:IMAGE_COUNT] / 255 - MEAN) / STD).astype(np.float32)


def wring_logits(wring: Path, model: Path, images: Floats, scratch: Path) -> Floats:
    np.savez(scratch / "images.npz", image=images)
    files = [model, scratch / "images.npz", scratch / "logits.npz"]
    subprocess.run([wring, "predict", *files, "--device", "cpu"], check=True)
    return np.array(np.load(scratch / "logits.npz")["logits"], np.float32)


def tensorrt_logits(model: Path, images: Floats, scratch: Path) -> Floats:
    images.tofile(scratch / "images.raw")
    build = [f"--onnx={model}", "--stronglyTyped"]
    build.append("--shapes=image:" + "x".join(map(str, images.shape)))
    run = [f"--loadInputs=image:{scratch}/images.raw", f"--exportOutput={scratch}/logits.json"]
    subprocess.run(["trtexec", *build, *run, "--duration=0"], check=True)
    (output,) = json.loads((scratch / "logits.json").read_text())
    return np.array(output["values"], np.float32).reshape(len(images), -1)


def main() -> int:
    root = Path(__file__).parents[1]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="what the recipe writes with target=tensorrt")
    parser.add_argument("--wring", type=Path, default=root / "build/wring")
    parser.add_argument("--quickstart", type=Path, default=root / "configs/quickstart")
    options = parser.parse_args()

    images = read_images(options.quickstart)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        expected = wring_logits(options.wring, options.quickstart / "model.onnx", images, scratch)
        actual = tensorrt_logits(options.model, images, scratch)
    agreement = np.mean(actual.argmax(1) == expected.argmax(1))
    print(f"TensorRT agrees with float on {agreement:.1%} of {len(images)} predictions")
    return 0 if agreement >= LEAST_AGREEMENT else 1


if __name__ == "__main__":
    sys.exit(main())
