"""A small detector of YOLOv8's kind, trained on synthetic shapes."""

from pathlib import Path

import numpy as np
import onnx
import torch
from harness.letterbox import SIDE, letterbox, placement
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from zoo.common import BATCH, Builder, Sources, export, share_data
from zoo.shapes import CLASSES, draw_scene, write_scenes

STRIDES = (8, 16)
DISTANCE_BINS = 8
TRAINING_SCENES, TRAINING_STEPS, BATCH_SIZE = 2000, 1200, 16

DECODING = """
decode (float[1, 7, 320] predictions) => (float[count, 6] detections)
<int64[2] parts = {4, 3}, int64[1] limit = {100}, float[1] overlap = {0.6},
 float[1] threshold = {0.05}, int64[2] box_columns = {0, 2}, int64[1] class_column = {1},
 int64[1] last_axis = {1}, float half = {0.5}> {
    box_rows, scores = Split <axis = 1> (predictions, parts)
    boxes = Transpose <perm = [0, 2, 1]> (box_rows)
    kept = NonMaxSuppression <center_point_box = 1> (boxes, scores, limit, overlap, threshold)
    box_index = Gather <axis = 1> (kept, box_columns)
    kept_boxes = GatherND (boxes, box_index)
    centres, sizes = Split <axis = 1> (kept_boxes)
    half_sizes = Mul (sizes, half)
    near_corners = Sub (centres, half_sizes)
    far_corners = Add (centres, half_sizes)
    kept_scores = GatherND (scores, kept)
    score_column = Unsqueeze (kept_scores, last_axis)
    class_index = Gather <axis = 1> (kept, class_column)
    classes = Cast <to = 1> (class_index)
    detections = Concat <axis = 1> (near_corners, far_corners, score_column, classes)
}
"""


def unit(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.enter = unit(inputs, outputs, 1)
        self.inner = unit(outputs // 2, outputs // 2)
        self.leave = unit(outputs // 2 * 3, outputs, 1)

    def forward(self, features: Tensor) -> Tensor:
        first, second = self.enter(features).chunk(2, 1)
        merged: Tensor = self.leave(torch.cat([first, second, second + self.inner(second)], 1))
        return merged


class Detector(nn.Module):  # type: ignore[misc, unused-ignore]
    """Outputs [batch, 4 + classes, anchors]: centre and size in pixels, then probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(3, 8, 3, 2), unit(8, 16, 3, 2), unit(16, 32, 3, 2), SplitBlock(32, 32)
        )
        self.coarse = nn.Sequential(unit(32, 48, 3, 2), SplitBlock(48, 48))
        self.pool, self.mix = nn.MaxPool2d(5, 1, 2), unit(96, 32, 1)
        self.upsample, self.neck = nn.Upsample(scale_factor=2), SplitBlock(64, 32)
        channels = 4 * DISTANCE_BINS + len(CLASSES)
        self.head = nn.ModuleList(
            nn.Sequential(unit(32, 32), nn.Conv2d(32, channels, 1)) for _ in STRIDES
        )
        grids = [torch.arange(stride / 2, SIDE, stride) for stride in STRIDES]
        self.anchors = torch.cat(
            [torch.cartesian_prod(grid, grid).flip(1) for grid in grids]
        ).T.contiguous()
        self.strides = torch.cat(
            [torch.full([(SIDE // stride) ** 2], float(stride)) for stride in STRIDES]
        )

    def corners_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.fine(images)
        coarse = self.coarse(fine)
        coarse = self.mix(torch.cat([coarse, self.pool(coarse)], 1))
        fine = self.neck(torch.cat([fine, self.upsample(coarse)], 1))
        raw = torch.cat(
            [head(level).flatten(2) for head, level in zip(self.head, (fine, coarse), strict=True)],
            2,
        )
        bins, logits = raw.split_with_sizes([4 * DISTANCE_BINS, len(CLASSES)], 1)
        weights = bins.reshape(-1, 4, DISTANCE_BINS, len(self.strides)).softmax(2)
        before, after = (
            (weights * torch.arange(float(DISTANCE_BINS))[:, None]).sum(2) * self.strides
        ).chunk(2, 1)
        return self.anchors - before, self.anchors + after, logits

    def forward(self, images: Tensor) -> Tensor:
        near, far, logits = self.corners_and_logits(images)
        return torch.cat([(near + far) / 2, far - near, logits.sigmoid()], 1)


def training_sample(model: Detector, random: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """An image, and for each anchor the box and class of any shape centred within a stride."""
    image, shapes = draw_scene(random)
    left, top, width, _ = placement(*image.size)
    boxes, classes = (
        torch.zeros(len(model.strides), 4),
        torch.zeros(len(model.strides), len(CLASSES)),
    )
    for *corners, kind in shapes:
        box = torch.tensor(corners) * width / image.width + torch.tensor([left, top, left, top])
        stride = STRIDES[bool((box[2:] - box[:2]).max() > 36)]
        distance = (model.anchors.T - (box[:2] + box[2:]) / 2).abs().amax(1)
        assigned = (distance < stride) & (model.strides == stride)
        boxes[assigned], classes[assigned] = box, torch.eye(len(CLASSES))[kind]
    return torch.tensor(letterbox(image)), boxes, classes


def train(model: Detector, random: np.random.Generator) -> None:
    samples = [training_sample(model, random) for _ in range(TRAINING_SCENES)]
    images, boxes, classes = (torch.stack(column) for column in zip(*samples, strict=True))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=TRAINING_STEPS, pct_start=0.1
    )
    for batch in torch.randint(TRAINING_SCENES, (TRAINING_STEPS, BATCH_SIZE)):
        near, far, logits = model.corners_and_logits(
            images[batch].contiguous(memory_format=torch.channels_last)
        )
        assigned = classes[batch].any(2)
        box_loss = generalized_box_iou_loss(
            torch.cat([near, far], 1).mT[assigned], boxes[batch][assigned], "sum"
        )
        class_loss = nn.functional.binary_cross_entropy_with_logits(
            logits.mT, classes[batch], reduction="sum"
        )
        optimizer.zero_grad()
        torch.autograd.backward((4 * box_loss + class_loss) / assigned.sum())
        optimizer.step()
        schedule.step()


def detector(_: Sources, folder: Path) -> None:
    random = np.random.default_rng(0)
    write_scenes(folder / "calibration", 64, random)
    write_scenes(folder / "eval", 200, random)
    model = Detector()
    train(model, random)
    export(model, folder, {"image": (torch.zeros(2, 3, SIDE, SIDE), BATCH)}, {"predictions": BATCH})


def detector_nms(sources: Sources, folder: Path) -> None:
    """The same weights, for one image at a time, giving rows of x1, y1, x2, y2, score, class."""
    raw = sources.build_once("detector", detector)
    share_data(raw, folder)
    model, decoding = onnx.load(raw / "model.onnx"), onnx.parser.parse_graph(DECODING)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    model.graph.node.extend(decoding.node)
    model.graph.initializer.extend(decoding.initializer)
    model.graph.output[0].CopyFrom(decoding.output[0])
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "model.onnx")


BUILDERS: dict[str, Builder] = {"detector": detector, "detector_nms": detector_nms}
