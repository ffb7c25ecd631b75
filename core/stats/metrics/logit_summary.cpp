#include "core/stats/metrics/logit_summary.h"

#include <algorithm>
#include <cmath>

#include "core/stats/metrics/classes.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Few enough that their exponentials stay in the cache.
constexpr int64_t kLogitsAtOnce = int64_t{1} << 15U;
// In the place of minus infinity, whose product with a probability of zero is no number.
constexpr double kLeastShiftedLogit = -1e30;

// The softmax of some rows, before its division.
struct Exponentials {
  explicit Exponentials(const Tensor& logits) {
    const Tensor rows = dense_floats(logits);
    const Tensor peak = reduce(ReduceOp::kMax, rows, {1});
    shifted = map(MapOp::kClamp, rows - peak, MapScalars{kLeastShiftedLogit, 0});
    values = map(MapOp::kExp, shifted);
    sums = reduce(ReduceOp::kSum, values, {1}).to_vector<double>();
    peaks = peak.to_vector<float>();
    for (size_t row = 0; row < peaks.size(); ++row) {
      const std::span<const float> scores = row_of(rows, row);
      const auto first = std::ranges::find(scores, peaks[row]);
      best.push_back(first == scores.end() ? kNoClass : first - scores.begin());
    }
  }

  Tensor shifted;  // so that each row's greatest is 0
  Tensor values;
  std::vector<double> sums;
  std::vector<float> peaks;
  std::vector<int64_t> best;  // kNoClass if the row has a NaN
};

// `gaps` are the sums of the reference's exponentials times the differences of the shifted logits.
void append_summaries(const Exponentials& own, const Exponentials& reference,
                      const std::vector<double>& gaps, std::vector<double>& summaries) {
  for (size_t row = 0; row < gaps.size(); ++row) {
    const double total = reference.sums[row];
    double divergence = gaps[row] / total + std::log(own.sums[row] / total);
    if (std::isnan(divergence) && !std::isnan(total)) divergence = HUGE_VAL;
    if (divergence < 0) divergence = 0;  // by rounding
    const bool agrees = own.best[row] != kNoClass && own.best[row] == reference.best[row];
    summaries.insert(summaries.end(),
                     {own.peaks[row] + std::log(own.sums[row]), divergence, agrees ? 1.0 : 0.0});
  }
}

}  // namespace

LogitSummaries summarize_logits(const Tensor& value, const Tensor& reference) {
  const int64_t classes = value.dim(-1);
  const Tensor own_rows = reshape(value, {value.size() / classes, classes});
  const Tensor reference_rows = reshape(reference, own_rows.shape());
  const bool is_same = value.address() == reference.address();
  const int64_t step = std::max<int64_t>(1, kLogitsAtOnce / classes);
  std::vector<double> of_value;
  std::vector<double> of_reference;
  for (int64_t start = 0; start < own_rows.dim(0); start += step) {
    const int64_t count = std::min(step, own_rows.dim(0) - start);
    const Exponentials expected(slice(reference_rows, 0, start, count));
    append_summaries(expected, expected, std::vector<double>(count), of_reference);
    if (is_same) continue;
    const Exponentials own(slice(own_rows, 0, start, count));
    const Tensor gaps =
        reduce(ReduceOp::kSum, (expected.shifted - own.shifted) * expected.values, {1});
    append_summaries(own, expected, gaps.to_vector<double>(), of_value);
  }
  Shape shape = value.shape();
  shape.back() = kSummaryColumns;
  return {Tensor::of(shape, is_same ? of_reference : of_value), Tensor::of(shape, of_reference)};
}

bool has_logits_for_each_token(const Tensor& output) {
  return output.rank() == 3 && is_floating(output.dtype()) && output.dim(2) > 1;
}

std::vector<double> summary_column(const Tensor& summary, SummaryColumn column) {
  return slice(summary, summary.rank() - 1, column, 1).to_vector<double>();
}

}  // namespace wring
