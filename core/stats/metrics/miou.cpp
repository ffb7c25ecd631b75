#include <algorithm>
#include <cmath>

#include "core/stats/metrics/classes.h"

namespace wring {
namespace {

constexpr const char* kLabelled = "labelled";
constexpr const char* kPredicted = "predicted";
constexpr const char* kBoth = "both";

// The best class of each row, or kNoClass where it is tied or a score is NaN.
std::vector<int64_t> best_classes(const Tensor& scores) {
  std::vector<int64_t> classes(scores.dim(0));
  for (size_t position = 0; position < classes.size(); ++position) {
    const std::span<const float> row = row_of(scores, position);
    const auto best = std::ranges::max_element(row);
    const auto rivals = std::ranges::count_if(row, [&](float score) { return !(score < *best); });
    classes[position] = rivals == 1 && !std::isnan(*best) ? best - row.begin() : kNoClass;
  }
  return classes;
}

// For each label, the position of its prediction: the nearest, if the predictions are a smaller
// map.
std::vector<int64_t> prediction_of_each_label(const MetricInput& batch, const ClassLayout& layout,
                                              size_t labels) {
  std::vector<int64_t> sources(labels);
  const Shape& from = layout.positions;
  const Shape& to = batch.labels.shape();
  const auto is_map = [&](const Shape& shape) {
    return shape.size() >= 3 &&
           element_count(shape) == batch.samples * shape.end()[-2] * shape.back();
  };
  if (layout.one_hot_labels || !is_map(from) || !is_map(to) || element_count(from) == 0 ||
      from.end()[-2] > to.end()[-2] || from.back() > to.back()) {
    require_label_count(batch, layout, labels);
    std::ranges::generate(sources, [next = int64_t{0}]() mutable { return next++; });
    return sources;
  }
  const auto nearest = [&](int64_t index, int axis) {
    return (2 * index + 1) * from.end()[axis] / (2 * to.end()[axis]);
  };
  auto source = sources.begin();
  for (int64_t sample = 0; sample < batch.samples; ++sample) {
    for (int64_t y = 0; y < to.end()[-2]; ++y) {
      const int64_t line = (sample * from.end()[-2] + nearest(y, -2)) * from.back();
      for (int64_t x = 0; x < to.back(); ++x) *source++ = line + nearest(x, -1);
    }
  }
  return sources;
}

// Intersection over union, pooled over the data set, and averaged over the classes that are
// labelled or predicted anywhere.
class MeanIou final : public ClassMetric {
 public:
  using ClassMetric::ClassMetric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const ClassLayout layout = ClassLayout::of(batch);
    const Tensor& output = batch.output().value;
    const std::vector<int64_t> labels = label_classes(batch, layout, options());
    const std::vector<int64_t> sources = prediction_of_each_label(batch, layout, labels.size());
    if (layout.decided) return tally("", output.to_vector<int64_t>(), sources, labels, state);

    note_range(layout, output, state);
    for (const Reading& reading : readings(layout, output)) {
      tally(reading.name, best_classes(reading.scores), sources, labels, state);
    }
  }

  double result(const MetricState& state) const override {
    const std::string reading = chosen_reading(state);
    std::map<int64_t, int64_t> intersections = state.tally(reading + kBoth);
    std::map<int64_t, int64_t> appearances = state.tally(reading + kLabelled);
    for (const auto& [index, count] : state.tally(reading + kPredicted)) {
      if (index != kNoClass) appearances[index] += count;
    }
    double total = 0;
    for (const auto& [index, count] : appearances) {
      total += average(static_cast<double>(intersections[index]), count - intersections[index]);
    }
    return average(total, std::ssize(appearances));
  }

 private:
  static void tally(const std::string& reading, const std::vector<int64_t>& predictions,
                    const std::vector<int64_t>& sources, const std::vector<int64_t>& labels,
                    MetricState& state) {
    auto& labelled = state.tallies[reading + kLabelled];
    auto& predicted = state.tallies[reading + kPredicted];
    auto& both = state.tallies[reading + kBoth];
    // Neighbouring pixels are mostly alike, so they are counted a run at a time.
    for (size_t start = 0, end = 0; start < labels.size(); start = end) {
      const int64_t label = labels[start];
      const int64_t prediction = predictions[sources[start]];
      while (end < labels.size() && labels[end] == label &&
             predictions[sources[end]] == prediction) {
        ++end;
      }
      if (label == kNoClass) continue;
      const auto run = static_cast<int64_t>(end - start);
      labelled[label] += run;
      predicted[prediction] += run;
      if (prediction == label) both[label] += run;
    }
  }
};

}  // namespace

std::unique_ptr<Metric> make_miou(const MetricOptions& options) {
  return std::make_unique<MeanIou>(options);
}

}  // namespace wring
