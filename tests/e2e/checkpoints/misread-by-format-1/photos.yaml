model: photos.onnx
data:
  calibration: photos.txt
steps: [quantize]
