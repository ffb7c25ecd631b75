#include "compression/quantize/weight_range.h"

#include <algorithm>

#include "compression/quantize/quantize_settings.h"
#include "compression/scoring.h"

namespace wring {
namespace {

constexpr const char* kFullRangeTable = "full_weight_range";
constexpr double kMultiplyAddsOfSmallModel = 1e8;

}  // namespace

std::optional<OutcomeTable> try_full_weight_range(const Calibration& calibration,
                                                  QuantizeOptions options, const Fidelity& check,
                                                  double noise) {
  const StepContext& context = calibration.context();
  const bool is_worth_it =
      context.has_eval || calibration.samples().multiply_adds() <= kMultiplyAddsOfSmallModel;
  if (context.target.with_vnni.empty() || !is_worth_it ||
      methods_in(options) != std::set{RoundingMethod::kNearest}) {
    return std::nullopt;
  }
  options.full_weight_range = true;
  const double with_full_range =
      check.measure(calibration.finish_together(options).model, context.worker).noise();
  return OutcomeTable{kFullRangeTable, {"noise", "with_full_range"}, {{noise, with_full_range}}};
}

std::optional<double> gain_from_full_weight_range(const StepOutcome& outcome, double final_noise) {
  const auto table = std::ranges::find(outcome.tables, kFullRangeTable, &OutcomeTable::name);
  if (table == outcome.tables.end()) return std::nullopt;
  const double noise = std::get<double>(table->rows.front().front());
  const double saved = noise - std::get<double>(table->rows.front().back());
  return noise > 0 ? decibels(1 - saved / std::max(noise, final_noise)) : 0;
}

}  // namespace wring
