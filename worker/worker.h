#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"
#include "core/stats/metric.h"
#include "core/stats/tensor_stats.h"

namespace wring {

class Scheduler;
class Team;
struct Pass;

struct Candidate {
  const Model* model;
  std::filesystem::path file;  // what a `command` metric is given
};

struct Scores {
  double baseline;
  double compressed;
};

std::vector<InputSpec> input_specs(const Model& model);

// One rank's passes over its share of a data set. Each is a collective, whose result is the same on
// every rank, and at any number of ranks and threads.
class Worker {
 public:
  // Each of `threads` threads reads and runs whole batches. The references must outlive the worker.
  Worker(Team& team, Scheduler& scheduler, Device& device, int threads);

  // One forward pass. A tensor that is never computed gets an empty record. Warns, by name, of
  // tensors that held NaN or infinity.
  std::map<std::string, TensorStats> collect(const Model& model, const Dataset& data,
                                             const std::vector<StatsRequest>& requests);

  // Throws InputError if a metric cannot be computed: no such output, no labels, labels of the
  // wrong shape or out of range. Runs one batch, and reads every label.
  void check_metrics(const Model& model, const Dataset& data,
                     const std::vector<MetricOptions>& metrics);
  // The part of that which needs no data: that each `command` metric's program exists.
  void check_commands(const std::vector<MetricOptions>& metrics);

  // Runs both models on each batch, and returns each metric's scores, in order. If they are the
  // same object it runs once. `data` may be null if every metric is a `command`.
  std::vector<Scores> evaluate(const Candidate& baseline, const Candidate& compressed,
                               const Dataset* data, const std::vector<MetricOptions>& metrics);

  // For the passes of training.h.
  Pass pass() const;

 private:
  Team& team_;
  Scheduler& scheduler_;
  Device& device_;
  int threads_;
};

}  // namespace wring
