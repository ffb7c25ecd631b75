# DistilGPT2 with 4-bit matrices and 8-bit tables. Its activations stay float.
# `bench/prepare.py distilgpt2` writes the model and the data.
model: ../out/models/distilgpt2/model.onnx
output: ../out/distilgpt2-int4

data:
  calibration: {path: ../out/models/distilgpt2/calibration.npz, batch_size: 8}
  # Its `labels` are the input tokens; perplexity shifts them by one.
  eval: {path: ../out/models/distilgpt2/eval.npz, batch_size: 2}

steps:
  # First, so that the output projection is stored once, with the table that it is tied to.
  - quantize_embeddings: {}
  - quantize_weights: {bits: 4, block: 32, rounding: gptq}

evaluate: {metric: perplexity, max_relative_drop: 0.1}
