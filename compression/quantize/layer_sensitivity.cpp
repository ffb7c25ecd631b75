#include "compression/quantize/layer_sensitivity.h"

#include <algorithm>
#include <cmath>

#include "core/data/subset.h"
#include "quant/calibrate/layer_error.h"

namespace wring {
namespace {

StepContext scoring_on(StepContext context, const Dataset& samples) {
  context.scoring = &samples;
  return context;
}

bool is_quantized_in(const QuantizedModel& result, const std::string& layer) {
  return std::ranges::any_of(result.layers, [&](const LayerOutcome& outcome) {
    return outcome.compressed && outcome.name == layer;
  });
}

}  // namespace

SensitivityAnalysis::SensitivityAnalysis(const Model& model, int64_t samples,
                                         const StepContext& context)
    : samples_(spread_subset(*context.scoring, samples)),
      context_(scoring_on(context, *samples_)),
      scoring_(model, context_) {
  for_each_node(model.graph, [&](const Node& node) { nodes_.insert(node.name); });
}

std::vector<LayerSensitivity> SensitivityAnalysis::measure(const Calibration& calibration,
                                                           const QuantizeOptions& options) const {
  QuantizeOptions uncorrected = options;
  uncorrected.bias_correction = false;
  QuantizedModel whole = calibration.finish(uncorrected);
  std::vector<LayerOutcome> layers = std::move(whole.layers);
  // A recipe can name only the nodes that the model came with.
  std::erase_if(layers, [&](const LayerOutcome& layer) {
    return !layer.compressed || !nodes_.contains(layer.name);
  });
  std::set<std::string> names;
  for (const LayerOutcome& layer : layers) names.insert(layer.name);

  Worker& worker = context_.worker;
  const LayerErrorProbe probe(std::move(whole.model), names);
  const std::map<std::string, double> own =
      probe.noise(worker.collect(probe.model(), *samples_, probe.requests()));

  const auto try_alone = [&](int64_t layer, Worker& alone) {
    QuantizeOptions only = options;
    for (const std::string& other : names) {
      if (other != layers[layer].name) only.exclude.push_back({other});
    }
    const QuantizedModel candidate = calibration.finish(only);
    if (!is_quantized_in(candidate, layers[layer].name)) return Tensors();
    return Tensors{Tensor::scalar(scoring_.judge(candidate.model, alone).noise)};
  };
  const std::vector<Tensors> effects =
      worker.map("quantizing each layer alone", std::ssize(layers), try_alone);

  std::vector<LayerSensitivity> result;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (effects[layer].empty()) continue;
    const std::string& name = layers[layer].name;
    result.push_back({name, layers[layer].op,
                      own.contains(name) ? std::optional(own.at(name)) : std::nullopt,
                      effects[layer].front().item<double>()});
  }
  std::ranges::stable_sort(result, std::greater(), &LayerSensitivity::output_noise);
  return result;
}

void record_sensitivity(const std::vector<LayerSensitivity>& layers, StepOutcome& outcome) {
  OutcomeTable table{"sensitivity", {"layer", "op", "own_sqnr_db", "output_sqnr_db"}};
  for (const LayerSensitivity& layer : layers) {
    table.rows.push_back({layer.name, layer.op, decibels(layer.own_noise.value_or(NAN)),
                          decibels(layer.output_noise)});
    outcome.output_noise[layer.name] = layer.output_noise;
  }
  outcome.tables.push_back(std::move(table));
}

}  // namespace wring
