#pragma once

#include <string>
#include <vector>

#include "core/settings/key_table.h"

// The keys of the steps that quantize.
namespace wring {

// As `weight_bits`, for kWideWeightBits.
inline constexpr const char* kWideBitsName = "int16";

inline constexpr double kLargestGivenValue = 1e30;  // in `scales`

inline constexpr const char* kOnlyForPackedTypes =
    "this is for a language model's packed types; set `format: gguf`, give a budget such as "
    "`max_size`, or remove this";
inline constexpr const char* kOnlyForServers =
    "this is for a Hugging Face folder that a server loads; set `format: safetensors`, or remove "
    "this";

// In the order of RoundingMethod.
std::vector<std::string> rounding_names();

// Those of `quantize` that read_quantize_options() reads, which a search takes too.
std::vector<KeyTable> quantize_method_keys();

std::vector<KeyTable> quantize_keys();
std::vector<KeyTable> quantize_weights_keys();
std::vector<KeyTable> quantize_embeddings_keys();

}  // namespace wring
