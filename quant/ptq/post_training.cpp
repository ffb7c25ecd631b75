#include "quant/ptq/post_training.h"

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/runtime/simplify.h"
#include "quant/calibrate/activation_grids.h"
#include "quant/calibrate/calibrator.h"
#include "quant/calibrate/rounding_noise.h"
#include "quant/place/given_forms.h"
#include "quant/place/insertion.h"
#include "quant/place/shared_weights.h"
#include "quant/ptq/layer_fitting.h"
#include "quant/tables/remaining_weights.h"
#include "quant/transform/equalization.h"
#include "quant/transform/smoothing.h"

namespace wring {
namespace {

using Unfit = std::map<std::string, std::string>;

Model prepared(Model model) {
  widen_to_float32(model);
  merge_shared_weights(model);
  adopt_rounding_pairs(model);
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

std::string describe(const PlacedNode& placed, const Placement& placement,
                     const Decisions& decisions) {
  const size_t data_input = placed.layer ? placed.layer->data_input : 0;
  const std::string& data = placed.node->inputs[data_input];
  const LayerSettings& settings = placement.tensors.at(data).settings;
  const std::string type = settings.has_small_floats()
                               ? name_of(settings.type)
                               : fmt::format("{}-bit", bits_of_activations(settings));
  if (!placed.layer) return type + " activations";
  const Quantizer& weights = decisions.weights.at(placed.node->name);
  const bool is_dynamic = decisions.activations.at(data).ranging == Ranging::kDynamic;
  const char* whole = weights.format == kNvfp4 ? "block" : "tensor";
  return fmt::format("{} {}activations; weights {}, per {}", type, is_dynamic ? "dynamic " : "",
                     format_of(weights).is_small_float()
                         ? "in " + weights.format
                         : fmt::format("within ±{}", weights.codes.highest),
                     weights.scale.rank() == 0 ? whole : "channel");
}

void check_mentions(const Placement& placement, const QuantizeOptions& options) {
  std::vector<std::string> activations;
  for (const auto& [name, placed] : placement.tensors) {
    if (!placed.is_dynamic) activations.push_back(name);
  }
  std::vector<std::string> tensors = activations;
  for (const PlacedNode& placed : placement.nodes) {
    if (placed.layer) tensors.push_back(placed.layer->weight_name());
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

// It refers to all that it is given.
SmoothingProblem smoothing_problem(const Placement& placement, const PlacementInput& in,
                                   const Observations& seen) {
  SmoothingProblem problem{in.model,
                           in.index,
                           in.selection,
                           in.options.smooth,
                           in.options.bias_correction,
                           pinned_tensors(in.options)};
  problem.pinned.merge(find_tied_weights(in.model.graph, in.index));
  for (const PlacedNode& placed : placement.nodes) {
    if (placed.layer) problem.layers[placed.node] = weight_format(placed, in);
  }
  for (const auto& entry : placement.tensors) {
    const PlacedTensor& placed = entry.second;
    const auto kept = [&entry, &in, &seen](int extra_bits) {
      LayerSettings finer = entry.second.settings;
      finer.activation_bits += extra_bits;
      return calibrated_range(entry.first, finer, in, seen);
    };
    problem.activations[entry.first] = {placed.readers.size(), placed.replaces_float,
                                        grid_format(placed.settings, in.target), kept};
  }
  return problem;
}

std::vector<StatsRequest> requests_for(const Placement& placement, const PlacementInput& in,
                                       Reuse reuse) {
  const bool wants_all = reuse == Reuse::kOtherOptions;
  std::map<std::string, StatsRequest> by_tensor;
  for (const auto& [name, placed] : placement.tensors) {
    if (in.index.constant(name) != nullptr) continue;
    const std::string& calibrator = placed.settings.calibrator;
    by_tensor[name] = {
        .tensor = name,
        .sample_extremes = wants_all || find_calibrator(calibrator).needs_sample_extremes};
  }
  const Observations unseen;
  for (const SmoothingSite& site : find_smoothing_sites(smoothing_problem(placement, in, unseen))) {
    by_tensor.at(site.tensor).channel_spread = true;
  }
  for (const PlacedNode& placed : placement.nodes) {
    const auto axis = placed.layer ? placed.layer->data_axis() : std::nullopt;
    const auto found = axis ? by_tensor.find(placed.node->inputs[0]) : by_tensor.end();
    if (found == by_tensor.end() || found->second.channel_axis) continue;
    StatsRequest& request = found->second;
    request.channel_spread |= wants_all;
    if (request.channel_spread || in.options.bias_correction) request.channel_axis = axis;
  }
  std::vector<StatsRequest> result;
  result.reserve(by_tensor.size());
  for (const auto& [name, request] : by_tensor) result.push_back(request);
  return result;
}

// Later tensors may look finite, since a Relu can turn NaN into zero.
void refuse_non_finite_data(const Placement& placement, const StatsByTensor& stats) {
  const auto first = std::ranges::find_if(
      placement.nodes, [](const PlacedNode& placed) { return placed.layer.has_value(); });
  if (first == placement.nodes.end()) return;
  const auto found = stats.find(first->layer->data_name());
  if (found == stats.end()) return;
  const Histogram& histogram = found->second.histogram;
  if (finite_count(histogram) > 0 || histogram.nans + histogram.infinities == 0) return;
  throw InputError(
      "data.calibration: every value that reached the first layer, '{}', as '{}', was NaN or "
      "infinite; check the data and its preprocessing",
      first->node->name, found->first);
}

// Leaving a layer float can move a quantizer onto a tensor that was not observed.
Placement place_where_fit(const PlacementInput& input, Unfit& unfit, const StatsByTensor& stats) {
  while (true) {
    Placement placement = place_quantizers(input);
    const size_t known = unfit.size();
    for (const auto& [name, placed] : placement.tensors) {
      std::string reason = "was not calibrated";
      if (const Tensor* constant = input.index.constant(name)) {
        const TensorStats values = stats_of(*constant);
        const bool is_finite = values.histogram.nans + values.histogram.infinities == 0;
        reason = is_finite ? unfitness(values) : "is not finite";
      } else if (stats.contains(name)) {
        reason = unfitness(stats.at(name));
      }
      if (!reason.empty()) unfit.try_emplace(name, reason);
    }
    if (unfit.size() == known) return placement;
  }
}

void add_remarks(std::vector<LayerOutcome>& layers, const Remarks& remarks) {
  for (LayerOutcome& layer : layers) {
    if (layer.compressed && remarks.contains(layer.name))
      layer.detail += "; " + remarks.at(layer.name);
  }
}

std::map<std::string, double> magnitudes_to_weigh(const Placement& placement,
                                                  const StatsByTensor& stats) {
  std::map<std::string, double> magnitudes;
  for (const auto& [name, seen] : stats) {
    const double magnitude = std::max(-seen.histogram.min, seen.histogram.max);
    const LayerSettings& settings = placement.tensors.at(name).settings;
    if (settings.calibrator == kMeasuredCalibrator && settings.type == NumberType::kInt8 &&
        unfitness(seen).empty() && std::isnormal(static_cast<float>(magnitude))) {
      magnitudes[name] = magnitude;
    }
  }
  return magnitudes;
}

TensorOutcome describe_tensor(const std::string& name, const Grid& grid, const GraphIndex& index,
                              const Observations& seen) {
  const Histogram& values = seen.stats.at(name).histogram;
  TensorOutcome outcome{name,
                        values.min,
                        values.max,
                        grid.scale,
                        grid.zero_point,
                        values.nans + values.infinities,
                        grid.span().low,
                        grid.span().high};
  // Smoothing settles a tensor's range, and keeps only each channel's extremes.
  if (!seen.ranges.contains(name) && grid.format.empty() && finite_count(values) > 0) {
    outcome.profile = profile_values(values, grid, relevant_values(name, index));
  }
  return outcome;
}

// `result.layers` are in the order of `placement.nodes`.
void note_noise(QuantizedModel& result, const Placement& placement,
                const NoiseByLayer& of_weights) {
  std::map<std::string, std::optional<double>> by_tensor;
  for (const TensorOutcome& tensor : result.tensors) {
    if (tensor.profile) by_tensor[tensor.name] = tensor.profile->noise;
  }
  for (size_t at = 0; at < placement.nodes.size(); ++at) {
    const PlacedNode& placed = placement.nodes[at];
    LayerOutcome& layer = result.layers[at];
    if (!layer.compressed || !placed.layer) continue;
    layer.input_noise = by_tensor[placed.layer->data_name()];
    layer.weight_noise = of_weights.at(layer.name);
  }
}

Decisions decide_activations(const Placement& placement, const PlacementInput& in,
                             const Observations& seen) {
  return {.activations = choose_activation_grids(placement, in, seen)};
}

QuantizedModel build(const Placement& placement, const PlacementInput& in, const Observations& seen,
                     const Decisions& decisions) {
  QuantizedModel result{.model = insert_quantizers(in.model, in.index, placement, decisions),
                        .placed = placement.tensors,
                        .bias_changes = decisions.bias_changes,
                        .float_model = in.model};
  for (const auto& [name, quantizer] : decisions.activations) {
    if (seen.stats.contains(name) && quantizer.ranging != Ranging::kDynamic) {
      result.tensors.push_back(describe_tensor(name, as_grid(quantizer), in.index, seen));
    }
  }
  for (const PlacedNode& placed : placement.nodes) {
    const bool quantized = placed.left_float.empty();
    result.layers.push_back(
        {placed.node->name, placed.node->op, quantized,
         quantized ? describe(placed, placement, decisions) : placed.left_float});
    const RoundingMethod rounding = in.selection.settings(*placed.node).rounding;
    if (placed.layer && rounding != RoundingMethod::kNearest) {
      result.awaiting_rounding[placed.node->name] = rounding;
    }
  }
  return result;
}

void store_the_rest(QuantizedModel& result, const PlacementInput& in) {
  store_remaining_weights(result.model, in.target, in.selection, in.options, result.layers);
}

Model without_constants(Model model) {
  for_each_graph(model.graph, [](Graph& graph) { graph.constants.clear(); });
  return model;
}

// As bare nodes, which no tensor leads to.
void add_new_layers(const Model& simplified, Model& named) {
  std::set<std::string> known;
  for_each_node(named.graph, [&](const Node& node) { known.insert(node.name); });
  for_each_node(simplified.graph, [&](const Node& node) {
    if (!known.contains(node.name)) named.graph.nodes.push_back({node.name, node.op});
  });
}

}  // namespace

PostTrainingQuantization::PostTrainingQuantization(Model model, const QuantizeOptions& options,
                                                   const Target& target, Reuse reuse,
                                                   const Collect& collect, const Divide& divide,
                                                   const Weigh& weigh)
    : target_(as_used(target, options)), named_(without_constants(model)) {
  model_ = prepared(std::move(model));
  add_new_layers(model_, named_);
  const Selection<LayerSettings> selection(named_, options);
  narrow_double_layers(model_, selection);
  equalized_ = equalize(model_, options, collect);
  const GraphIndex index(model_.graph);
  const Unfit none;
  const PlacementInput input{model_, index, selection, options, target_, none};
  const Placement placement = place_quantizers(input);
  check_mentions(placement, options);
  if (options.dynamic) return;

  const std::vector<StatsRequest> requests = requests_for(placement, input, reuse);
  seen_.stats = collect(model_, requests);
  refuse_non_finite_data(placement, seen_.stats);
  for (const StatsRequest& request : requests) {
    if (request.channel_axis) seen_.channel_axes[request.tensor] = *request.channel_axis;
  }
  const std::map<std::string, double> magnitudes = magnitudes_to_weigh(placement, seen_.stats);
  if (weigh && !magnitudes.empty()) seen_.weights = weigh(sketch(options), magnitudes);
  calibrate_ahead(placement, input, divide, seen_);
}

void PostTrainingQuantization::observe_for(const QuantizeOptions& options, const Collect& collect) {
  const Selection<LayerSettings> selection(named_, options);
  const GraphIndex index(model_.graph);
  const Unfit none;
  const PlacementInput input{model_, index, selection, options, target_, none};
  std::vector<StatsRequest> requests = requests_for(place_quantizers(input), input, Reuse::kNone);
  std::erase_if(requests, [&](const StatsRequest& request) {
    return !request.channel_spread || !seen_.stats.at(request.tensor).channel_minima.empty();
  });
  if (requests.empty()) return;
  for (StatsRequest& request : requests) request.histogram = false;
  for (auto& [tensor, stats] : collect(model_, requests)) {
    stats.histogram = std::move(seen_.stats.at(tensor).histogram);
    seen_.stats[tensor] = std::move(stats);
  }
  for (const StatsRequest& request : requests) {
    if (request.channel_axis) seen_.channel_axes[request.tensor] = *request.channel_axis;
  }
}

QuantizedModel PostTrainingQuantization::finish(const QuantizeOptions& options,
                                                const Divide& divide) const {
  Selection<LayerSettings> selection(named_, options);
  Unfit unfit;
  const GraphIndex index(model_.graph);
  const PlacementInput before{model_, index, selection, options, target_, unfit};
  const Placement planned = place_quantizers(before);
  Observations seen = seen_;
  const Smoothed smoothed = smooth(smoothing_problem(planned, before, seen), divide, seen);
  for (const std::string& node : smoothed.added_nodes) {
    selection.exclude(node, "it smooths a layer's input");
  }

  const GraphIndex smoothed_index(smoothed.model.graph);
  const PlacementInput after{smoothed.model, smoothed_index, selection, options, target_, unfit};
  const Placement placement =
      options.dynamic ? place_quantizers(after) : place_where_fit(after, unfit, seen.stats);
  Decisions decisions = decide_activations(placement, after, seen);
  const NoiseByLayer noise = fit_layers(placement, after, seen, divide, decisions);
  QuantizedModel result = build(placement, after, seen, decisions);
  note_noise(result, placement, noise);
  add_remarks(result.layers, equalized_);
  add_remarks(result.layers, smoothed.remarks);
  store_the_rest(result, after);
  return result;
}

QuantizedModel PostTrainingQuantization::sketch(const QuantizeOptions& options) const {
  const Selection<LayerSettings> selection(named_, options);
  const GraphIndex index(model_.graph);
  const Unfit none;
  const PlacementInput input{model_, index, selection, options, target_, none};
  const Placement placement = place_quantizers(input);
  Observations unseen;
  for (const auto& [name, placed] : placement.tensors) unseen.ranges[name] = {0, 1};
  Decisions decisions = decide_activations(placement, input, unseen);
  sketch_layers(placement, input, decisions);
  QuantizedModel result = build(placement, input, unseen, decisions);
  store_the_rest(result, input);
  return result;
}

}  // namespace wring
