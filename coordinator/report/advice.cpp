#include "coordinator/report/advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "compression/quantize/weight_range.h"
#include "coordinator/report/runtime_text.h"
#include "coordinator/runtime/processor.h"
#include "core/base/text.h"
#include "quant/target.h"

namespace wring {
namespace {

std::vector<std::string> describe_diagnosis(const Diagnosis& diagnosis) {
  std::vector<std::string> layers;
  layers.reserve(diagnosis.worst_layers.size());
  for (const auto& [name, harm] : diagnosis.worst_layers) {
    layers.push_back(fmt::format("{} ({})", name, harm));
  }
  std::vector<std::string> lines;
  if (!layers.empty()) lines.push_back(fmt::format("The worst layers: {}.", join(layers)));
  for (const std::string& remedy : diagnosis.remedies) {
    lines.push_back(fmt::format("To try in {}.", remedy));
  }
  return lines;
}

bool has_step(const Report& report, const char* kind) {
  return std::ranges::count(report.steps, kind, &StepRecord::kind) > 0;
}

std::string advise_on_speed(const Report& report) {
  const char* remedy = "`prune` removes work, and `quantize` does it in integers";
  if (has_step(report, "quantize")) {
    const bool has_floats =
        2 * count_integer_layers(report.runtime) < std::ssize(report.runtime.layers);
    remedy = has_floats ? "most layers ran in floats; report.html lists them, and says why"
                        : "converting to integers and back costs more than these layers save; try "
                          "`full: true` in `quantize`, or `prune`";
  } else if (has_step(report, "quantize_weights")) {
    remedy = "weights alone speed up only large matrix products on few rows; try `quantize`";
  } else if (has_step(report, "prune")) {
    remedy = "kernels are fastest on round numbers of channels; try `align: 16` in `prune`";
  }
  return fmt::format("The result is slower than the original. For speed: {}.", remedy);
}

// Empty if there is none to speak of.
std::string describe_vnni_gain(const Report& report, const StepOutcome& outcome) {
  constexpr double kLeastGain = 0.5;  // dB
  const std::optional<double> sqnr = whole_sqnr(report);
  const std::optional<double> gain =
      gain_from_full_weight_range(outcome, sqnr ? std::pow(10, -*sqnr / 10) : 0);
  if (!gain) return "give 8-bit weights twice as many levels, at the same speed";
  if (*gain < kLeastGain) return "";
  const bool is_repaired = std::ranges::count(outcome.tables, "raised", &OutcomeTable::name) > 0;
  return fmt::format(
      "gain about {:.1f} dB{}", *gain,
      is_repaired ? " before repair, and so need less of that" : ", at the same speed");
}

// Empty unless the other target `gains`, or does not, as asked.
std::string describe_vnni(const Report& report, bool gains) {
  const std::string& better = find_target(report.target).with_vnni;
  const auto step = std::ranges::find(report.steps, "quantize", &StepRecord::kind);
  if (better.empty() || !has_vnni() || step == report.steps.end()) return "";
  const std::string gain = describe_vnni_gain(report, step->outcome);
  if (gains == gain.empty()) return "";
  return fmt::format("This CPU has VNNI. On such CPUs alone, `target: {}` would {}.", better,
                     gains ? gain : "gain nothing for this model");
}

}  // namespace

std::vector<std::string> advise_on_result(const Report& report) {
  std::vector<std::string> lines;
  if (report.diagnosis) lines = describe_diagnosis(*report.diagnosis);
  const std::optional<SimulationCheck>& check = report.runtime.check;
  const auto lacks_effects = [](const StepRecord& step) {
    return step.kind == "quantize_weights" && step.outcome.output_noise.empty();
  };
  if (check && check->has_gap && check->measured_db < check->simulated_db &&
      describe_divergences(report).empty() && std::ranges::any_of(report.steps, lacks_effects)) {
    lines.emplace_back(
        "The runtime rounds the inputs of quantized matrix products. With `calibration` under "
        "`data`, "
        "quantize_weights finds the layers that this harms, and spares them.");
  }
  if (is_slower(report.runtime)) lines.push_back(advise_on_speed(report));
  if (std::string hint = describe_vnni(report, /*gains=*/true); !hint.empty()) {
    lines.push_back(std::move(hint));
  }
  return lines;
}

std::string describe_idle_vnni(const Report& report) {
  return describe_vnni(report, /*gains=*/false);
}

std::string advise_on_evidence(const Report& report) {
  if (!report.has_result() || exit_status(report) != ExitStatus::kDone) return "";
  if (report.measured_on != "eval") {
    return "Before you ship it, add `eval` under `data`: samples that no step has seen.";
  }
  if (!report.eval_shared_with.empty()) {
    return "Before you ship it, give `eval` samples that no step has seen.";
  }
  if (std::ranges::any_of(report.metrics, &MetricResult::gate_is_in_interval)) {
    return "Before you ship it, give `eval` more samples.";
  }
  const auto has_own_gate = [](const MetricResult& result) {
    return result.passed && !result.entry.has_default_gate;
  };
  if (std::ranges::any_of(report.metrics, has_own_gate)) return "";
  return "Before you ship it, say what loss you accept, with `max_drop`, `at_least` or `at_most` "
         "under `evaluate`. The default gate catches only a ruined model.";
}

}  // namespace wring
