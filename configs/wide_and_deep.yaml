# A wide-and-deep recommender. Nearly all of it is tables, and quantizing those needs no data.
# `bench/prepare.py wide_and_deep` writes the model and its synthetic clicks.
model: ../out/models/wide_and_deep/model.onnx
output: ../out/wide_and_deep-int8

data:
  eval: {path: ../out/models/wide_and_deep/eval.npz, batch_size: 4096}

steps:
  - quantize_embeddings: {}

evaluate: {metric: auc, max_drop: 0.001}
