# A Piper voice. The data sets the noise scales to zero, so that two runs can be compared.
# `bench/prepare.py piper` writes the model and the data.
model: ../out/models/piper/model.onnx
output: ../out/piper-int8

data:
  # One sentence a file.
  calibration: {path: ../out/models/piper/calibration}
  eval: {path: ../out/models/piper/eval}

steps:
  # The layers that decide the length of the audio are found, and spared.
  - quantize: {}

evaluate: {metric: mel_distance}
