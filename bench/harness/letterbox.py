"""The detector's preprocessing, as configs/detector.yaml states it."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 128


def placement(width: int, height: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of an image inside the model's square input."""
    scale = SIDE / max(width, height)
    width, height = round(width * scale), round(height * scale)
    return (SIDE - width) // 2, (SIDE - height) // 2, width, height


def letterbox(image: Image.Image) -> NDArray[np.float32]:
    left, top, width, height = placement(*image.size)
    square = Image.new("RGB", (SIDE, SIDE), (114, 114, 114))
    square.paste(image.resize((width, height), Image.Resampling.BILINEAR), (left, top))
    return np.asarray(square, np.float32).transpose(2, 0, 1) / np.float32(255)
