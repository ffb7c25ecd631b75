# ViT-B/16, from images that are already preprocessed.
# `bench/prepare.py vit` writes the model and the data.
model: ../out/models/vit/model.onnx
output: ../out/vit-int8

data:
  calibration: {path: ../out/models/vit/calibration.npy, batch_size: 4, limit: 64}
  eval: {path: ../out/models/vit/eval.npz, batch_size: 4}

steps:
  - quantize: {}

metrics:
  - {metric: agreement, max_drop: 0.05}
  - {metric: top1}
  - {metric: top5}
