#pragma once

namespace wring {

// Whether this CPU adds products of bytes in 32 bits, so that ONNX Runtime's kernels cannot
// saturate.
inline bool has_vnni() {
  return __builtin_cpu_supports("avx512vnni") || __builtin_cpu_supports("avxvnni");
}

}  // namespace wring
