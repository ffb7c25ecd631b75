#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/graph.h"

// Tells a model's weights from its other constants, which a file does not.
namespace wring {

enum class WeightRole : uint8_t {
  kKernel,  // of a convolution
  kMatrix,  // of a product or a recurrent layer
  kTable,   // embeddings of tokens or positions
  kBias,
  kGain,
  kSlope,  // of PRelu
  kRunningMean,
  kRunningVariance,
};

// A float32 constant, in any graph.
struct Weight {
  std::string name;
  WeightRole role;
  std::vector<std::string> layers;  // the nodes that it is a weight of

  bool is_statistic() const {
    return role == WeightRole::kRunningMean || role == WeightRole::kRunningVariance;
  }
};

// In the order of their first use. It first gives each layer its own copy of a weight that is
// shared only by accident: through Identity, as a running statistic, or with all its elements
// equal.
std::vector<Weight> separate_weights(Model& model);

// Values for a layer that has learned nothing.
Tensor initial_values(WeightRole role, const Shape& shape, uint64_t seed);

// Makes Dropout and BatchNormalization nodes that were exported for training compute as in
// inference.
void leave_training_mode(Model& model);

}  // namespace wring
