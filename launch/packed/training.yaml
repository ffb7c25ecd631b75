# What check-gpu trains, beside the quickstart's files: in float with synchronized batch norms, and
# then with quantizers. The steps are long enough that a wrong gradient shows in the next losses,
# and short enough that rounding does not.
model: model.onnx

data:
  preprocess: {channels: gray, mean: [0.286], std: [0.353]}
  calibration: {path: calibration-images.idx.gz, batch_size: 32}
  train: {path: calibration-images.idx.gz, labels: calibration-labels.idx.gz, batch_size: 32}
  eval: {path: eval-images.idx.gz, labels: eval-labels.idx.gz, batch_size: 50}

steps:
  - train: {name: float, iterations: 2, optimizer: sgd, learning_rate: 0.003, batch_norm: sync}
  - quantize: {}
  - train:
      name: qat
      iterations: 4
      optimizer: sgd
      learning_rate: 0.001
      weight_ranges: channel_wise_abs_max
      activation_ranges: moving_average_abs_max
