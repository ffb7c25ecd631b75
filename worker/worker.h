#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"
#include "core/runtime/padding.h"
#include "core/stats/metric.h"
#include "core/stats/tensor_stats.h"
#include "worker/pass/journal.h"
#include "worker/pass/pass.h"

namespace wring {

class Team;

// A model's outputs for each batch of a data set, on the host.
using Predictions = std::vector<MarkedTensors>;

// Another runtime, which holds a model. Threads call `run` at once.
struct Engine {
  std::string name;                               // what its results depend on
  std::function<NamedTensors(const Batch&)> run;  // gives the model's outputs, on the host
};

struct Candidate {
  const Model* model;
  std::filesystem::path file;                // what a `command` metric is given
  const Predictions* predictions = nullptr;  // if given, the model is not run
  const Engine* engine = nullptr;            // if given, the model runs there
};

struct Scores {
  double baseline;
  double compressed;
  // Half the width of the paired 95% confidence interval of their difference, if it is known.
  std::optional<double> margin;
};

enum class Margins : uint8_t { kSkip, kFind };

std::vector<InputSpec> input_specs(const Model& model);

// One rank's passes over its share of a data set. Each is a collective, whose result is the same on
// every rank, and at any number of ranks and threads.
class Worker {
 public:
  // Each of `threads` threads reads and runs whole batches. The references must outlive the worker.
  Worker(Team& team, Device& device, int threads, AnnouncePass announce = {});

  // One forward pass. A tensor that is never computed gets an empty record. Warns, by name, of
  // tensors that held NaN or infinity.
  std::map<std::string, TensorStats> collect(const Model& model, const Dataset& data,
                                             const std::vector<StatsRequest>& requests);

  // One pass, which adds up whatever `process` makes of each batch, as TensorSum does. Threads call
  // `process` at once. Returns a host tensor of `dtype` for each of `shapes`. Given `held`, it
  // deals and reads the batches as visit() does.
  using AddTerm = std::function<void(size_t total, const Tensor& term)>;
  Tensors sum(const std::string& activity, const Dataset& data, const std::vector<Shape>& shapes,
              DType dtype, const std::function<void(const Batch&, const AddTerm&)>& process,
              const ReadBatch& held = {});

  // A pass that leaves something of each batch with its rank; see Pass::run_held.
  void visit(const std::string& activity, const Dataset& data, const ReadBatch& held,
             const std::function<void(const Batch&)>& process);

  // Runs `count` independent tasks side by side, and returns their results in order, on the host.
  // Each runs on one thread of one rank, with single-threaded kernels, and has a worker that goes
  // through a data set alone. Tasks start in order, so put the longest first.
  using Task = std::function<Tensors(int64_t task, Worker& alone)>;
  std::vector<Tensors> map(const std::string& activity, int64_t count, const Task& task);

  // Absent if they would take more than `most_bytes`, or are a language model's logits.
  std::optional<Predictions> predict(const Candidate& candidate, const Dataset& data,
                                     int64_t most_bytes);

  // Throws InputError if a metric cannot be computed: no such output, no labels, labels of the
  // wrong shape or out of range. Runs one batch, and reads every label.
  void check_metrics(const Model& model, const Dataset& data,
                     const std::vector<MetricOptions>& metrics);
  // The part of that which needs no data: that each `command` metric's program exists.
  void check_commands(const std::vector<MetricOptions>& metrics);

  // Runs both models on each batch, and returns each metric's scores, in order. If they are the
  // same object it runs once. `data` may be null if every metric is a `command`.
  std::vector<Scores> evaluate(const Candidate& baseline, const Candidate& compressed,
                               const Dataset* data, const std::vector<MetricOptions>& metrics,
                               Margins margins = Margins::kSkip);

  Device& device() const { return device_; }
  // For the products of training and packing. It is float32 until it is set.
  Precision precision() const { return precision_; }
  void set_precision(Precision precision) { precision_ = precision; }
  // Of its passes and tasks; those of a task's own worker are part of the task.
  Journal& journal() { return journal_; }
  // Returns the one that it had.
  AnnouncePass exchange_announcer(AnnouncePass announce);
  // For work that deals itself, as training does.
  Pass pass();

 private:
  Team& team_;
  Device& device_;
  int threads_;
  Precision precision_ = Precision::kFloat32;
  AnnouncePass announce_;
  Journal journal_;
};

}  // namespace wring
