"""A synthetic detection set: rectangles, ellipses and triangles on noise."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

CLASSES = ("rectangle", "ellipse", "triangle")

type Shape = tuple[int, int, int, int, int]  # left, top, right, bottom, class


def draw_scene(random: np.random.Generator) -> tuple[Image.Image, list[Shape]]:
    width, height = (
        int(side)
        for side in random.permutation([random.integers(170, 240), random.integers(110, 160)])
    )
    image = Image.fromarray(
        (random.integers(0, 70, 3) + random.integers(0, 50, (height, width, 3))).astype(np.uint8)
    )
    draw = ImageDraw.Draw(image)
    shapes: list[Shape] = []
    for _ in range(random.integers(2, 8)):
        across, down = (
            int(side) for side in random.uniform(24, 80) * random.uniform(0.75, 1.25, 2)
        )
        left, top = int(random.integers(width - across)), int(random.integers(height - down))
        right, bottom = left + across, top + down
        if any(
            left < other[2] and other[0] < right and top < other[3] and other[1] < bottom
            for other in shapes
        ):
            continue
        kind, colour = int(random.integers(len(CLASSES))), tuple(random.integers(90, 256, 3))
        if CLASSES[kind] == "triangle":
            draw.polygon(
                [(left, bottom - 1), (right - 1, bottom - 1), ((left + right) / 2, top)], colour
            )
        else:
            getattr(draw, CLASSES[kind])((left, top, right - 1, bottom - 1), colour)
        shapes.append((left, top, right, bottom, kind))
    return image, shapes


def write_scenes(folder: Path, count: int, random: np.random.Generator) -> None:
    """Writes the images into `folder`, and their COCO labels beside it."""
    folder.mkdir()
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in range(1, count + 1):
        image, shapes = draw_scene(random)
        name = f"{image_id:04}.png"
        image.save(folder / name)
        images.append(
            {"id": image_id, "file_name": name, "width": image.width, "height": image.height}
        )
        for left, top, right, bottom, kind in shapes:
            box = [left, top, right - left, bottom - top]
            keys = {"id": len(annotations) + 1, "image_id": image_id, "category_id": kind + 1}
            annotations.append(keys | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": kind + 1, "name": name} for kind, name in enumerate(CLASSES)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    folder.with_suffix(".json").write_text(json.dumps(labels))
