#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/stats/metric.h"
#include "core/stats/metrics/logit_summary.h"
#include "worker/pass/padding.h"

namespace wring {

// A metric bound to a model's outputs and a data set's labels. Its errors say which metric failed,
// or where the label is written. Threads may share it.
class Scorer {
 public:
  // Throws InputError if the output or the labels do not exist. `data` must outlive the scorer.
  Scorer(const MetricOptions& options, const Model& model, const Dataset& data);

  // What the metric sees of `batch`, given the host outputs of a model and of the original.
  MetricInput select(const Batch& batch, const MarkedTensors& outputs,
                     const MarkedTensors& reference) const;

  void add(const MetricInput& input, MetricState& state) const;
  double result(const MetricState& state) const;
  const Metric& metric() const { return *metric_; }
  // The original model's score, if it needs no computing.
  std::optional<double> perfect() const { return traits_.perfect; }

  bool reads_summary() const { return traits_.reads_summary; }

  // Whether the labels are among those that Dataset::read_labels gives.
  bool reads_label_array() const { return source_ == LabelSource::kArray; }
  // Checks the `labels` of batch number `batch`. `example` has been through add().
  void check_labels(const MetricInput& example, int64_t batch, const NamedTensors& labels,
                    MetricState& seen) const;
  void check_all_labels(const MetricState& seen) const { metric_->check_all_labels(seen); }

 private:
  enum class LabelSource : uint8_t { kNone, kArray, kModelInput };

  void find_outputs(const MetricOptions& options, const Model& model);
  void find_labels(const MetricOptions& options, const Model& model);
  MetricInput select_labels(const Batch& batch, const CountedTensor& output = {}) const;
  std::string locate(const LabelError& error, const MetricInput& input) const;

  std::string name_;
  MetricTraits traits_;
  std::unique_ptr<Metric> metric_;
  const Dataset* data_;
  std::vector<std::string> outputs_;
  LabelSource source_ = LabelSource::kNone;
  std::string labels_;
};

// The summaries of one batch's logits, each made once for all the scorers.
class SharedSummaries {
 public:
  // `before` and `after` are what `scorer` selected of the original and of the other model. Gives
  // their output its summary, if the scorer needs one or an earlier scorer did.
  void attach(const Scorer& scorer, MetricInput& before, MetricInput& after);

 private:
  std::map<std::string, LogitSummaries> by_output_;
};

}  // namespace wring
