# DistilBERT, classifying the sentiment of SST-2 sentences.
# `bench/prepare.py distilbert` writes the model and the data.
model: ../out/models/distilbert/model.onnx
output: ../out/distilbert-int8

data:
  # `mask` keeps padding out of the statistics and the metrics.
  calibration: {path: ../out/models/distilbert/calibration.npz, batch_size: 8, mask: attention_mask}
  # A folder of batches, each padded to its own length.
  eval: {path: ../out/models/distilbert/eval, mask: attention_mask}

steps:
  - quantize: {}

evaluate: {metric: top1, max_drop: 0.01}
