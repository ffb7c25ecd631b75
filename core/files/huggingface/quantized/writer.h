#pragma once

#include <vector>

#include "core/files/huggingface/json.h"
#include "core/files/huggingface/safetensors.h"
#include "core/files/language/architecture.h"

// A language model's packed weights and roundings in compressed-tensors' form.

namespace wring::huggingface {

// Its `quantization_config`, or null if it is all floats. Throws InputError if that form cannot
// hold the model, or vLLM would refuse it.
Json quantization_of(const language::LanguageModel& model);

// Scales are stored as `half` if that holds them exactly, and otherwise as float32.
//
// For a packed weight, and its layer's input.
std::vector<TensorToStore> quantized_tensors(const language::LanguageModel& model,
                                             const language::Weight& weight, DType half);
// For a block's cache, if that is rounded.
std::vector<TensorToStore> cache_scales(const language::LanguageModel& model, int64_t block,
                                        DType half);

}  // namespace wring::huggingface
