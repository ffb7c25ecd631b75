# An int8 Fashion-MNIST classifier. Paths are relative to this file.
model: model.onnx
output: ../../out/quickstart

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: calibration-images.idx.gz, batch_size: 32}
  eval: {path: eval-images.idx.gz, labels: eval-labels.idx.gz, batch_size: 50}

steps:
  - quantize: {}

evaluate:
  metric: top1
  max_drop: 0.01  # one point
