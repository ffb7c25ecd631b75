#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

namespace wring {

// Of a model's convolutions and matrix products alone, on oneDNN. Those whose operands are both
// quantized run on integer kernels, and the others in float32.
struct KernelSpeed {
  double latency_seconds = 0;     // of one sample; or of a batch, if the model takes no less
  double samples_per_second = 0;  // at the size of the data's first batch
  int64_t products = 0;
  int64_t integer_products = 0;
  std::vector<std::string> kernels;
};

// `model` is in standard operators. Absent if it has no product, or, with a warning, if one cannot
// be timed.
std::optional<KernelSpeed> measure_kernel_speed(const Model& model, const Dataset& data,
                                                int threads);

}  // namespace wring
