# The quickstart's classifier with 4-bit weights and activations, and step sizes that are learned.
# Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/qat

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32}
  # Only 512 images, to keep the example small: too few to win back much. Give it more.
  train:
    path: quickstart/calibration-images.idx.gz
    labels: quickstart/calibration-labels.idx.gz
    batch_size: 32
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - quantize: {weight_bits: 4, activation_bits: 4}
  - train: {epochs: 5}

evaluate:
  metric: top1
