# For `wring bench`: the quickstart's classifier, by every calibrator, for every ONNX target.
output: ../../out/quickstart-matrix

models:
  - name: fashion
    model: model.onnx
    data:
      preprocess: {channels: gray, mean: [0.286], std: [0.353]}
      calibration: {path: calibration-images.idx.gz, batch_size: 32}
      eval: {path: eval-images.idx.gz, labels: eval-labels.idx.gz, batch_size: 50}
    evaluate: {metric: top1, max_drop: 0.02}

recipes:
  - name: int8
    steps: [quantize]
    sweep:
      target: [onnxruntime, onnxruntime-vnni, tensorrt, openvino, onednn, arm]
      steps.quantize.calibrator: [kl, hist, avg, mse, emd, ptf, abs_max, min_max]
