#pragma once

#include <memory>
#include <vector>

#include "core/runtime/plan.h"

namespace wring {

// A plan whose record of gradients does not grow with its depth. Of each segment but the last it
// keeps only the inputs, in the temporary folder, and runs the segment again on the way back.
class RecomputingPlan {
 public:
  RecomputingPlan() = default;
  // A segment ends with each step that gives an observed tensor. No sequence may cross such a cut,
  // and the steps before the last one must give the same results each time.
  explicit RecomputingPlan(Plan whole);

  // As Plan::run().
  Values run(Values& values, RunContext& context) const;

 private:
  struct Part {
    std::shared_ptr<const Plan> plan;  // its slots have the whole plan's numbers
    std::vector<bool> is_last_reader;  // for each of its arguments
    std::vector<bool> is_computed;     // likewise: it is no argument of the whole
  };

  std::vector<Plan::Result> arguments_;
  std::vector<Part> parts_;
};

}  // namespace wring
