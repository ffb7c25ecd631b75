#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/runtime/training_problem.h"
#include "prune/groups.h"

// How much each unit of a group matters.
namespace wring {

enum class Criterion : uint8_t { kL1, kL2, kFpgm, kBnScale, kTaylor };
std::vector<std::string> criterion_names();  // in that order

// By group, then by unit. Never negative; the higher, the more worth keeping.
using UnitScores = std::vector<std::vector<double>>;

// Whether the group has what the criterion reads.
bool can_score(const Group& group, Criterion criterion);

// For any criterion but kTaylor. Each layer that makes the units has an equal say, so that their
// mean score is the number of such layers. `constants` are the main graph's.
std::vector<double> weight_scores(const NamedTensors& constants, const Group& group,
                                  Criterion criterion);

// The units that masks hold at zero, both where they are made and where they are read.
std::vector<bool> masked_units(const NamedTensors& masks, const Group& group);

// The Taylor criterion. A gate of 1 stands before every layer that reads a unit, and the unit's
// score is the square of the loss's slope in its gates, summed over the samples. Unlike a weight's
// norm, this does not change when a batch norm is folded.
class TaylorGates {
 public:
  // Throws InputError if a group that can be pruned has no place for its gates.
  TaylorGates(Model model, const ChannelGroups& groups);

  // The model with the gates as its parameters, and no loss.
  const TrainingProblem& problem() const { return problem_; }

  // A leaf for a batch of `rows` samples, for one of the problem's parameters.
  Tensor leaf(const Parameter& gate, int64_t rows, Device& device) const;

  // Throws InputError if a group that can be pruned has none of these gradients, as behind a
  // hard gate, where it would seem worthless.
  void require_slopes(const NamedTensors& gradients) const;

  // For each group, float64 [units], from the leaves' gradients by parameter. Samples whose slopes
  // are not finite are left out.
  Tensors squared_slopes(const NamedTensors& gradients, int64_t rows) const;

 private:
  const ChannelGroups& groups_;
  TrainingProblem problem_;
  std::map<std::string, std::string> gates_;  // by the node that it stands before
  std::map<std::string, int64_t> channels_;   // by gate
};

}  // namespace wring
