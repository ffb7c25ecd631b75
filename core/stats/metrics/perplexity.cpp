#include <cmath>

#include "core/stats/metrics/classes.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr const char* kLoss = "loss";
constexpr const char* kTokens = "tokens";

// log(sum(exp(row))) for each row of `logits`.
std::vector<double> log_sum_exp(const Tensor& logits) {
  // Few enough rows at a time that the exponentials stay in the cache.
  const int64_t step = std::max<int64_t>(1, (int64_t{1} << 16) / logits.dim(1));
  std::vector<double> result;
  for (int64_t start = 0; start < logits.dim(0); start += step) {
    const Tensor rows = slice(logits, 0, start, std::min(step, logits.dim(0) - start));
    const Tensor peak = reduce(ReduceOp::kMax, rows, {1});
    const auto peaks = peak.to_vector<double>();
    const auto sums =
        reduce(ReduceOp::kSum, map(MapOp::kExp, rows - peak), {1}).to_vector<double>();
    for (size_t row = 0; row < sums.size(); ++row) {
      result.push_back(peaks[row] + std::log(sums[row]));
    }
  }
  return result;
}

// The logits at each position predict the label at the next. Neither may be padding.
class Perplexity final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const ClassLayout layout = token_layout(batch);
    const std::vector<int64_t> labels = label_classes(batch, layout, options());
    const Counted counted(batch, layout.positions);
    const Tensor logits = layout.scores(batch.output().value);
    const std::vector<double> normalizers = log_sum_exp(logits);
    const auto length = static_cast<size_t>(layout.positions[1]);
    ExactSum& loss = state.sums[kLoss];
    int64_t& tokens = state.counts[kTokens];
    for (size_t next = 1; next < labels.size(); ++next) {
      if (next % length == 0 || labels[next] == kNoClass || !counted[next - 1]) continue;
      loss.add(normalizers[next - 1] - row_of(logits, next - 1)[labels[next]]);
      ++tokens;
    }
  }

  double result(const MetricState& state) const override {
    if (std::isnan(state.sum(kLoss))) return HUGE_VAL;  // a token had no finite likelihood
    return std::exp(average(state.sum(kLoss), state.count(kTokens)));
  }

  void check_labels(const MetricInput& example, const MetricInput& batch,
                    MetricState& /*seen*/) const override {
    label_classes(batch, token_layout(example), options());
  }

 private:
  static ClassLayout token_layout(const MetricInput& batch) {
    const Tensor& logits = batch.output().value;
    if (logits.rank() != 3 || !is_floating(logits.dtype()) || logits.dim(2) < 2 ||
        batch.labels.shape() != Shape{logits.dim(0), logits.dim(1)}) {
      throw InputError(
          "needs logits [batch, tokens, vocabulary] and labels [batch, tokens], but output '{}' is "
          "{} {} and the labels are {}; name the right ones with the metric's `output` and "
          "`labels`",
          batch.output().name, name_of(logits.dtype()), to_string(logits.shape()),
          to_string(batch.labels.shape()));
    }
    return {.positions = batch.labels.shape(), .axis = 2, .columns = logits.dim(2)};
  }
};

}  // namespace

std::unique_ptr<Metric> make_perplexity(const MetricOptions& options) {
  return std::make_unique<Perplexity>(options);
}

}  // namespace wring
