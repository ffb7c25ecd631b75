# step-2.checkpoint is what the release of format 1 left of this job.
model: model.onnx
threads: 1
data: {calibration: ../format-1/data.npz}
steps:
  - search: {keep_macs: 0.6, keep_params: 0.7, trials: 6, round: 2, prune: {align: 1}}
  - quantize: {sensitivity: true}
