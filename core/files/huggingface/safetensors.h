#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "core/tensor/tensor.h"

namespace wring::huggingface {

// One tensor of a safetensors file. Its shape agrees with its bytes.
struct StoredTensor {
  std::string type;  // as the file names it: "BF16"
  Shape shape;
  std::string_view bytes;
  std::shared_ptr<const void> owner;  // keeps `bytes` valid
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads the header alone. Throws InputError unless its tensors fill the rest of `file` exactly.
StoredTensors parse_safetensors(std::string_view file, const std::shared_ptr<const void>& owner);

// A view of its bytes where possible. Eight-bit floats become bfloat16, which holds them exactly,
// and float64 becomes float32. Throws InputError for a type that cannot be a weight by itself.
Tensor floats_of(const StoredTensor& stored);

}  // namespace wring::huggingface
