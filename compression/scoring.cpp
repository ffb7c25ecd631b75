#include "compression/scoring.h"

#include <algorithm>
#include <cmath>

namespace wring {
namespace {

// Beyond it, the reference is run again beside each candidate, so that memory stays flat.
constexpr int64_t kMostKeptBytes = int64_t{64} << 20;

}  // namespace

Scoring::Scoring(const Model& reference, const StepContext& context)
    : reference_(reference),
      data_(*context.scoring),
      metrics_{context.scoring_metric, {.name = "sqnr"}},
      reference_outputs_(context.worker.predict({&reference}, data_, kMostKeptBytes)) {
  const auto is_float = [&](const std::string& output) {
    return is_floating(reference.types.at(output).dtype);
  };
  if (std::ranges::none_of(reference.graph.outputs, is_float)) metrics_.pop_back();
}

Verdict Scoring::judge(const Model& candidate, Worker& worker, Margins margins) const {
  const Candidate reference{.model = &reference_,
                            .predictions = reference_outputs_ ? &*reference_outputs_ : nullptr};
  const std::vector<Scores> scores =
      worker.evaluate(reference, {&candidate}, &data_, metrics_, margins);
  const auto worst_if_nan = [](double value) { return std::isnan(value) ? INFINITY : value; };
  const Scores& chosen = scores.front();
  const double noise = std::pow(10, -scores.back().compressed / 10);
  // `sqnr` has no finite baseline, so its drop is the noise itself.
  const double drop = metric().name == "sqnr"
                          ? std::pow(10, -chosen.compressed / 10)
                          : metric_traits(metric()).drop(chosen.baseline, chosen.compressed);
  return {chosen.compressed, worst_if_nan(drop), worst_if_nan(has_sqnr() ? noise : drop),
          chosen.margin};
}

double decibels(double noise) { return -10 * std::log10(noise); }

}  // namespace wring
