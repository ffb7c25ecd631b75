#pragma once

#include "core/files/gguf/container.h"

namespace wring::gguf {

// The row of tensor_formats() with that id. Throws InputError, which names the type and `tensor`.
const TensorFormat& find_tensor_format(uint32_t id, const std::string& tensor);

}  // namespace wring::gguf
