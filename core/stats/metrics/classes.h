#pragma once

#include <optional>
#include <vector>

#include "core/stats/metrics/metrics.h"

// Reads a classifier's output and its labels, in the many shapes that they come in.
namespace wring {

// A position that counts in no figure, or a prediction that is tied or NaN.
inline constexpr int64_t kNoClass = -1;

// Where an output keeps its classes: on the second axis of an image, otherwise on the last, unless
// only the other fits the labels.
struct ClassLayout {
  Shape positions;              // the output's shape without its class axis
  std::optional<int64_t> axis;  // absent if the output has one number for each position
  int64_t columns = 1;          // scores for each position; one is a binary classifier's
  bool decided = false;         // the output is an integer, which is the class itself
  bool one_hot_labels = false;

  static ClassLayout of(const MetricInput& batch);

  // Unknown for a decided output.
  std::optional<int64_t> classes() const;
  // `output` as row-major float32 [positions, columns].
  Tensor scores(const Tensor& output) const;
};

// `label` with the offset added, or kNoClass if it is the ignored one. Throws LabelError, for
// `row`, unless it is then a class.
int64_t class_of_label(double label, int64_t row, std::optional<int64_t> classes,
                       const MetricOptions& options);

// The class of each of the batch's labels, or kNoClass if it is ignored or at padding.
std::vector<int64_t> label_classes(const MetricInput& batch, const ClassLayout& layout,
                                   const MetricOptions& options);

// Throws InputError unless there are as many `labels` as positions.
void require_label_count(const MetricInput& batch, const ClassLayout& layout, size_t labels);

// A single column holds probabilities if no value in the whole data set is outside [0, 1], and
// otherwise logits. One batch cannot tell, so each is counted both ways.
struct Reading {
  std::string name;  // prefixes what is counted under this reading
  Tensor scores;     // [positions, classes]; a single column has its threshold put before it
};
std::vector<Reading> readings(const ClassLayout& layout, const Tensor& output);
// Keeps the evidence for chosen_reading, which gives the name of the right one.
void note_range(const ClassLayout& layout, const Tensor& output, MetricState& state);
std::string chosen_reading(const MetricState& state);

// One row of a row-major float32 matrix.
std::span<const float> row_of(const Tensor& matrix, size_t row);

// A metric whose labels are classes.
class ClassMetric : public Metric {
 public:
  using Metric::Metric;

  void check_labels(const MetricInput& example, const MetricInput& batch,
                    MetricState& /*seen*/) const override {
    label_classes(batch, ClassLayout::of(example), options());
  }
};

}  // namespace wring
