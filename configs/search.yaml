# Looks for the widths that keep the quickstart's classifier nearest to itself, at half the
# multiply-adds. Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/search

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  # With no `tune`, candidates are scored on these too.
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32, limit: 128}
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - search: {keep_macs: 0.5, trials: 64, round: 8}

evaluate:
  metric: top1
