#include "compression/quantize/quantize_weights_step.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/layerwise/layer_solving.h"
#include "compression/mentions.h"
#include "compression/quantize/input_rounding.h"
#include "compression/quantize/quantization.h"
#include "compression/quantize/quantize_keys.h"
#include "compression/quantize/quantize_settings.h"
#include "compression/quantize/weight_rounding.h"
#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/layer.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/graph/spill.h"
#include "core/settings/settings_checks.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/calibrate/rounding_noise.h"
#include "quant/formats/weights.h"
#include "quant/round/weight_only.h"
#include "quant/target.h"
#include "worker/worker.h"

namespace wring {
namespace {

NumberFormat format_for(int bits, bool symmetric, int64_t block, bool clips) {
  NumberFormat format = find_number_format(fmt::format("{}{}", symmetric ? "int" : "uint", bits));
  format.block = block;
  format.clips = clips;
  return format;
}

NumberFormat usual_format(int bits, const Target& target) {
  const bool is_coarse = bits == 4;
  return format_for(bits, !is_coarse || target.needs_symmetric_activations,
                    target.blocks_at(bits).usual, /*clips=*/is_coarse);
}

WeightOnlySettings read_small_floats(const Settings& keys, const WeightOnlySettings& base,
                                     const Target& target) {
  if (keys["type"].present() &&
      (read_type_name(keys["type"]) != kFp8 || !target.number_types.contains(kFp8))) {
    keys["type"].fail(fmt::format(
        "{} has no type '{}' for weights alone; give `bits`, or for a language model set `format: "
        "gguf` or `format: safetensors`",
        target.name, keys["type"].text()));
  }
  refuse_keys(keys, {"bits", "block", "symmetric", "clip_weights"},
              "`type` says this too; remove one of them");
  const RoundingMethod rounding = read_rounding(keys["rounding"], base.rounding);
  if (rounding == RoundingMethod::kAdaRound)
    keys["rounding"].fail("for fp8, write `gptq` or `nearest`");
  return {find_number_format(kFp8), rounding};
}

WeightOnlySettings read_settings(const Settings& keys, const WeightOnlySettings& base,
                                 const Target& target) {
  refuse_keys(keys, {"max_size", "average_bits", "max_drop"},
              fmt::format("{} takes no budget; give `bits`, or set `format: gguf`", target.name));
  const bool has_floats = base.format.is_small_float();
  if (keys["type"].present() || (has_floats && !keys["bits"].present())) {
    return read_small_floats(keys, base, target);
  }
  const auto bits = static_cast<int>(keys["bits"].integer(base.format.bits));
  if (bits != 4 && bits != 8) keys["bits"].fail("weights alone are quantized to 8 or 4 bits");
  const NumberFormat usual =
      bits == base.format.bits && !has_floats ? base.format : usual_format(bits, target);
  const int64_t block = keys["block"].integer(usual.block);
  if (!BlockSizes().allowed.contains(block)) {
    keys["block"].fail("give 16, 32, 64, 128 or 256, or 0 for one scale for each output channel");
  }
  if (const std::set<int64_t>& allowed = target.blocks_at(bits).allowed; !allowed.contains(block)) {
    keys["block"].fail(fmt::format(
        "{} takes {}-bit weights only with a `block` of {}; give that, or remove this key",
        target.name, bits, fmt::join(allowed, " or ")));
  }
  const bool symmetric = keys["symmetric"].flag(usual.symmetry != Symmetry::kAsymmetric);
  if (!symmetric && target.needs_symmetric_activations) {
    keys["symmetric"].fail(fmt::format("{} takes no zero points", target.name));
  }
  const NumberFormat format =
      format_for(bits, symmetric, block, keys["clip_weights"].flag(usual.clips));
  return {format, read_rounding(keys["rounding"], base.rounding)};
}

WeightOnlyOptions read_options(const Settings& keys, const Target& target) {
  WeightOnlyOptions options;
  options.settings = read_settings(keys, {usual_format(8, target)}, target);
  refuse_keys(keys, {"shrinkage", "own_text"}, kOnlyForPackedTypes);
  refuse_keys(keys, {"kv_cache"}, kOnlyForServers);
  options.ops = read_choices(keys["ops"]);
  options.exclude = read_mentions(keys["exclude"]);
  options.exclude_after = read_mentions(keys["exclude_after"]);
  for (const Settings& entry : keys["overrides"].items()) {
    const std::vector<Mention> patterns = read_match(entry);
    const bool has_bits = entry["bits"].present();
    options.overrides.push_back({patterns, read_settings(entry, options.settings, target)});
    options.overrides.back().settings.has_own_bits = has_bits;
  }
  // Left out of the filled-in recipe unless it is given, so that earlier jobs still match theirs.
  if (keys["smooth"].present()) options.smooth = read_smoothing(keys["smooth"]);
  options.head_format = usual_format(8, target);
  options.solver = read_solver_options(keys, methods_in(options));
  return options;
}

WeightMatrix matrix_of(const WeightOnlyLayer& layer) {
  return *WeightMatrix::of(layer.node, layer.weight.shape());
}

using Quantizers = std::map<std::string, Quantizer>;  // by layer

Quantizer quantizer_of(const WeightOnlyLayer& layer, const Grids& grids) {
  return weight_only_quantizer(grids, matrix_of(layer), layer.format);
}

// The grids of 4-bit blocks are half as large as the codes.
Quantizer mapped(Quantizer quantizer, Spill& spill) {
  spill.move_out({&quantizer.scale, &quantizer.zero_point});
  return quantizer;
}

// Fitting makes several float copies, so a layer as wide as a vocabulary goes in parts.
Grids nearest_grids(const WeightOnlyLayer& layer) {
  constexpr int64_t kFewestOutputsAtOnce = 2048;
  const WeightMatrix matrix = matrix_of(layer);
  const int64_t parts = std::max<int64_t>(matrix.outputs() / kFewestOutputsAtOnce, 1);
  Tensors scales;
  Tensors zero_points;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t first = part * matrix.outputs() / parts;
    const int64_t end = (part + 1) * matrix.outputs() / parts;
    const Tensor weights = slice(matrix.matrix(layer.weight), 1, first, end - first);
    const Grids grids = fit_matrix(cast(weights, DType::kFloat32), matrix.taps(), layer.format);
    scales.push_back(grids.scale);
    zero_points.push_back(grids.zero_point);
  }
  return {concatenate(scales, 1), concatenate(zero_points, 1)};
}

// Layers that share weights and read them alike get the same quantizer, so those are stored once.
Quantizers round_to_nearest(const std::vector<WeightOnlyLayer>& layers, Worker& worker) {
  const auto key_of = [](const WeightOnlyLayer& layer) {
    return std::tuple(layer.node.inputs[1], output_axis(layer.node), layer.format.key());
  };
  std::map<decltype(key_of(layers.front())), size_t> places;
  std::vector<const WeightOnlyLayer*> distinct;
  for (const WeightOnlyLayer& layer : layers) {
    if (places.try_emplace(key_of(layer), distinct.size()).second) distinct.push_back(&layer);
  }
  const std::vector<Tensors> grids =
      worker.map("fitting grids", std::ssize(distinct), [&](int64_t task, Worker& /*alone*/) {
        const auto [scale, zero_point] = nearest_grids(*distinct[task]);
        return Tensors{scale, zero_point};
      });
  Quantizers quantizers;
  Spill spill;
  for (const WeightOnlyLayer& layer : layers) {
    const size_t place = places.at(key_of(layer));
    const std::string& first = distinct[place]->node.name;
    quantizers[layer.node.name] =
        quantizers.contains(first)
            ? quantizers.at(first)
            : mapped(quantizer_of(layer, {grids[place][0], grids[place][1]}), spill);
  }
  return quantizers;
}

void note_noise(const Model& quantized, WeightOnlyPlan& plan, Worker& worker) {
  const GraphIndex index(quantized.graph);
  std::map<std::string, std::optional<Quantizer>> grids;
  for_each_node(quantized.graph,
                [&](const Node& node) { grids[node.name] = find_quantizer(index, node.input(1)); });
  const std::vector<Tensors> noises = worker.map(
      "measuring rounding errors", std::ssize(plan.layers), [&](int64_t task, Worker& /*alone*/) {
        const WeightOnlyLayer& layer = plan.layers[task];
        const auto noise = weight_noise(layer.weight, grids.at(layer.node.name).value());
        return noise ? Tensors{Tensor::scalar(*noise)} : Tensors();
      });
  for (size_t at = 0; at < noises.size(); ++at) {
    if (noises[at].empty()) continue;
    plan.outcomes[plan.layers[at].outcome].weight_noise = noises[at].front().item<double>();
  }
}

class QuantizeWeightsStep : public Step {
 public:
  QuantizeWeightsStep(WeightOnlyOptions options, std::string where)
      : options_(std::move(options)), where_(std::move(where)) {}

  StepPlan plan(Model& model, const Target& target) const override {
    WeightOnlyPlan plan = plan_weight_only(model, options_, target);
    if (plan.layers.empty()) refuse_idle_step(plan.outcomes, where_);
    int passes = 0;
    const auto count_pass = [&](const Model&, const std::vector<StatsRequest>&) {
      ++passes;
      return StatsByTensor();
    };
    smooth_weight_only(model, plan, options_, count_pass, in_turn);
    Quantizers quantizers;
    std::vector<RoundingMethod> solved;
    for (const WeightOnlyLayer& layer : plan.layers) {
      const WeightMatrix matrix = matrix_of(layer);
      const int64_t blocks = block_of(matrix.columns() - 1, matrix.taps(), layer.format) + 1;
      const Shape shape{matrix.groups(), matrix.outputs(), blocks};
      quantizers[layer.node.name] =
          quantizer_of(layer, {full(shape, 1, DType::kFloat32), full(shape, 0, DType::kFloat32)});
      if (layer.rounding == RoundingMethod::kNearest) continue;
      solved.push_back(layer.rounding);
      plan.outcomes[layer.outcome].detail += describe_rounding(layer.rounding, "");
    }
    insert_weight_quantizers(model, quantizers);
    StepPlan result{
        .summary = fmt::format("{} of {} layers, {}-bit weights, {}", plan.layers.size(),
                               plan.outcomes.size(), options_.settings.format.bits,
                               solved.empty() ? "rounded to the nearest"
                                              : fmt::format("{} rounded by {}", solved.size(),
                                                            describe_methods(solved))),
        .calibration_passes = passes + count_rounds(solved.size(), options_.solver),
        .layers = std::move(plan.outcomes),
        // The first gave such a target blocks that it cannot take, or spared no layer's input.
        .revision = target.takes_ragged_blocks && !target.rounds_inputs_of_fused_products ? 1 : 2};
    // It measures the layers' effects on a few samples, if there are any.
    if (result.calibration_passes == 0) result.summary_without_data = result.summary;
    return result;
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    WeightOnlyPlan plan = plan_weight_only(model, options_, context.target);
    smooth_weight_only(model, plan, options_, over_calibration_data(context),
                       among_ranks(context.worker));
    std::vector<WeightOnlyLayer> nearest;
    std::vector<WeightOnlyLayer> solved;
    for (const WeightOnlyLayer& layer : plan.layers) {
      (layer.rounding == RoundingMethod::kNearest ? nearest : solved).push_back(layer);
    }
    // AdaRound aims at the float model's outputs. GPTQ by itself spares the pass through that.
    const bool aims_at_floats =
        std::ranges::count(solved, RoundingMethod::kAdaRound, &WeightOnlyLayer::rounding) > 0;
    const Model floats = model;
    insert_weight_quantizers(model, round_to_nearest(nearest, context.worker));
    if (!solved.empty())
      solve(model, aims_at_floats ? &floats : nullptr, solved, plan.outcomes, context);
    note_noise(model, plan, context.worker);
    StepOutcome outcome{.layers = std::move(plan.outcomes)};
    spare_sensitive_inputs(floats, model, plan, context, outcome);
    return outcome;
  }

 private:
  void solve(Model& model, const Model* reference, const std::vector<WeightOnlyLayer>& layers,
             std::vector<LayerOutcome>& outcomes, const StepContext& context) const {
    const GraphIndex index(model.graph);
    std::vector<LayerToRound> jobs;
    jobs.reserve(layers.size());
    for (const WeightOnlyLayer& layer : layers) {
      jobs.push_back({solvable_layer(layer.node, index, /*corrects_bias=*/true), layer.rounding,
                      layer.format});
    }
    const std::vector<RoundedLayer> rounded =
        round_layers(model, reference, jobs, options_.solver, context);

    Quantizers quantizers;
    Spill spill;
    ConstantEditor editor(model);
    for (size_t i = 0; i < layers.size(); ++i) {
      editor.set_input(layers[i].node.name, 1, rounded[i].weight);
      quantizers[layers[i].node.name] = mapped(quantizer_of(layers[i], rounded[i].grids), spill);
      outcomes[layers[i].outcome].detail += rounded[i].remark;
    }
    insert_weight_quantizers(model, quantizers);
  }

  WeightOnlyOptions options_;
  std::string where_;
};

}  // namespace

std::unique_ptr<Step> make_quantize_weights_step(const Settings& settings, const Target& target) {
  return std::make_unique<QuantizeWeightsStep>(read_options(settings, target), settings.where());
}

}  // namespace wring
