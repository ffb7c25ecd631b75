#pragma once

#include <functional>
#include <string>

#include "core/files/huggingface/quantized/schemes.h"
#include "core/files/huggingface/safetensors.h"
#include "core/graph/packed/unpack_node.h"

// A module's tensors in compressed-tensors' form. Errors are InputErrors.

namespace wring::huggingface {

// The module's tensor that ends so, as `weight_scale`, or null.
using TakePart = std::function<const StoredTensor*(const std::string& part)>;

// Packed, if wring has that type; otherwise its format is null, and it holds float32.
PackedMatrix read_quantized_weights(const WeightScheme& scheme, const Shape& shape,
                                    const TakePart& take);

// With the scale that it needs, from the tensor named for `role`: `input`, `k` or `v`.
ActivationRounding with_stored_scale(ActivationRounding rounding, const std::string& role,
                                     const TakePart& take);

}  // namespace wring::huggingface
