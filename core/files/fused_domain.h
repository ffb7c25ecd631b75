#pragma once

namespace wring {

// Of the operators that ONNX Runtime's optimizers fuse ONNX's into.
inline constexpr const char* kFusedDomain = "com.microsoft";

// TensorRT's, and its operator that rounds activations to NVFP4.
inline constexpr const char* kTensorRtDomain = "trt";
inline constexpr const char* kNvfp4QuantizeOp = "TRT_FP4DynamicQuantize";

}  // namespace wring
