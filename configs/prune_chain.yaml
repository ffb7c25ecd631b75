# A MobileNetV2-style Fashion-MNIST classifier: pruned, distilled, quantized, and trained again.
# `bench/prepare.py mobilenet_v2_deep_fashion` writes the model and the data.
model: ../out/models/mobilenet_v2_deep_fashion/model.onnx
output: ../out/prune-chain

data:
  calibration: {path: ../out/models/mobilenet_v2_deep_fashion/train.npz, limit: 1024, batch_size: 64}
  train: {path: ../out/models/mobilenet_v2_deep_fashion/train.npz, batch_size: 64}
  eval: {path: ../out/models/mobilenet_v2_deep_fashion/eval.npz, batch_size: 100}

steps:
  - prune: {keep_params: 0.3}
  - distill: {iterations: 500}
  - quantize: {}
  - train: {iterations: 300}

evaluate: {metric: top1, max_drop: 0.01}
