model: padded.onnx
data:
  calibration: padded.npz
steps: [quantize]
