# PP-OCRv4's text detector, which gives each pixel's probability of being text.
# `bench/prepare.py ppocr_detector` writes the model and the data.
model: ../out/models/ppocr_detector/model.onnx
output: ../out/ppocr_detector-int8

data:
  # Pages of different sizes, one a file. The labels mark the cores of the text lines.
  calibration: {path: ../out/models/ppocr_detector/calibration}
  eval: {path: ../out/models/ppocr_detector/eval}

steps:
  - quantize: {}

metrics:
  - {metric: miou}
  - {metric: sqnr}
