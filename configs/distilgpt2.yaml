# DistilGPT2 on WikiText-2, exported with no key-value cache.
# `bench/prepare.py distilgpt2` writes the model and the data.
model: ../out/models/distilgpt2/model.onnx
output: ../out/distilgpt2-int8

data:
  calibration: {path: ../out/models/distilgpt2/calibration.npz, batch_size: 2}
  # Its `labels` are the input tokens; perplexity shifts them by one.
  eval: {path: ../out/models/distilgpt2/eval.npz, batch_size: 2}

steps:
  - quantize: {}

evaluate: {metric: perplexity}
