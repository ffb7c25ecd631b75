data:
  calibration:
    batch_size: 2
    path: data.npz
  eval:
    batch_size: 2
    path: data.npz
  train:
    batch_size: 2
    path: data.npz
  tune:
    batch_size: 2
    path: data.npz
default_gate: false
metrics:
- metric: top1
model: model.onnx
steps:
- prune:
    ratio: 0.5
- quantize: {}
- train:
    iterations: 4
threads: 1
