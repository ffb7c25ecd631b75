#include "compression/quantize/input_rounding.h"

#include <algorithm>
#include <numeric>

#include "compression/effect/gradient_passes.h"
#include "compression/quantize/layer_effects.h"
#include "compression/scoring.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/runtime/cost.h"
#include "quant/layer.h"
#include "quant/round/small_inputs.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

// Rounding the inputs may cost 1 dB, or more while 35 dB are left.
constexpr double kNoiseGrowth = 1.26;
constexpr double kHarmlessNoise = 3.2e-4;
// A pass back holds several float copies of every weight.
constexpr int64_t kMostParametersMeasured = 100'000'000;

// Of the layers as they are in `model`.
struct WeightOnlySites {
  std::vector<RoundingSite> weights;
  std::vector<RoundingSite> inputs;  // that the runtime would round
};

WeightOnlySites find_weight_only_sites(const Model& model, const WeightOnlyPlan& plan,
                                       const Target& target) {
  std::set<std::string> layers;
  for (const WeightOnlyLayer& layer : plan.layers) layers.insert(layer.node.name);
  const GraphIndex index(model.graph);
  WeightOnlySites sites;
  for_each_node(model.graph, [&](const Node& node) {
    if (!layers.contains(node.name)) return;
    const Quantizer quantizer = find_quantizer(index, node.inputs[1]).value();
    sites.weights.push_back({.readers = {node.name},
                             .has_channels_first = node.op == "Conv",
                             .quantizers = {{1, quantizer}}});
    if (!target.rounds_inputs_of_fused_products || !is_fusable_product(node) ||
        format_of(quantizer).is_small_float()) {
      return;
    }
    sites.inputs.push_back(
        {.tensor = node.inputs[0],
         .readers = {node.name},
         .runtime_block = quantizer.block != 0 ? quantizer.block : kUsualFusedBlock});
  });
  return sites;
}

// The fewest of the first `inputs` that must be spared. Most models need none, or very few.
size_t count_to_spare(const Model& model, const std::vector<RoundingSite>& inputs,
                      double weights_noise, const Fidelity& fidelity, Worker& worker) {
  const auto is_enough = [&](size_t count) {
    const std::vector rounded(inputs.begin() + static_cast<ptrdiff_t>(count), inputs.end());
    const double noise = fidelity.measure(with_sites(model, rounded), worker).noise();
    log_debug(fmt::format("with {} inputs rounded: {:.1f} dB", rounded.size(), decibels(noise)));
    return noise <= std::max(kNoiseGrowth * weights_noise, kHarmlessNoise);
  };
  size_t least = 0;
  size_t most = inputs.size();
  while (least < most) {
    const size_t count = std::min(2 * least, least + (most - least) / 2);
    if (is_enough(count)) {
      most = count;
    } else {
      least = count + 1;
    }
  }
  return most;
}

// Absent if nothing can be measured.
std::optional<std::set<std::string>> find_harmed_layers(const Model& floats, const Model& model,
                                                        const WeightOnlySites& sites,
                                                        const StepContext& context,
                                                        StepOutcome& outcome) {
  if (context.calibration == nullptr || is_language_model(floats) ||
      count_parameters(floats) > kMostParametersMeasured) {
    return std::nullopt;
  }
  const std::vector<JudgedTensor> judged = find_judged_tensors(floats);
  if (judged.empty()) return std::nullopt;
  const ProbeSamples samples(floats, *context.calibration, context.takes_any_rows);
  const Fidelity fidelity(floats, judged, samples.first_look());
  const Departure of_weights = fidelity.measure(model, context.worker);

  std::vector<RoundingSite> all = sites.weights;
  all.insert(all.end(), sites.inputs.begin(), sites.inputs.end());
  std::vector<SiteEffect> effects = measure_effects(
      floats, all, judged, equal_importance(of_weights), samples, EffectLook::kBrief, context);
  std::vector<size_t> order(sites.inputs.size());
  std::iota(order.begin(), order.end(), sites.weights.size());
  std::ranges::stable_sort(order, std::greater(), [&](size_t at) { return effects[at].noise; });
  std::vector<RoundingSite> inputs;
  inputs.reserve(order.size());
  for (const size_t at : order) inputs.push_back(all[at]);

  order.resize(count_to_spare(model, inputs, of_weights.noise(), fidelity, context.worker));
  std::ranges::sort(order, std::greater());
  std::set<std::string> harmed;
  for (const size_t at : order) {
    harmed.insert(*all[at].readers.begin());
    all.erase(all.begin() + static_cast<ptrdiff_t>(at));
    effects.erase(effects.begin() + static_cast<ptrdiff_t>(at));
  }
  record_effects(all, effects, {}, outcome);
  return harmed;
}

}  // namespace

void spare_sensitive_inputs(const Model& floats, Model& model, const WeightOnlyPlan& plan,
                            const StepContext& context, StepOutcome& outcome) {
  const WeightOnlySites sites = find_weight_only_sites(model, plan, context.target);
  std::optional<std::set<std::string>> spared =
      find_harmed_layers(floats, model, sites, context, outcome);
  const char* reason = "rounding that would harm the outputs";
  if (!spared) {
    reason = "its small values may matter beside its large ones";
    spared.emplace();
    std::set<std::string> rounded;
    for (const RoundingSite& site : sites.inputs) rounded.insert(*site.readers.begin());
    const GraphIndex index(floats.graph);
    for (const WeightOnlyLayer& layer : plan.layers) {
      if (rounded.contains(layer.node.name) && may_need_small_inputs(layer, index)) {
        spared->insert(layer.node.name);
      }
    }
  }
  if (spared->empty()) return;
  keep_unfused(model, *spared);
  for (LayerOutcome& layer : outcome.layers) {
    if (!spared->contains(layer.name)) continue;
    layer.detail += fmt::format("; its input stays float, since {}", reason);
  }
  outcome.summary = fmt::format("compressed {} of {}; the runtime keeps the input float in {} ({})",
                                plan.layers.size(), count_of(std::ssize(outcome.layers), "layer"),
                                spared->size(), join({spared->begin(), spared->end()}, 3));
}

}  // namespace wring
