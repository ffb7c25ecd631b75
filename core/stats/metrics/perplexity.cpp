#include <cmath>

#include "core/stats/metrics/classes.h"
#include "core/stats/metrics/logit_summary.h"

namespace wring {
namespace {

constexpr const char* kLoss = "loss";
constexpr const char* kTokens = "tokens";

// The logits at each position predict the label at the next. Neither may be padding.
class Perplexity final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    const ClassLayout layout = token_layout(batch);
    const std::vector<int64_t> labels = label_classes(batch, layout, options());
    const Counted counted(batch, layout.positions);
    const Tensor logits = layout.scores(batch.output().value);
    const Tensor& known = batch.output().summary;
    const std::vector<double> normalizers = summary_column(
        known.defined() ? known : summarize_logits(logits, logits).of_value, kNormalizer);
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
    if (!has_logits_for_each_token(logits) ||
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
