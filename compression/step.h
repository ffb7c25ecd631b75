#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compression/forecast.h"
#include "core/graph/graph.h"
#include "core/graph/outcome.h"
#include "core/settings/settings.h"
#include "core/stats/metric.h"
#include "worker/train/training_log.h"

namespace wring {

class Dataset;
class SharedStatistics;
class TrainingData;
class Worker;
struct ModelFile;
struct StepContext;
struct Target;

// Figures that only one kind of step has. The report lists them as they are, and reads no
// column: what it draws has a field of its own in StepOutcome.
struct OutcomeTable {
  using Cell = std::variant<std::monostate, bool, int64_t, double, std::string,
                            std::vector<int64_t>, std::vector<double>>;
  std::string name;
  std::vector<std::string> columns;
  std::vector<std::vector<Cell>> rows;
};

// How good a search's trials were, against one measure that it limits.
struct TradeOff {
  struct Point {
    int64_t trial = 0;  // from 1
    double measure = 0;
    double quality = 0;
  };
  std::string measure;                // its key
  std::optional<std::string> metric;  // of `quality`; absent for SQNR in dB
  std::vector<Point> trials;
  std::vector<Point> pareto_front;
};

struct StepOutcome {
  std::string summary;  // one line, for standard output; if empty, the layers are counted
  std::vector<LayerOutcome> layers;
  std::vector<TensorOutcome> tensors;
  std::optional<TrainingLog> training;
  std::vector<OutcomeTable> tables;
  // By name, for the output folder, where the step's name and a dot are put before it.
  std::map<std::string, std::string> files;
  std::string missed;  // a budget of the step's own that it could not meet: exit status 3
  // Of a step that searched: a step that gives the same model with no search, as the keys to set in
  // this one, each with its value in YAML.
  std::map<std::string, std::string> settled;
  // By layer, if it was measured: the noise in the model's outputs when it alone is quantized.
  std::map<std::string, double> output_noise;
  std::vector<TradeOff> trade_offs;
};

struct StepPlan {
  std::string summary;  // one line, for `wring check`
  int calibration_passes = 0;
  std::vector<LayerOutcome> layers;  // as far as they can be known without data
  bool trains = false;               // it needs the `train` split, and reads `tune` if there is one
  std::vector<std::string> label_arrays;  // that it reads from `train`, beside "labels"
  // Its result is not meant to be like the original, but like labels or another model.
  bool learns_anew = false;
  std::vector<MetricOptions> label_metrics;  // that may fit the labels it learns from, best first
  bool needs_labels = true;      // to train; if not, `calibration` can stand in for `train`
  bool writes_own_text = false;  // to train on, so that it needs neither split
  bool scores = false;           // it compares candidates, on `tune` or else on `calibration`
  bool has_budget = false;       // in the unit of the recipe's metric, which those must then give
  // Not empty if the step can do without `calibration`, and then makes no pass.
  std::string summary_without_data;
  std::vector<std::string> files;  // the names in StepOutcome::files that it may give
  bool packs = false;              // it rounds weights to a block format
  bool settles = false;            // it gives StepOutcome::settled
  bool rehearses = false;          // though it does not train
  // Raise it, for the cases concerned, only if what earlier releases gave was wrong: their
  // checkpoints of the step then no longer serve. A better default is no such reason.
  int revision = 1;
  // A collective. Null if the step cannot tell what it will take.
  std::function<Forecast(const StepContext&)> forecast;

  bool learns_from_labels() const { return !label_metrics.empty(); }
};

struct StepContext {
  Worker& worker;
  const Target& target;
  const Dataset* calibration;  // not null if the step's plan has passes that it cannot do without
  uint64_t seed;
  const TrainingData* train = nullptr;  // not null if the step's plan trains
  const Dataset* tune = nullptr;        // null if the recipe has none
  std::vector<MetricOptions> metrics;   // the recipe's that can be computed on `tune`, in order
  const Model* original = nullptr;      // before any step
  const Dataset* scoring = nullptr;     // not null if the step's plan scores; see scoring.h
  // The recipe's first metric that `scoring` can give, or else one that needs no labels.
  MetricOptions scoring_metric;
  SharedStatistics* statistics = nullptr;  // of `calibration`, if other jobs read that too
  // The model was seen to take part of a batch, and to give a row of each output for each sample.
  bool takes_any_rows = false;
  const ModelFile* source = nullptr;  // what `original` was read from
  std::string result_name;            // of the model's file in the output folder
  bool has_eval = false;              // so that the report is worth a little more work
};

// One entry of a recipe's `steps`. Every rank runs it, and must arrive at the same model.
class Step {
 public:
  virtual ~Step() = default;

  // Finds every mistake that needs no data, and throws InputError. It gives `model` the structure
  // that run() would, with placeholder values, so that later steps are checked before any starts.
  virtual StepPlan plan(Model& model, const Target& target) const = 0;

  // For a step whose plan trains or rehearses: finds the mistakes that only the context shows,
  // before any step starts, and throws InputError. `model` is what plan() was given.
  virtual void rehearse(const Model& /*model*/, const StepContext& /*context*/) const {}

  virtual StepOutcome run(Model& model, const StepContext& context) const = 0;
};

std::vector<std::string> step_kinds();

// A list of steps, each with the keys of its kind.
const Key& steps_key();

// What to try when a step of that kind has lost too much.
std::string remedy_for(const std::string& kind);

// Reads the step's own keys, `name` aside, from `settings`, which lies under steps_key().
std::unique_ptr<Step> make_step(const std::string& kind, const Settings& settings,
                                const Target& target);

}  // namespace wring
