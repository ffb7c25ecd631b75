# PP-OCR's text-direction classifier, from Paddle's format back to Paddle's format.
# Put its inference.pdmodel and inference.pdiparams in the folder below, as bench/README.md says.
# `bench/prepare.py ppocr_direction` writes the data.
model: ../out/models/paddle/ppocr_cls
output: ../out/ppocr_cls-int8

format: paddle    # the default, for a Paddle model
target: paddle    # or paddle-onednn, paddle-tensorrt
output_files: {model: inference.pdmodel, params: inference.pdiparams}

data:
  calibration: ../out/models/ppocr_direction/calibration
  eval: ../out/models/ppocr_direction/eval

steps:
  - quantize: {}

evaluate: {metric: agreement, max_drop: 0.02}
