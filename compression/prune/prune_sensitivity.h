#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compression/step.h"
#include "prune/budget.h"

namespace wring {

// What pruning each group by itself does to a model's outputs.
struct Sensitivity {
  struct Point {
    double noise = 0;  // as in Verdict
    double drop = 0;
  };
  struct Curve {
    int64_t units = 0;
    std::map<int64_t, Point> points;  // by the units kept
  };
  std::string where;  // of the file that it was read from
  int format = 0;     // of that file, which decides how `model` was computed
  std::string model;  // a digest of the weights
  std::string criterion;
  std::string metric;                   // of the drops
  std::map<std::string, Curve> curves;  // by group
};

struct SensitivityOptions {
  std::vector<double> ratios;
  std::optional<Sensitivity> earlier;
};

// Reads the file that `path` names. Throws InputError.
Sensitivity read_sensitivity(const Settings& path);
std::string to_json(const Sensitivity& sensitivity);
OutcomeTable to_table(const Sensitivity& sensitivity, const ChannelGroups& groups);

// Measures the groups that a budget may prune, at each ratio that an earlier file lacks.
class GroupTrials {
 public:
  // Throws InputError if the earlier file has other groups. The references must outlive it.
  GroupTrials(const Model& model, const ChannelGroups& groups, const std::vector<Leeway>& leeway,
              const SensitivityOptions& options);

  // Each takes a pass over the scoring data, on one rank.
  int64_t trial_count() const { return std::ssize(trials_); }

  // Throws InputError if the earlier file is of other weights.
  void check_weights() const;

  // A collective. Throws InputError if the earlier file is of another criterion.
  Sensitivity run(const UnitScores& scores, Criterion criterion, const StepContext& context) const;

 private:
  const Model& model_;
  const ChannelGroups& groups_;
  const std::optional<Sensitivity>& earlier_;
  std::vector<std::pair<size_t, int64_t>> trials_;  // a group, and the units that it keeps
};

// By group.
std::vector<LossCurve> loss_curves(const Sensitivity& sensitivity, const ChannelGroups& groups);

}  // namespace wring
