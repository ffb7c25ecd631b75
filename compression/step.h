#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compression/settings.h"
#include "core/graph/graph.h"
#include "core/graph/outcome.h"
#include "core/stats/metric.h"
#include "worker/training_log.h"

namespace wring {

class Dataset;
class TrainingData;
class Worker;
struct Target;

struct StepOutcome {
  std::vector<LayerOutcome> layers;
  std::vector<TensorOutcome> tensors;
  std::optional<TrainingLog> training;
};

struct StepPlan {
  std::string summary;  // one line, for `wring check`
  int calibration_passes = 0;
  std::vector<LayerOutcome> layers;  // as far as they can be known without data
  bool trains = false;               // it needs the `train` split, and reads `tune` if there is one
  std::vector<std::string> label_arrays;  // that it reads from `train`, beside "labels"
  bool reads_original = false;
};

struct StepContext {
  Worker& worker;
  const Target& target;
  const Dataset* calibration;  // not null if the step's plan has calibration passes
  uint64_t seed;
  const TrainingData* train = nullptr;  // not null if the step's plan trains
  const Dataset* tune = nullptr;        // null if the recipe has none
  std::vector<MetricOptions> metrics;   // the recipe's that can be computed on `tune`, in order
  const Model* original = nullptr;      // before any step; not null if the step's plan reads it
};

// One entry of a recipe's `steps`. Every rank runs it, and must arrive at the same model.
class Step {
 public:
  virtual ~Step() = default;

  // Finds every mistake that needs no data, and throws InputError. It gives `model` the structure
  // that run() would, with placeholder values, so that later steps are checked before any starts.
  virtual StepPlan plan(Model& model, const Target& target) const = 0;

  // For a step whose plan trains: finds the mistakes that its first batch shows, before any step
  // starts, and throws InputError. `model` is what plan() was given.
  virtual void rehearse(const Model& /*model*/, const StepContext& /*context*/) const {}

  virtual StepOutcome run(Model& model, const StepContext& context) const = 0;
};

std::vector<std::string> step_kinds();

// Reads the step's own keys, `name` aside, from `settings`. `kind` is one of step_kinds().
std::unique_ptr<Step> make_step(const std::string& kind, const Settings& settings,
                                const Target& target);

}  // namespace wring
