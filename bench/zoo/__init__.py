"""One builder a model: each writes model.onnx, calibration and evaluation data into a folder."""
