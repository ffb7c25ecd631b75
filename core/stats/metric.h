#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/stats/metric_state.h"
#include "core/tensor/tensor.h"

namespace wring {

// One entry of a recipe's `evaluate` or `metrics`.
struct MetricOptions {
  std::string name;
  // Empty: the first output; for `sqnr`, all floating outputs together.
  std::string output;
  // The array of labels. `perplexity` shifts it by one position, so it may be the input itself.
  std::string labels = "labels";
  std::optional<int64_t> ignore_label;  // counts in no figure
  int64_t label_offset = 0;             // added to each label, for models with a background class
  std::vector<std::string> command;     // of `command`: the program and its arguments
  bool higher_is_better = true;         // of `command`
  std::string box_format = "auto";      // of `map`: auto, yolo, yolov5 or decoded
  double timeout = 3600;                // of `command`: the seconds that one run of it may take
};

// What the coordinator must know of a metric to check a recipe and to read a result.
struct MetricTraits {
  bool needs_labels;
  bool higher_is_better;
  // What the original model scores against itself, for metrics that need no labels. Infinite for
  // `sqnr`, which therefore has no drop.
  std::optional<double> perfect;
  bool reads_all_outputs = false;    // all the floating ones, unless MetricOptions names one
  bool labels_may_be_input = false;  // with no labels, the model's first integer input serves
  bool reads_summary = false;        // so that MetricOutput::summary is worth making
  double span = HUGE_VAL;            // of the scores that are possible, and so the largest drop
  // Of a metric that reads labels: the share of the original's score whose loss ruins a model.
  double ruinous_drop = 0;
  bool may_be_near_zero = false;  // for a good model, so that a share of it means little
  // The best score that still counts as guessing among so many classes, if there is one.
  std::optional<double> (*chance)(int64_t classes) = nullptr;
  // Of a score that is good near zero, in the place of `ruinous_drop`: a drop in its own unit.
  std::optional<double> ruinous_difference;

  // Positive is worse.
  double drop(double baseline, double score) const {
    return higher_is_better ? baseline - score : score - baseline;
  }
};

// A drop that is exactly at the gate is within it, and one that is not a finite number is not.
bool is_within(double drop, double gate, double baseline);

std::vector<std::string> metric_names();
MetricTraits metric_traits(const MetricOptions& options);

// One output of a model for one batch. Tensors are on the host, and hold no repeated rows.
struct MetricOutput {
  std::string name;
  Tensor value;
  Tensor reference;  // the original model's
  Tensor valid;      // bool, false at padding, which broadcasts to `value`; undefined if all count
  Tensor summary;    // of `value` against `reference`, as in logit_summary.h, if it has been made
};

// What a metric sees of one batch.
struct MetricInput {
  int64_t first_sample = 0;
  int64_t samples = 0;
  std::vector<MetricOutput> outputs;  // one, but for a metric that reads all
  Tensor labels;
  Tensor image_geometry;  // of `map`: [samples, 6]
  Tensor vocabulary;      // of `wer`: [samples, classes, bytes]
  // As MetricOutput::valid, for a tensor with one entry a position. Empty if there is no padding.
  std::function<Tensor(const Shape& positions)> valid_positions;

  const MetricOutput& output() const { return outputs.front(); }
};

// A label that the model cannot predict. The caller knows where it is written.
class LabelError : public InputError {
 public:
  LabelError(int64_t row, const std::string& message) : InputError(message), row_(row) {}
  int64_t row() const { return row_; }  // the sample's place in its batch

 private:
  int64_t row_;
};

// A figure computed over a data set. All that it learns goes into a MetricState, so threads may
// share it.
class Metric {
 public:
  explicit Metric(MetricOptions options) : options_(std::move(options)) {}
  virtual ~Metric() = default;

  // Throws LabelError, or InputError if the output or the labels have a shape that it cannot use.
  virtual void add(const MetricInput& batch, MetricState& state) const = 0;
  // NaN if nothing counted.
  virtual double result(const MetricState& state) const = 0;
  // Logs what the result leaves out, or why there is none.
  virtual void warn(const MetricState& /*state*/) const {}
  // Of a metric that counts right answers: what one answer is worth.
  virtual double resolution(const MetricState& /*state*/) const { return 0; }

  // For a result that is no smooth function of the samples: a figure of part of `whole` that is,
  // and the result's margin, given that figure's.
  virtual std::function<double(const MetricState&)> smooth_figure(
      const MetricState& /*whole*/) const {
    return [this](const MetricState& part) { return result(part); };
  }
  virtual double margin_from(double margin, const MetricState& /*whole*/) const { return margin; }

  // Throws the LabelError that add() would, for a `batch` that has labels but no outputs.
  // `example` is any batch that add() has accepted.
  virtual void check_labels(const MetricInput& /*example*/, const MetricInput& /*batch*/,
                            MetricState& /*seen*/) const {}
  // Throws InputError if what check_labels has `seen` of the whole data set gives no result.
  virtual void check_all_labels(const MetricState& /*seen*/) const {}

 protected:
  const MetricOptions& options() const { return options_; }

 private:
  MetricOptions options_;
};

// Null for `command`, which reads a file instead of batches. Throws InputError for an unknown name.
std::unique_ptr<Metric> make_metric(const MetricOptions& options);

// Throws InputError unless the program of a `command` metric exists.
void check_command(const MetricOptions& options);
// Runs that program on `model`, and returns the number on the last line that it prints.
double run_command(const MetricOptions& options, const std::filesystem::path& model);

}  // namespace wring
