#include "compression/language/serving/serving.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "compression/language/serving/activation_sums.h"
#include "compression/language/serving/language_smoothing.h"
#include "core/files/language/architecture.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

float scale_for(float magnitude, const ActivationRounding& rounding) {
  constexpr float kLeast = 0x1p-24F;
  const float exact = std::max(magnitude / rounding.largest(), kLeast);
  if (!is_small_float(rounding.element)) return storable_factor(FactorType::kEitherHalf, exact);
  // Room for larger values costs a float next to nothing.
  return std::exp2(std::ceil(std::log2(1.25F * exact)));
}

}  // namespace

Serving::Serving(const Model& model, const std::vector<LayerToPack>& layers,
                 const ServingOptions& options)
    : options_(options), was_rounded_(std::ranges::any_of(model.graph.nodes, rounds_activations)) {
  for (const LayerToPack& layer : layers) {
    layers_.push_back(layer.name);
    if (layer.settings.activations == Ranges::kNone) continue;
    const auto rounding = rounding_beside(*layer.settings.format, layer.settings.activations);
    if (!rounding) continue;
    roundings_[layer.name] = *rounding;
    if (layer.role == LayerRole::kExpert) experts_[layer.input] = pattern_of(layer);
    // An 8-bit float has the same precision in a small channel as in a large one.
    if (options.smooth.scope == Smoothing::kLayers ||
        (options.smooth.scope == Smoothing::kProducts && rounding->element != DType::kFloat8)) {
      smoothed_[layer.name] = *rounding;
    }
  }
  // Smoothing rescales the values, so a cache that was calibrated before must be so again.
  if (was_rounded_ && !smoothed_.empty()) {
    const language::LanguageModel read = language::read_graph(model);
    options_.rounds_cache |= read.roundings.contains(cache_names(read.architecture, 0)[0]);
  }
}

int64_t Serving::count_temporary_bytes(const Model& model) const {
  return smoothed_.empty() ? 0 : count_smoothed_bytes(model, smoothed_);
}

bool Serving::needs_text() const {
  return options_.rounds_cache || std::ranges::any_of(roundings_, [](const auto& each) {
           return each.second.needs_calibration();
         });
}

std::string Serving::description() const {
  std::set<std::string> kinds;
  for (const auto& [layer, rounding] : roundings_) kinds.insert(rounding.description());
  std::string text = kinds.empty() ? "" : fmt::format("inputs in {}", fmt::join(kinds, " or "));
  if (options_.rounds_cache) text += kinds.empty() ? "an fp8 cache" : ", and an fp8 cache";
  return text;
}

void Serving::sketch(Model& model) const {
  if (!changes_graph()) return;
  language::LanguageModel read = language::read_graph(model);
  for (const std::string& layer : layers_) read.roundings.erase(layer);
  for (const auto& [layer, rounding] : roundings_) read.roundings[layer] = rounding;
  for (size_t block = 0; options_.rounds_cache && block < read.architecture.blocks.size();
       ++block) {
    for (const std::string& name : cache_names(read.architecture, static_cast<int64_t>(block))) {
      read.roundings[name] = {DType::kFloat8, ActivationRounding::Scaling::kStatic};
    }
  }
  model = build_graph(read);
}

void Serving::apply(Model& model, const Dataset* text, const StepContext& context) const {
  if (text != nullptr && !smoothed_.empty()) {
    smooth_language_model(model, smoothed_, options_.smooth.alpha, *text, context.worker);
  }
  sketch(model);
  if (text != nullptr && needs_text()) calibrate(model, *text, context.worker);
}

// vLLM takes one scale for the same matrix of all of a block's experts.
void Serving::calibrate(Model& model, const Dataset& text, Worker& worker) const {
  std::vector<Node*> nodes;
  std::vector<std::string> tensors;
  for (Node& node : model.graph.nodes) {
    if (!rounds_activations(node) || !activation_rounding_of(node).needs_calibration()) continue;
    nodes.push_back(&node);
    tensors.push_back(node.inputs[0]);
  }
  // A pass only adds, so each batch's greatest magnitude has a place of its own.
  const Shape by_batch{text.batch_count()};
  const auto note = [&](const Batch& batch, size_t /*tensor*/, const Tensor& x) {
    Tensor places = full(by_batch, 0, DType::kFloat32);
    places.mutable_values<float>()[batch.index] =
        reduce(ReduceOp::kAbsMax, x, all_axes(x)).item<float>();
    return places;
  };
  const Tensors peaks = sum_over_activations(
      "calibrating", model, tensors, std::vector(tensors.size(), by_batch), note, text, worker);

  const auto sharers = [&](const std::string& tensor) {
    return experts_.contains(tensor) ? experts_.at(tensor) : tensor;
  };
  std::map<std::string, float> magnitudes;
  for (size_t at = 0; at < tensors.size(); ++at) {
    float& magnitude = magnitudes[sharers(tensors[at])];
    magnitude = std::max(magnitude, reduce(ReduceOp::kMax, peaks[at], {0}).item<float>());
  }
  for (Node* node : nodes) {
    node->attributes["scale"] =
        scale_for(magnitudes.at(sharers(node->inputs[0])), activation_rounding_of(*node));
  }
}

void Serving::add_details(PackingPlan& plan) const {
  for (const LayerToPack& layer : plan.layers) {
    if (!roundings_.contains(layer.name)) continue;
    plan.outcomes[layer.outcome].detail +=
        "; its input in " + roundings_.at(layer.name).description();
  }
}

}  // namespace wring
