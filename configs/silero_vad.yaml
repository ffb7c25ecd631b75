# silero-vad, whose layers sit in the branches of an If on the sample rate.
# `bench/prepare.py silero_vad` writes the model and the data.
model: ../out/models/silero_vad/model.onnx
output: ../out/silero_vad-int8

data:
  # One time step a file, with the recurrent state of that moment. `sr` is a constant input.
  calibration: {path: ../out/models/silero_vad/calibration, inputs: {sr: 16000}}
  eval: {path: ../out/models/silero_vad/eval, inputs: {sr: 16000}}

steps:
  - quantize: {}

metrics:
  - {metric: auc}
  - {metric: rmse}
  - {metric: mae}
