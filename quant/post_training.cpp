#include "quant/post_training.h"

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/runtime/simplify.h"
#include "core/tensor/device.h"
#include "quant/bias_correction.h"
#include "quant/calibrator.h"
#include "quant/insertion.h"
#include "quant/weights.h"

namespace wring {
namespace {

using Unfit = std::map<std::string, std::string>;

// Masks are written as -1e9 or beyond, and no trained activation comes near.
constexpr float kMaskMagnitude = 1e9F;

Model prepared(Model model) {
  widen_to_float32(model);
  simplify(model);
  copy_captured_operands(model);
  return model;
}

// With dynamic activations a layer's output is float, and nothing between layers is quantized.
Target as_used(Target target, const QuantizeOptions& options) {
  if (options.dynamic) {
    target.fuses_output_quantizer = false;
    target.integer_ops.clear();
  }
  return target;
}

std::map<std::string, Quantizer> dynamic_grids(const Placement& placement) {
  const Quantizer quantizer = as_quantizer({.codes = range_of(DType::kUInt8)}, Ranging::kDynamic);
  std::map<std::string, Quantizer> grids;
  for (const auto& [name, placed] : placement.tensors) grids[name] = quantizer;
  return grids;
}

std::string unfitness(const Histogram& histogram) {
  if (finite_count(histogram) == 0) {
    return histogram.nans + histogram.infinities > 0
               ? "was never finite on the calibration data"
               : "was never computed, or was always empty, on the calibration data";
  }
  return std::max(-histogram.min, histogram.max) >= kMaskMagnitude
             ? "holds values as large as a mask's"
             : "";
}

WeightFormat weight_format(const PlacedNode& placed, const LayerSettings& settings,
                           const Target& target) {
  const WeightedLayer& layer = *placed.layer;
  // A runtime's depthwise kernels serve only one filter a channel.
  const bool is_plain_depthwise =
      layer.is_depthwise && layer.weight.dim(0) == placed.node->integer("group", 1);
  // With signed data the runtime fuses this product, and then fails on a scale for each row.
  const bool is_fused_first_operand = layer.weight_input == 0 && target.quantizes_float_layers &&
                                      target.activation_type == DType::kInt8;
  const bool per_channel =
      settings.per_channel && !is_fused_first_operand &&
      (placed.node->op != "ConvTranspose" || target.conv_transpose_per_channel);
  return {
      .limit = std::min((int64_t{1} << (settings.weight_bits - 1)) - 1,
                        is_plain_depthwise ? target.depthwise_weight_limit : target.weight_limit),
      .axis = per_channel ? layer.channel_axis : std::nullopt,
      .clips = settings.clip_weights};
}

Quantizer given_weights(const GivenScale& given, const Tensor& weight, const WeightFormat& format) {
  if (given.zero_point.value_or(0) != 0) {
    throw InputError("{}: weights are symmetric, so the zero point must be 0", given.tensor.where);
  }
  if (given.range) {
    const double scale = given.range->magnitude() / static_cast<double>(format.limit);
    return weight_quantizer({std::max(static_cast<float>(scale), kSmallestScale)}, format);
  }
  const int64_t channels = format.axis ? weight.dim(*format.axis) : 1;
  if (given.scales.size() != 1 && std::ssize(given.scales) != channels) {
    throw InputError("{}: {} scales were given; give one, or one for each of its {} channels",
                     given.tensor.where, given.scales.size(), channels);
  }
  return weight_quantizer(given.scales, format);
}

// The user's scales, if there are any; otherwise fitted ones, or ones that only hold their place.
Quantizer choose_weights(const std::string& name, const Tensor& weight, const WeightFormat& format,
                         const std::vector<GivenScale>& scales, bool fits) {
  for (const GivenScale& given : scales) {
    if (given.tensor.text != name) continue;
    Quantizer quantizer = given_weights(given, weight, format);
    quantizer.ranging = Ranging::kFixed;
    return quantizer;
  }
  if (fits) return fit_weights(weight, format);
  return weight_quantizer(std::vector<float>(format.axis ? weight.dim(*format.axis) : 1, 1),
                          format);
}

std::string describe(const PlacedNode& placed, const Placement& placement,
                     const Decisions& decisions) {
  const size_t data_input = placed.layer ? placed.layer->data_input : 0;
  const std::string& data = placed.node->inputs[data_input];
  const int bits = placement.tensors.at(data).settings.activation_bits;
  if (!placed.layer) return fmt::format("{}-bit activations", bits);
  const Quantizer& weights = decisions.weights.at(placed.node->name);
  const bool is_dynamic = decisions.activations.at(data).ranging == Ranging::kDynamic;
  return fmt::format("{}-bit {}activations; weights within ±{}, per {}", bits,
                     is_dynamic ? "dynamic " : "", weights.codes.highest,
                     weights.scale.rank() == 0 ? "tensor" : "channel");
}

void check_mentions(const Placement& placement, const QuantizeOptions& options) {
  std::vector<std::string> activations;
  if (!options.dynamic) {
    activations.reserve(placement.tensors.size());
    for (const auto& [name, placed] : placement.tensors) activations.push_back(name);
  }
  std::vector<std::string> tensors = activations;
  for (const PlacedNode& placed : placement.nodes) {
    if (placed.layer) tensors.push_back(placed.node->inputs[placed.layer->weight_input]);
  }
  const auto check = [](const Mention& tensor, const std::vector<std::string>& known) {
    if (std::ranges::find(known, tensor.text) != known.end()) return;
    throw InputError("{}: '{}' is not among the tensors that this step quantizes; {}", tensor.where,
                     tensor.text, suggest(tensor.text, known));
  };
  for (const GivenScale& given : options.scales) check(given.tensor, tensors);
  for (const std::vector<Mention>& tie : options.ties) {
    for (const Mention& member : tie) check(member, activations);
  }
}

std::vector<StatsRequest> requests_for(const Placement& placement, const PlacementInput& in,
                                       Reuse reuse) {
  if (in.options.dynamic) return {};
  const bool wants_all = reuse == Reuse::kOtherOptions;
  std::map<std::string, StatsRequest> by_tensor;
  for (const auto& [name, placed] : placement.tensors) {
    if (in.index.constant(name) != nullptr) continue;
    by_tensor[name] = {
        .tensor = name,
        .sample_extremes =
            wants_all || find_calibrator(placed.settings.calibrator).needs_sample_extremes};
  }
  for (const PlacedNode& placed : placement.nodes) {
    if (!(wants_all || in.options.bias_correction) || !placed.layer) continue;
    const auto request = by_tensor.find(placed.node->inputs[placed.layer->data_input]);
    const auto correction = BiasCorrection::find(*placed.node, *placed.layer, in.index);
    if (correction && request != by_tensor.end() && !request->second.channel_axis) {
      request->second.channel_axis = correction->channel_axis();
    }
  }
  std::vector<StatsRequest> result;
  result.reserve(by_tensor.size());
  for (const auto& [name, request] : by_tensor) result.push_back(request);
  return result;
}

QuantizedModel build(const Placement& placement, const PlacementInput& in,
                     const std::vector<StatsRequest>& requests, const StatsByTensor& stats,
                     bool fits_weights) {
  Decisions decisions;
  decisions.activations =
      in.options.dynamic ? dynamic_grids(placement) : choose_activation_grids(placement, in, stats);

  std::map<std::string, std::optional<int64_t>> mean_axes;
  for (const StatsRequest& request : requests) mean_axes[request.tensor] = request.channel_axis;
  std::map<std::pair<std::string, WeightFormat>, Quantizer> fitted;
  for (const PlacedNode& placed : placement.nodes) {
    if (!placed.layer) continue;
    const Node& node = *placed.node;
    const WeightedLayer& layer = *placed.layer;
    const std::string& weight = node.inputs[layer.weight_input];
    const WeightFormat format = weight_format(placed, in.selection.settings(node), in.target);
    Quantizer& quantizer = fitted[{weight, format}];
    if (!quantizer.scale.defined()) {
      quantizer = choose_weights(weight, layer.weight, format, in.options.scales, fits_weights);
    }
    decisions.weights[node.name] = quantizer;

    const std::string& data = node.inputs[layer.data_input];
    const auto correction = BiasCorrection::find(node, layer, in.index);
    if (!in.options.bias_correction || !correction || mean_axes[data] != correction->channel_axis())
      continue;
    // An Add that runs in integers rounds its constant by more than the correction.
    const Node& reader = correction->reader();
    const auto addend = placement.tensors.find(reader.input(correction->reader_input()));
    if (addend != placement.tensors.end() && addend->second.readers.contains(reader.name)) continue;
    if (const Tensor bias = correction->correct(quantizer, stats.at(data)); bias.defined()) {
      decisions.biases[reader.name] = {correction->reader_input(), bias};
    }
  }

  QuantizedModel result{.model = insert_quantizers(in.model, in.index, placement, decisions),
                        .float_model = in.model};
  for (const auto& [name, quantizer] : decisions.activations) {
    const Grid grid = result.activations[name] = as_grid(quantizer);
    if (!stats.contains(name)) continue;
    const Histogram& seen = stats.at(name).histogram;
    result.tensors.push_back(
        {name, seen.min, seen.max, grid.scale, grid.zero_point, seen.nans + seen.infinities});
  }
  for (const PlacedNode& placed : placement.nodes) {
    const bool quantized = placed.left_float.empty();
    result.layers.push_back(
        {placed.node->name, placed.node->op, quantized,
         quantized ? describe(placed, placement, decisions) : placed.left_float});
    if (placed.layer && in.selection.settings(*placed.node).adaround) {
      result.awaiting_adaround.insert(placed.node->name);
    }
  }
  return result;
}

Model without_constants(Model model) {
  for_each_graph(model.graph, [](Graph& graph) { graph.constants.clear(); });
  return model;
}

}  // namespace

PostTrainingQuantization::PostTrainingQuantization(Model model, const QuantizeOptions& options,
                                                   const Target& target, Reuse reuse)
    : target_(as_used(target, options)), named_(without_constants(model)) {
  const Selection selection(named_, options);
  model_ = prepared(std::move(model));
  const GraphIndex index(model_.graph);
  const Unfit none;
  const PlacementInput input{model_, index, selection, options, target_, none};
  const Placement placement = place_quantizers(input);
  check_mentions(placement, options);
  requests_ = requests_for(placement, input, reuse);
}

QuantizedModel PostTrainingQuantization::finish(const QuantizeOptions& options,
                                                const StatsByTensor& stats) const {
  const Selection selection(named_, options);
  const GraphIndex index(model_.graph);
  Unfit unfit;
  const PlacementInput input{model_, index, selection, options, target_, unfit};
  if (options.dynamic) return build(place_quantizers(input), input, requests_, {}, true);
  // Leaving a layer float can move a quantizer onto a tensor that was not observed.
  while (true) {
    const Placement placement = place_quantizers(input);
    const size_t known = unfit.size();
    for (const auto& [name, placed] : placement.tensors) {
      std::string reason = "was not calibrated";
      if (const Tensor* constant = index.constant(name)) {
        const Histogram histogram = stats_of(*constant).histogram;
        reason = histogram.nans + histogram.infinities > 0 ? "is not finite" : unfitness(histogram);
      } else if (stats.contains(name)) {
        reason = unfitness(stats.at(name).histogram);
      }
      if (!reason.empty()) unfit.try_emplace(name, reason);
    }
    if (unfit.size() == known) return build(placement, input, requests_, stats, true);
  }
}

QuantizedModel PostTrainingQuantization::sketch(const QuantizeOptions& options) const {
  const Selection selection(named_, options);
  const GraphIndex index(model_.graph);
  const Unfit none;
  const PlacementInput input{model_, index, selection, options, target_, none};
  const Placement placement = place_quantizers(input);
  const TensorStats ones = stats_of(Tensor::scalar(1.0F));
  StatsByTensor stats;
  for (const auto& [name, placed] : placement.tensors) stats[name] = ones;
  return build(placement, input, requests_, stats, false);
}

}  // namespace wring
