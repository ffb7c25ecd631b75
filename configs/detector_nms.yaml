# The same detector with NonMaxSuppression in the graph. It takes one image at a time, and
# gives rows of x1, y1, x2, y2, score and class.
# `bench/prepare.py detector_nms` writes the model and the data.
model: ../out/models/detector_nms/model.onnx
output: ../out/detector_nms-int8

data:
  preprocess: {resize: [128, 128], fit: letterbox, pad_value: 114}
  calibration: {path: ../out/models/detector_nms/calibration, batch_size: 1}
  eval:
    path: ../out/models/detector_nms/eval
    labels: ../out/models/detector_nms/eval.json  # COCO's format
    batch_size: 1

steps:
  # Past the head, pixel coordinates share tensors with probabilities; one scale cannot serve both.
  - quantize: {exclude_after: /Concat_4_output_0}

evaluate: {metric: map, max_drop: 0.02}
