# Quantization-aware training of the quickstart's classifier, with 4-bit weights.
# Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/train

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32}
  # Only 512 images, to keep the example small. More images win back more.
  train:
    path: quickstart/calibration-images.idx.gz
    labels: quickstart/calibration-labels.idx.gz
    batch_size: 32
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - quantize: {weight_bits: 4}
  - train: {epochs: 3}

evaluate:
  metric: top1
