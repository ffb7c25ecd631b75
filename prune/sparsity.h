#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/graph.h"

// Chooses single weights to be zeroed, by their magnitude.
namespace wring {

struct SparsityRule {
  enum class Kind : uint8_t {
    kRatio,        // the smallest `amount` of each weight
    kGlobalRatio,  // the smallest `amount` of all the weights with this rule, taken together
    kThreshold,    // what is smaller than `amount`
    kPattern,      // all but the `kept` largest in each `run` of inputs
  };
  Kind kind = Kind::kRatio;
  double amount = 0;
  int64_t kept = 0;
  int64_t run = 0;

  auto operator<=>(const SparsityRule&) const = default;
};

// One weight, as one layer reads it.
struct SparseWeight {
  const Node* layer;
  std::string constant;       // "" if it is not one
  int64_t input_axis = 0;     // of the constant
  std::string dense_because;  // empty unless it must be left alone
  SparsityRule rule;
};

// Those of every convolution, product and recurrent layer, in execution order, with no rule yet.
// They point into the model.
std::vector<SparseWeight> find_sparse_weights(const Model& model);

// Gives a reason to each weight that cannot take its rule, or that is shared with a layer that has
// another rule or none.
void check_rules(const Model& model, std::vector<SparseWeight>& weights);

// How far a gradual run has come. The default is all the way.
struct SparsityStage {
  double progress = 1;       // the zeros follow 1 - (1 - progress)^3
  double initial_ratio = 0;  // of the rules that have one
};

// For add_masks(). Of equal magnitudes the earlier goes first. Takes time linear in the weights.
NamedTensors choose_masks(const Model& model, const std::vector<SparseWeight>& weights,
                          const SparsityStage& stage = {});

}  // namespace wring
