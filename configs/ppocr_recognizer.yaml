# PP-OCRv4's text recognizer.
# `bench/prepare.py ppocr_recognizer` writes the model and the data.
model: ../out/models/ppocr_recognizer/model.onnx
output: ../out/ppocr_recognizer-int8

data:
  # Batches of text lines, of a different width in each file.
  calibration: {path: ../out/models/ppocr_recognizer/calibration}
  eval: {path: ../out/models/ppocr_recognizer/eval}

steps:
  - quantize: {}

metrics:
  - {metric: agreement}
  - {metric: sqnr}
