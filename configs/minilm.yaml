# all-MiniLM-L6-v2. Embeddings have no labels, so the original model is the reference.
# `bench/prepare.py minilm` writes the model and the data.
model: ../out/models/minilm/model.onnx
output: ../out/minilm-int8

data:
  # `mask` keeps padding out of the statistics and the metrics.
  calibration: {path: ../out/models/minilm/calibration.npz, batch_size: 8, mask: attention_mask}
  # A folder of batches, each padded to its own length.
  eval: {path: ../out/models/minilm/eval, mask: attention_mask}

steps:
  - quantize: {}

evaluate: {metric: cosine}
