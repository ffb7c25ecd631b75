#pragma once

#include <filesystem>

#include "core/tensor/tensor.h"

namespace wring {

// Every array of a NumPy archive, as host tensors. Throws InputError.
NamedTensors read_npz(const std::filesystem::path& path);

// Writes an uncompressed archive; an earlier file is replaced only once the new one is whole.
void write_npz(const std::filesystem::path& path, const NamedTensors& arrays);

}  // namespace wring
