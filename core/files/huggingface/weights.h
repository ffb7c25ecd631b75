#pragma once

#include "core/files/huggingface/config.h"
#include "core/files/huggingface/quantized/schemes.h"
#include "core/files/huggingface/safetensors.h"

namespace wring::huggingface {

// Finds each of the model's weights, under any name that transformers would load it by. Throws
// InputError if one is missing or misshapen, or if a tensor is left over.
language::LanguageModel place_weights(Description described, const StoredTensors& stored,
                                      const std::optional<QuantizationConfig>& quantization);

}  // namespace wring::huggingface
