#pragma once

#include "core/files/language/architecture.h"

// A language model in ONNX Runtime's fused operators, with a cache of keys and values.

namespace wring::language {

// `%d` stands for a block's number.
inline constexpr const char* kPastKeys = "past_key_values.%d.key";
inline constexpr const char* kPastValues = "past_key_values.%d.value";
inline constexpr const char* kPresentKeys = "present.%d.key";
inline constexpr const char* kPresentValues = "present.%d.value";

// The longest sequence in which it computes what the model does.
int64_t decoder_context(const Architecture& model);

// Its inputs are `input_ids`, `attention_mask`, `position_ids` if the model has a table of those,
// and the caches; it gives `logits` and the caches. Packed weights, which must be integers in
// groups, stay behind their Unpack nodes. Throws InputError for a model that the operators cannot
// compute.
Model build_decoder(const LanguageModel& model);

}  // namespace wring::language
