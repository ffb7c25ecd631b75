#pragma once

#include <cstdint>

// ONNX Runtime's MultiHeadAttention, which is in kFusedDomain.
namespace wring::attention {

inline constexpr const char* kOp = "MultiHeadAttention";

// Its outputs are the result, then the keys and the values with their past.
enum Input : uint8_t { kQuery, kKey, kValue, kBias, kMask, kScoreBias, kPastKey, kPastValue };

// Its causal kin, whose first three inputs and whose outputs mean the same.
inline constexpr const char* kGroupedOp = "GroupQueryAttention";

}  // namespace wring::attention
