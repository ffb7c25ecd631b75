# Starts the quickstart's classifier at 3-bit weights, and lets `quantize` find the remedies and the
# 8-bit layers that keep it within the budget. Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/max_drop

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  # With no `tune`, the search scores its trials on these too. It never reads `eval`.
  calibration:
    path: quickstart/calibration-images.idx.gz
    labels: quickstart/calibration-labels.idx.gz
    batch_size: 32
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - quantize: {weight_bits: 3, max_drop: 0.01}

evaluate:
  metric: top1
