#pragma once

#include <optional>

#include "core/graph/quantizer.h"

namespace wring {

struct WeightFormat {
  int64_t limit = 127;          // codes run from -limit to limit
  std::optional<int64_t> axis;  // one scale for each entry along it, or one in all
  bool clips = false;           // to the range of least squared error

  auto operator<=>(const WeightFormat&) const = default;
};

// A symmetric quantizer for `weight`, with finite and positive scales even for a filter of zeros.
Quantizer fit_weights(const Tensor& weight, const WeightFormat& format);

// A symmetric quantizer with these scales: one, or one for each entry along the format's axis.
Quantizer weight_quantizer(const std::vector<float>& scales, const WeightFormat& format);

// The integers that `x` becomes, as floats; and the values that they stand for.
Tensor quantized_codes(const Tensor& x, const Quantizer& quantizer);
Tensor quantized_values(const Tensor& x, const Quantizer& quantizer);

}  // namespace wring
