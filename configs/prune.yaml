# The quickstart's classifier at 70% of its multiply-adds, repaired and not trained.
# Paths are relative to this file.
model: quickstart/model.onnx
output: ../out/prune

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: quickstart/calibration-images.idx.gz, batch_size: 32}
  eval:
    path: quickstart/eval-images.idx.gz
    labels: quickstart/eval-labels.idx.gz
    batch_size: 50

steps:
  - prune: {keep_macs: 0.7}

evaluate:
  metric: top1
