# A YOLOv8-style detector with its raw output, [batch, 4 + classes, anchors].
# `bench/prepare.py detector` writes the model and the data.
model: ../out/models/detector/model.onnx
output: ../out/detector-int8

data:
  preprocess: {resize: [128, 128], fit: letterbox, pad_value: 114}
  calibration: {path: ../out/models/detector/calibration, batch_size: 8}
  eval:
    path: ../out/models/detector/eval
    labels: ../out/models/detector/eval.json  # COCO's format
    batch_size: 8

steps:
  # Past the head, pixel coordinates share tensors with probabilities; one scale cannot serve both.
  - quantize: {exclude_after: /Concat_4_output_0}

evaluate: {metric: map, max_drop: 0.02}
