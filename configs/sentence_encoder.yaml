# all-MiniLM-L6-v2, more than half of which is its table of words.
# `bench/prepare.py minilm` writes the model and the data.
model: ../out/models/minilm/model.onnx
output: ../out/sentence_encoder

data:
  eval: {path: ../out/models/minilm/eval, mask: attention_mask}

steps:
  - quantize_embeddings: {}
  # For integer products as well, which need no calibration data either, add:
  # - quantize: {activations: dynamic}

evaluate: {metric: cosine, max_drop: 0.001}
