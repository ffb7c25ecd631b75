# ResNet-18 from lists of JPEG files, one `image label` a line.
# `bench/prepare.py resnet18` writes the model and the data.
model: ../out/models/resnet18/model.onnx
output: ../out/resnet18-int8

data:
  preprocess: {resize: 256, crop: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  calibration: {path: ../out/models/resnet18/jpeg/calib_list.txt, batch_size: 8}
  eval: {path: ../out/models/resnet18/jpeg/val_list.txt, batch_size: 8}

steps:
  - quantize: {}

metrics:
  - {metric: top1, max_drop: 0.025}
  - {metric: top5}
  - {metric: agreement}
