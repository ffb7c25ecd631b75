#pragma once

#include "core/tensor/tensor.h"

// Padding, as the executor follows it from a batch's inputs through the graph.
//
// Each tensor that comes from those inputs has marks: a float32 host tensor of its rank, which
// broadcasts to it, and holds one of the levels below for each element. Undefined marks stand for
// kRealMark. An element that joins several takes the least of their levels, and one that sums over
// an axis the greatest.
namespace wring {

inline constexpr float kRepeatMark = 0;  // of a row that only fills a fixed batch
inline constexpr float kMaskedMark = 1;
inline constexpr float kRealMark = 2;

// Bool, false at padding; undefined if there is none.
Tensor valid_elements(const Tensor& marks);

struct MarkedTensor {
  Tensor value;
  Tensor marks;
};
using MarkedTensors = std::map<std::string, MarkedTensor>;

// What one run knows of its batch's padding.
struct PaddingTrace {
  NamedTensors inputs;  // their marks; empty if there is no padding
  // The marks of the batch's main mask, [rows, positions...], if it has one. They are placed by
  // shape where the graph cannot say: on an axis that is built up one step at a time, and with
  // `is_loose`, on each tensor that has no masked element.
  Tensor mask;
  bool is_loose = false;  // the mask fits no input, but may fit what is computed from them
  // Counts each sign that an axis with masked positions holds features, such as meeting a weight.
  int64_t doubts = 0;
};

}  // namespace wring
