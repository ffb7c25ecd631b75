// top1, top5, agreement and auc.
#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "core/stats/metrics/classes.h"
#include "core/stats/metrics/logit_summary.h"

namespace wring {
namespace {

constexpr const char* kTotal = "total";
constexpr const char* kRight = "right";

double share_right(const MetricState& state) {
  return average(static_cast<double>(state.count(chosen_reading(state) + kRight)),
                 state.count(kTotal));
}

double one_answer(const MetricState& state) { return average(1, state.count(kTotal)); }

// Of equal scores the first ranks higher, as in a deployed arg-max: quantized scores often tie. A
// NaN ranks above every class.
bool is_among_best(std::span<const float> scores, int64_t label, int64_t places) {
  const float own = scores[label];
  const auto ahead =
      std::ranges::count_if(scores.first(label), [own](float score) { return !(score < own); }) +
      std::ranges::count_if(scores.subspan(label), [own](float score) { return !(score <= own); });
  return !std::isnan(own) && ahead < places;
}

class TopK final : public ClassMetric {
 public:
  TopK(const MetricOptions& options, int64_t places) : ClassMetric(options), places_(places) {}

  void add(const MetricInput& batch, MetricState& state) const override {
    const ClassLayout layout = ClassLayout::of(batch);
    const std::vector<int64_t> labels = label_classes(batch, layout, options());
    require_label_count(batch, layout, labels.size());
    state.counts[kTotal] += std::ssize(labels) - std::ranges::count(labels, kNoClass);
    if (layout.decided) return add_decided(batch.output(), labels, state);

    note_range(layout, batch.output().value, state);
    for (const Reading& reading : readings(layout, batch.output().value)) {
      int64_t& right = state.counts[reading.name + kRight];
      for (size_t position = 0; position < labels.size(); ++position) {
        right += labels[position] != kNoClass &&
                 is_among_best(row_of(reading.scores, position), labels[position], places_);
      }
    }
  }

  double result(const MetricState& state) const override { return share_right(state); }
  double resolution(const MetricState& state) const override { return one_answer(state); }

 private:
  void add_decided(const MetricOutput& output, const std::vector<int64_t>& labels,
                   MetricState& state) const {
    if (places_ > 1) {
      throw InputError("output '{}' holds one class and no scores; use top1, or another `output`",
                       output.name);
    }
    const std::vector<int64_t> classes = output.value.to_vector<int64_t>();
    int64_t& right = state.counts[kRight];
    for (size_t position = 0; position < labels.size(); ++position) {
      right += labels[position] != kNoClass && classes[position] == labels[position];
    }
  }

  int64_t places_;
};

bool has_nan(std::span<const float> scores) {
  return std::ranges::any_of(scores, [](float score) { return std::isnan(score); });
}

bool agrees(std::span<const float> scores, std::span<const float> reference) {
  return !has_nan(reference) &&
         is_among_best(scores, std::ranges::max_element(reference) - reference.begin(), 1);
}

class Agreement final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const MetricOutput& output = batch.output();
    if (!is_comparable(output, state) || output.value.size() == 0) return;
    const ClassLayout layout = ClassLayout::of(batch);
    const Counted counted(batch, layout.positions);
    const auto count_where = [&](const auto& holds) {
      int64_t count = 0;
      for (int64_t position = element_count(layout.positions); position-- > 0;) {
        count += counted[position] && holds(position);
      }
      return count;
    };
    state.counts[kTotal] += count_where([](int64_t) { return true; });

    if (layout.decided) {
      const auto classes = output.value.to_vector<int64_t>();
      const auto expected = output.reference.to_vector<int64_t>();
      state.counts[kRight] += count_where([&](int64_t at) { return classes[at] == expected[at]; });
      return;
    }
    if (output.summary.defined()) {
      const std::vector<double> same = summary_column(output.summary, kAgrees);
      state.counts[kRight] += count_where([&](int64_t at) { return same[at] != 0; });
      return;
    }
    note_range(layout, output.reference, state);
    const std::vector<Reading> own = readings(layout, output.value);
    const std::vector<Reading> expected = readings(layout, output.reference);
    for (size_t reading = 0; reading < own.size(); ++reading) {
      state.counts[own[reading].name + kRight] += count_where([&](int64_t at) {
        return agrees(row_of(own[reading].scores, at), row_of(expected[reading].scores, at));
      });
    }
  }

  void warn(const MetricState& state) const override {
    warn_of_incomparable(options().name, state);
  }

  double result(const MetricState& state) const override { return share_right(state); }
  double resolution(const MetricState& state) const override { return one_answer(state); }
};

// The chance that a positive sample outscores a negative one, a tie counting half. Its records are
// pairs of a score and a class.
class Auc final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const ClassLayout layout = binary_layout(batch);
    const std::vector<int64_t> labels = label_classes(batch, layout, options());
    require_label_count(batch, layout, labels.size());
    const Tensor scores = layout.scores(batch.output().value);
    std::vector<double>& record = state.records[batch.first_sample];
    for (size_t position = 0; position < labels.size(); ++position) {
      if (labels[position] == kNoClass) continue;
      // The difference of two logits, or of two probabilities, ranks as class 1's probability does.
      const std::span<const float> row = row_of(scores, position);
      double score = row.size() == 1 ? row[0] : static_cast<double>(row[1]) - row[0];
      if (std::isnan(score)) score = labels[position] == 1 ? -HUGE_VAL : HUGE_VAL;
      record.insert(record.end(), {score, static_cast<double>(labels[position])});
    }
  }

  double result(const MetricState& state) const override {
    std::vector<double> negatives;
    std::vector<double> positives;
    for (const auto& [first_sample, record] : state.records) {
      for (size_t at = 0; at < record.size(); at += 2) {
        (record[at + 1] == 0 ? negatives : positives).push_back(record[at]);
      }
    }
    std::ranges::sort(negatives);
    int64_t half_wins = 0;
    for (const double score : positives) {
      const auto tied = std::ranges::equal_range(negatives, score);
      half_wins += 2 * (tied.begin() - negatives.begin()) + std::ssize(tied);
    }
    return average(static_cast<double>(half_wins),
                   2 * std::ssize(positives) * std::ssize(negatives));
  }

  void warn(const MetricState& state) const override {
    if (std::isnan(result(state)))
      log_warning("auc is undefined: the labels must hold both classes");
  }

  void check_labels(const MetricInput& example, const MetricInput& batch,
                    MetricState& seen) const override {
    std::map<int64_t, int64_t>& classes = seen.tallies[kTotal];
    for (const int64_t label : label_classes(batch, binary_layout(example), options()))
      ++classes[label];
  }

  void check_all_labels(const MetricState& seen) const override {
    const std::map<int64_t, int64_t> classes = seen.tally(kTotal);
    if (!classes.empty() && !(classes.contains(0) && classes.contains(1))) {
      throw InputError(
          "metric auc: no label is of class {}; evaluate on data that holds both classes",
          classes.contains(0) ? 1 : 0);
    }
  }

 private:
  static ClassLayout binary_layout(const MetricInput& batch) {
    const Tensor& output = batch.output().value;
    ClassLayout layout = ClassLayout::of(batch);
    // One score for each label, such as each frame's, unless the labels are one-hot pairs.
    if (layout.decided || (layout.columns > 2 && output.shape() == batch.labels.shape())) {
      return {.positions = output.shape()};
    }
    if (layout.columns > 2) {
      throw InputError(
          "output '{}' of shape {} scores {} classes, and auc takes one score or two; use top1, or "
          "another `output`",
          batch.output().name, to_string(output.shape()), layout.columns);
    }
    return layout;
  }
};

}  // namespace

std::unique_ptr<Metric> make_top1(const MetricOptions& options) {
  return std::make_unique<TopK>(options, 1);
}
std::unique_ptr<Metric> make_top5(const MetricOptions& options) {
  return std::make_unique<TopK>(options, 5);
}
std::unique_ptr<Metric> make_agreement(const MetricOptions& options) {
  return std::make_unique<Agreement>(options);
}
std::unique_ptr<Metric> make_auc(const MetricOptions& options) {
  return std::make_unique<Auc>(options);
}

}  // namespace wring
