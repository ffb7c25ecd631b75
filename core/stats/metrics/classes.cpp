#include "core/stats/metrics/classes.h"

#include <algorithm>
#include <cmath>

#include "core/tensor/class_axis.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr const char* kAsProbability = "as probability: ";
constexpr const char* kValuesInside = "values inside [0, 1]";
constexpr const char* kValuesOutside = "values outside [0, 1]";

Shape without_axis(Shape shape, int64_t axis) {
  shape.erase(shape.begin() + axis);
  return shape;
}

int64_t find_class_axis(const Shape& shape, const Tensor& labels) {
  const int64_t last = std::ssize(shape) - 1;
  const int64_t usual = usual_class_axis(shape);
  const int64_t other = usual == last ? 1 : last;
  if (shape.size() < 3 || !labels.defined()) return usual;
  const auto fits = [&](int64_t axis) {
    return without_ones(without_axis(shape, axis)) == without_ones(labels.shape());
  };
  return !fits(usual) && fits(other) ? other : usual;
}

// The place of the greatest value in each row, so that smoothed labels serve too.
std::vector<double> decode_one_hot(const MetricInput& batch, const ClassLayout& layout,
                                   Shape& positions) {
  const int64_t axis = batch.labels.rank() == 2 ? 1 : *layout.axis;
  positions = without_axis(batch.labels.shape(), axis);
  ClassLayout label_layout = {.positions = positions, .axis = axis, .columns = layout.columns};
  const Tensor rows = label_layout.scores(batch.labels);
  const Counted counted(batch, positions);
  std::vector<double> labels(rows.dim(0));
  for (size_t position = 0; position < labels.size(); ++position) {
    const std::span<const float> row = row_of(rows, position);
    const auto peak = std::ranges::max_element(row);
    if (counted[position] && std::ranges::count(row, *peak) != 1) {
      throw LabelError(static_cast<int64_t>(position) * batch.samples / std::ssize(labels),
                       "the one-hot label does not mark exactly one class; give each sample one "
                       "class, as a number or as a row with a single 1");
    }
    labels[position] = static_cast<double>(peak - row.begin());
  }
  return labels;
}

std::string range_hint(double label, std::optional<int64_t> classes, const MetricOptions& options) {
  if (options.label_offset != 0) return "check `label_offset`";
  if (classes && label == static_cast<double>(*classes)) {
    return "if the labels count from 1, set `label_offset: -1` on the metric";
  }
  return fmt::format(
      "if it marks what should not count, set `ignore_label: {}` on the metric; if all labels are "
      "shifted, set `label_offset`",
      label);
}

}  // namespace

ClassLayout ClassLayout::of(const MetricInput& batch) {
  const Tensor& output = batch.output().value;
  ClassLayout layout = {.positions = output.shape(), .decided = !is_floating(output.dtype())};
  // A model made for one sample may have dropped the batch axis.
  const bool is_column = output.rank() == 0 || (output.rank() == 1 && batch.samples > 1);
  if (layout.decided || is_column) return layout;

  layout.axis = find_class_axis(output.shape(), batch.labels);
  layout.columns = output.dim(*layout.axis);
  layout.positions = without_axis(output.shape(), *layout.axis);
  if (layout.columns == 0) {
    throw InputError("output '{}' of shape {} holds no scores; name another with `output`",
                     batch.output().name, to_string(output.shape()));
  }
  const Tensor& labels = batch.labels;
  layout.one_hot_labels =
      labels.defined() && layout.columns > 1 &&
      (labels.shape() == output.shape() ||
       (labels.shape() == Shape{batch.samples, layout.columns} && labels.size() == output.size()));
  return layout;
}

std::optional<int64_t> ClassLayout::classes() const {
  if (decided) return std::nullopt;
  return std::max<int64_t>(columns, 2);
}

Tensor ClassLayout::scores(const Tensor& output) const {
  Tensor moved = output;
  for (int64_t place = axis.value_or(output.rank()); place + 1 < output.rank(); ++place) {
    moved = swap_axes(moved, place, place + 1);
  }
  return reshape(dense_floats(moved), {output.size() / columns, columns});
}

int64_t class_of_label(double label, int64_t row, std::optional<int64_t> classes,
                       const MetricOptions& options) {
  if (options.ignore_label && label == static_cast<double>(*options.ignore_label)) return kNoClass;
  if (label != std::floor(label)) {
    throw LabelError(row, fmt::format("label {} is not a whole number, and {} needs classes; for a "
                                      "regression use rmse or mae",
                                      label, options.name));
  }
  const double shifted = label + static_cast<double>(options.label_offset);
  if (shifted >= 0 && shifted < static_cast<double>(classes.value_or(INT64_MAX))) {
    return static_cast<int64_t>(shifted);
  }
  throw LabelError(
      row, fmt::format("label {}{} is out of range: the model's classes {}; {}", label,
                       shifted == label ? "" : fmt::format(" ({} after label_offset)", shifted),
                       classes ? fmt::format("are 0 to {}", *classes - 1) : "start at 0",
                       range_hint(label, classes, options)));
}

std::vector<int64_t> label_classes(const MetricInput& batch, const ClassLayout& layout,
                                   const MetricOptions& options) {
  Shape positions = batch.labels.shape();
  const std::vector<double> labels = layout.one_hot_labels
                                         ? decode_one_hot(batch, layout, positions)
                                         : batch.labels.to_vector<double>();
  const Counted counted(batch, positions);
  const std::optional<int64_t> class_count = layout.classes();
  std::vector<int64_t> classes(labels.size(), kNoClass);
  for (int64_t position = 0; position < std::ssize(labels); ++position) {
    if (!counted[position]) continue;
    const int64_t row = position * batch.samples / std::ssize(labels);
    classes[position] = class_of_label(labels[position], row, class_count, options);
  }
  return classes;
}

void require_label_count(const MetricInput& batch, const ClassLayout& layout, size_t labels) {
  if (element_count(layout.positions) == static_cast<int64_t>(labels)) return;
  throw InputError(
      "labels of shape {} do not fit output '{}' of shape {}, which needs labels of shape {}; name "
      "the right ones with the metric's `output` and `labels`",
      to_string(batch.labels.shape()), batch.output().name, to_string(batch.output().value.shape()),
      to_string(layout.positions));
}

std::vector<Reading> readings(const ClassLayout& layout, const Tensor& output) {
  const Tensor scores = layout.scores(output);
  if (layout.columns > 1) return {{"", scores}};
  const auto against = [&](double threshold) {
    return row_major(concatenate({full(scores.shape(), threshold, DType::kFloat32), scores}, 1));
  };
  return {{"", against(0)}, {kAsProbability, against(0.5)}};
}

void note_range(const ClassLayout& layout, const Tensor& output, MetricState& state) {
  if (layout.columns > 1) return;
  // A quantized probability may overshoot by a rounding step.
  constexpr float kSlack = 0.01F;
  const Tensor scores = dense_floats(output);
  const int64_t outside = std::ranges::count_if(
      scores.values<float>(), [](float score) { return score < -kSlack || score > 1 + kSlack; });
  state.counts[kValuesOutside] += outside;
  state.counts[kValuesInside] += scores.size() - outside;
}

std::string chosen_reading(const MetricState& state) {
  return state.count(kValuesInside) > 0 && state.count(kValuesOutside) == 0 ? kAsProbability : "";
}

std::span<const float> row_of(const Tensor& matrix, size_t row) {
  const auto columns = static_cast<size_t>(matrix.shape()[1]);
  return {static_cast<const float*>(matrix.address()) + row * columns, columns};
}

}  // namespace wring
