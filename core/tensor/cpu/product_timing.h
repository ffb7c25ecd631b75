#pragma once

#include <string>
#include <vector>

#include "core/tensor/tensor.h"

namespace wring::cpu {

// A convolution or matrix product, by what decides its speed.
struct Product {
  enum class Kind : uint8_t { kMatMul, kConv, kConvTranspose };
  Kind kind = Kind::kMatMul;
  bool is_integer = false;  // uint8 by int8, with scales; otherwise float32
  // As ONNX gives them; the padding follows from these.
  Shape input;
  Shape weight;
  Shape output;
  Shape strides;  // empty for all ones
  Shape dilations;
  int64_t groups = 1;
};

struct ProductTiming {
  double seconds = 0;
  std::vector<std::string> kernels;  // oneDNN's names for those that it chose, each once
};

// The least time in which oneDNN runs them all, one after another, on made-up values and the
// calling thread's CPU threads. Throws Error if it has no kernel for one.
ProductTiming time_products(const std::vector<Product>& products);

}  // namespace wring::cpu
