#pragma once

#include <cstdint>
#include <string>

#include "core/graph/graph.h"

// How a server rounds what a packed layer reads, or what its cache holds. In a graph it is a node
// in wring's own domain.

namespace wring {

inline constexpr const char* kRoundActivationsOp = "RoundActivations";

struct ActivationRounding {
  enum class Scaling : uint8_t {
    kStatic,      // by `scale`
    kDynamic,     // by each group's extremes
    kTwoLevels,   // by `scale`, and under that by an 8-bit float for each group, as in NVFP4
    kPowerOfTwo,  // for each group, as in MXFP4
  };

  DType element = DType::kInt8;
  Scaling scaling = Scaling::kDynamic;
  int64_t group = 0;  // along the last axis; 0 for all of a token's values
  float scale = 1;

  bool operator==(const ActivationRounding&) const = default;

  bool needs_calibration() const {
    return scaling == Scaling::kStatic || scaling == Scaling::kTwoLevels;
  }
  // The greatest magnitude that a `scale` of 1 holds.
  float largest() const;
  // As "fp8 by token".
  std::string description() const;

  // For float32 `x`, with compressed-tensors' arithmetic. Gradients pass straight through.
  Tensor round(const Tensor& x) const;
};

bool rounds_activations(const Node& node);

// The node has its output's name.
Node activation_rounding_node(const std::string& input, const std::string& output,
                              const ActivationRounding& rounding);
// Throws InputError if the node's attributes describe none.
ActivationRounding activation_rounding_of(const Node& node);

void remove_activation_rounding(Model& model);

}  // namespace wring
