# The quickstart's classifier with half of its weights at zero, and then in int8.
# Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/sparsify

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32}
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - sparsify: {pattern: "2:4"}
  - distill: {iterations: 300, learning_rate: 0.001}  # the zeros stay
  - quantize: {}

evaluate:
  metric: top1
