# The quickstart's classifier with 4-bit weights, which then learns from its own float version.
# It needs no labels. Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/distill

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  # With no `train` split, `distill` reads these images too. More images win back more.
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32}
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - quantize: {weight_bits: 4}
  - distill: {}

evaluate:
  metric: top1
  max_drop: 0.01  # one point
