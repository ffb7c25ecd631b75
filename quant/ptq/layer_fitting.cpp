#include "quant/ptq/layer_fitting.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/calibrate/rounding_noise.h"
#include "quant/formats/weights.h"
#include "quant/round/bias_correction.h"

namespace wring {
namespace {

int64_t scale_count(const Layer& layer, const NumberFormat& format) {
  const std::optional<int64_t> axis = scale_axis(layer, format);
  return axis ? layer.weight.dim(*axis) : 1;
}

Quantizer given_weights(const GivenScale& given, const Layer& layer, const NumberFormat& format) {
  if (given.zero_point.value_or(0) != 0) {
    throw InputError("{}: weights are symmetric, so the zero point must be 0", given.tensor.where);
  }
  if (given.range) {
    const double scale = given.range->magnitude() / static_cast<double>(format.codes.highest);
    return weight_quantizer({std::max(static_cast<float>(scale), kSmallestScale)}, layer, format);
  }
  const int64_t channels = scale_count(layer, format);
  if (given.scales.size() != 1 && std::ssize(given.scales) != channels) {
    throw InputError("{}: {} scales were given; give one, or one for each of its {} channels",
                     given.tensor.where, given.scales.size(), channels);
  }
  return weight_quantizer(given.scales, layer, format);
}

std::vector<const PlacedNode*> layers_in(const Placement& placement) {
  std::vector<const PlacedNode*> layers;
  for (const PlacedNode& placed : placement.nodes) {
    if (placed.layer) layers.push_back(&placed);
  }
  return layers;
}

Quantizer sketch_weights(const PlacedNode& placed, const PlacementInput& input) {
  const Layer& layer = *placed.layer;
  const NumberFormat format = weight_format(placed, input);
  for (const GivenScale& given : input.options.scales) {
    if (given.tensor.text != layer.weight_name()) continue;
    Quantizer quantizer = given_weights(given, layer, format);
    quantizer.ranging = Ranging::kFixed;
    return quantizer;
  }
  return weight_quantizer(std::vector<float>(scale_count(layer, format), 1), layer, format);
}

// Layers that read one weight in one format get one quantizer: the first's.
void share_weights(const Placement& placement, const PlacementInput& input, Decisions& decisions) {
  std::map<std::tuple<std::string, int64_t, NumberFormat::Key>, Quantizer> firsts;
  for (const PlacedNode* placed : layers_in(placement)) {
    Quantizer& own = decisions.weights.at(placed->node->name);
    const NumberFormat::Key format = weight_format(*placed, input).key();
    own = firsts.try_emplace({placed->layer->weight_name(), own.axis, format}, own).first->second;
  }
}

// Undefined unless the layer has a bias that is worth correcting.
Tensor corrected_bias(const PlacedNode& placed, const Quantizer& weights,
                      const Placement& placement, const PlacementInput& input,
                      const Observations& seen) {
  const Node& node = *placed.node;
  const auto correction = BiasCorrection::find(*placed.layer, input.index);
  if (!input.options.bias_correction || !correction) return {};
  const TensorStats* data = seen.by_channel(node.inputs[0], *placed.layer->data_axis());
  if (data == nullptr) return {};
  // An Add that runs in integers rounds its constant by more than the correction.
  const Node& reader = correction->reader();
  const auto addend = placement.tensors.find(reader.input(correction->reader_input()));
  if (addend != placement.tensors.end() && addend->second.readers.contains(reader.name)) return {};
  return correction->correct(weights, *data);
}

}  // namespace

void sketch_layers(const Placement& placement, const PlacementInput& input, Decisions& decisions) {
  for (const PlacedNode* placed : layers_in(placement)) {
    decisions.weights[placed->node->name] = sketch_weights(*placed, input);
  }
  share_weights(placement, input, decisions);
}

NoiseByLayer fit_layers(const Placement& placement, const PlacementInput& input,
                        const Observations& seen, const Divide& divide, Decisions& decisions) {
  enum Part : uint8_t { kScale, kBias, kNoise };
  sketch_layers(placement, input, decisions);
  const std::vector<const PlacedNode*> layers = layers_in(placement);
  const std::vector<Tensors> fits = divide("fitting weights", std::ssize(layers), [&](int64_t at) {
    const PlacedNode& placed = *layers[at];
    Quantizer weights = decisions.weights.at(placed.node->name);
    if (weights.ranging != Ranging::kFixed) {
      weights = fit_weights(*placed.layer, weight_format(placed, input));
    }
    const std::optional<double> noise = weight_noise(placed.layer->weight, weights);
    return Tensors{weights.scale, corrected_bias(placed, weights, placement, input, seen),
                   noise ? Tensor::scalar(*noise) : Tensor()};
  });

  NoiseByLayer noise;
  for (size_t at = 0; at < layers.size(); ++at) {
    const Node& node = *layers[at]->node;
    const Tensors& fit = fits[at];
    decisions.weights.at(node.name).scale = fit[kScale];
    noise[node.name] =
        fit[kNoise].defined() ? std::optional(fit[kNoise].item<double>()) : std::nullopt;
    if (!fit[kBias].defined()) continue;
    const auto correction = BiasCorrection::find(*layers[at]->layer, input.index);
    const Tensor* old =
        input.index.constant(correction->reader().input(correction->reader_input()));
    decisions.bias_changes[node.name] =
        old != nullptr ? fit[kBias] - reshape(*old, {-1}) : fit[kBias];
    decisions.biases[correction->reader().name] = {correction->reader_input(), fit[kBias]};
  }
  share_weights(placement, input, decisions);
  return noise;
}

}  // namespace wring
