# wav2vec2, from folders of sound files to word error rates. The preprocessor_config.json and the
# vocab.json beside the model say how sound is read, and what its classes spell.
# `bench/prepare.py wav2vec2_files` writes the model and the data.
model: ../out/models/wav2vec2_files/model.onnx
output: ../out/wav2vec2-int8

data:
  calibration: ../out/models/wav2vec2_files/calibration
  # The metadata.csv in it has each file's transcript.
  eval: ../out/models/wav2vec2_files/eval

steps:
  - quantize: {}

evaluate: {metric: wer, max_drop: 0.02}
