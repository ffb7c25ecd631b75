#pragma once

namespace wring {

// Of the operators that ONNX Runtime's optimizers fuse ONNX's into.
inline constexpr const char* kFusedDomain = "com.microsoft";

}  // namespace wring
