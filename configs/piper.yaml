# A Piper voice. The data sets the noise scales to zero, so that two runs can be compared.
# `bench/prepare.py piper` writes the model and the data.
model: ../out/models/piper/model.onnx
output: ../out/piper-int8

data:
  # One sentence a file.
  calibration: {path: ../out/models/piper/calibration}
  eval: {path: ../out/models/piper/eval}

steps:
  # The text encoder and the duration predictor decide the length of the audio. They stay float,
  # so that the two waveforms line up.
  - quantize: {exclude: ["/enc_p/*", "/dp/*"]}

# At 8 bits the waveform keeps under 6 dB, so the run misses the default gate and exits with 3.
evaluate: {metric: sqnr}
