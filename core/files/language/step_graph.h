#pragma once

#include "core/files/language/architecture.h"

namespace wring::language {

inline constexpr const char* kTokenIds = "input_ids";
inline constexpr const char* kPosition = "position";

// The input that takes a block's keys and values of the earlier tokens that it sees, in any order:
// [2, batch, heads of keys, tokens, width of a head].
inline std::string cache_input(int64_t block) { return "cache." + std::to_string(block); }

// Pieces suit a processor's cache. A GPU would spend its time on launching them.
enum class Products : uint8_t { kWhole, kInPieces };

// Takes sequences one token further. Its inputs are kTokenIds, [batch, 1], the scalar kPosition,
// and the caches. It gives the logits that build_graph()'s would at that position of a sequence of
// `length`, and then each block's keys and values for the token, laid out as its cache is.
Model build_step_graph(const LanguageModel& model, int64_t length, Products products);

}  // namespace wring::language
