model: padded.onnx
data:
  calibration: {path: padded.npz, mask: attention_mask}
steps: [quantize]
