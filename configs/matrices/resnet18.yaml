# For `wring bench`: ResNet-18 by every calibrator, for the price of one calibration pass.
# `bench/prepare.py resnet18` writes the model and the data.
output: ../../out/resnet18-matrix

models:
  - name: resnet18
    model: ../../out/models/resnet18/model.onnx
    data:
      preprocess: {resize: 256, crop: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
      calibration: {path: ../../out/models/resnet18/jpeg/calib_list.txt, batch_size: 8}
      eval: {path: ../../out/models/resnet18/jpeg/val_list.txt, batch_size: 8}
    evaluate: {metric: top1, max_drop: 0.025}

recipes:
  - name: int8
    steps: [quantize]
    sweep:
      steps.quantize.calibrator: [kl, hist, avg, mse, emd, ptf, abs_max, min_max]
