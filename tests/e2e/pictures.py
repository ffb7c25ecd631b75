"""Small images for the tests of data sets."""

import numpy as np
from PIL import Image

ANY_SIZE = "x:uint8:-1,-1,-1,3"
SMALL = "x:uint8:-1,4,4,3"


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng(width * 1000 + height).bytes(width * height * 4)
    return Image.frombytes(mode, (width, height), pixels)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def save_flat(path, level):
    save(Image.new("L", (4, 4), level), path, format="PNG")
