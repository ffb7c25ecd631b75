#include "compression/quantize/quantize_weights_step.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "compression/layerwise/layer_solving.h"
#include "compression/mentions.h"
#include "compression/quantize/quantization.h"
#include "compression/quantize/quantize_settings.h"
#include "core/base/error.h"
#include "core/graph/layer.h"
#include "core/tensor/math.h"
#include "quant/calibrate/rounding_noise.h"
#include "quant/round/gptq.h"
#include "quant/round/weight_only.h"
#include "quant/target.h"
#include "worker/worker.h"

namespace wring {
namespace {

constexpr int64_t kLongestBlock = 256;

// Each task factors the Gram matrix anew, so only a layer as wide as a vocabulary is split.
constexpr int64_t kGptqOutputsPerTask = 4096;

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

WeightOnlySettings read_settings(const Settings& keys, const WeightOnlySettings& base,
                                 const Target& target) {
  const auto bits = static_cast<int>(keys["bits"].integer(4, 8, base.format.bits));
  if (bits != 4 && bits != 8) keys["bits"].fail("weights alone are quantized to 8 or 4 bits");
  const NumberFormat usual = bits == base.format.bits ? base.format : usual_format(bits, target);
  const int64_t block = keys["block"].integer(0, kLongestBlock, usual.block);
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
  return {format, keys["rounding"].choice({"nearest", "gptq"},
                                          base.uses_gptq ? "gptq" : "nearest") == "gptq"};
}

WeightOnlyOptions read_options(const Settings& keys, const Target& target) {
  WeightOnlyOptions options;
  options.settings = read_settings(keys, {usual_format(8, target)}, target);
  for (const Settings& item : keys["ops"].items()) {
    item.choice({"Conv", "DepthwiseConv", "Gemm", "MatMul"});
  }
  options.ops = keys["ops"].texts({"Conv", "Gemm", "MatMul"});
  options.exclude = read_mentions(keys["exclude"]);
  options.exclude_after = read_mentions(keys["exclude_after"]);
  bool uses_gptq = options.settings.uses_gptq;
  for (const Settings& entry : keys["overrides"].items()) {
    const std::vector<Mention> patterns = read_match(entry);
    options.overrides.push_back({patterns, read_settings(entry, options.settings, target)});
    uses_gptq = uses_gptq || options.overrides.back().settings.uses_gptq;
  }
  if (uses_gptq) {
    options.solver = read_solver_options(keys);
  } else {
    refuse_solver_keys(keys, "gptq");
  }
  return options;
}

WeightMatrix matrix_of(const WeightOnlyLayer& layer) {
  return *WeightMatrix::of(layer.node, layer.weight.shape());
}

using Quantizers = std::map<std::string, Quantizer>;  // by layer

Quantizer quantizer_of(const WeightOnlyLayer& layer, const Grids& grids) {
  return weight_only_quantizer(grids, matrix_of(layer), layer.format);
}

Grids nearest_grids(const WeightOnlyLayer& layer) {
  const WeightMatrix matrix = matrix_of(layer);
  return fit_matrix(cast(matrix.matrix(layer.weight), DType::kFloat32), matrix.taps(),
                    layer.format);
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
  for (const WeightOnlyLayer& layer : layers) {
    const size_t place = places.at(key_of(layer));
    const std::string& first = distinct[place]->node.name;
    quantizers[layer.node.name] = quantizers.contains(first)
                                      ? quantizers.at(first)
                                      : quantizer_of(layer, {grids[place][0], grids[place][1]});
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
    Quantizers quantizers;
    size_t solved = 0;
    for (const WeightOnlyLayer& layer : plan.layers) {
      const WeightMatrix matrix = matrix_of(layer);
      const int64_t blocks = block_of(matrix.columns() - 1, matrix.taps(), layer.format) + 1;
      const Shape shape{matrix.groups(), matrix.outputs(), blocks};
      quantizers[layer.node.name] =
          quantizer_of(layer, {full(shape, 1, DType::kFloat32), full(shape, 0, DType::kFloat32)});
      if (!layer.uses_gptq) continue;
      ++solved;
      plan.outcomes[layer.outcome].detail += describe_rounding("GPTQ", "");
    }
    insert_weight_quantizers(model, quantizers);
    return {.summary = fmt::format(
                "{} of {} layers, {}-bit weights, {}", plan.layers.size(), plan.outcomes.size(),
                options_.settings.format.bits,
                solved == 0 ? "rounded to the nearest" : fmt::format("{} rounded by GPTQ", solved)),
            .calibration_passes = count_rounds(solved, options_.solver),
            .layers = std::move(plan.outcomes),
            // The first gave such a target blocks that it cannot take.
            .revision = target.takes_ragged_blocks ? 1 : 2};
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    WeightOnlyPlan plan = plan_weight_only(model, options_, context.target);
    std::vector<WeightOnlyLayer> nearest;
    std::vector<WeightOnlyLayer> solved;
    for (const WeightOnlyLayer& layer : plan.layers) {
      (layer.uses_gptq ? solved : nearest).push_back(layer);
    }
    insert_weight_quantizers(model, round_to_nearest(nearest, context.worker));
    if (!solved.empty()) run_gptq(model, solved, plan.outcomes, context);
    note_noise(model, plan, context.worker);
    return {.layers = std::move(plan.outcomes)};
  }

 private:
  void run_gptq(Model& model, const std::vector<WeightOnlyLayer>& layers,
                std::vector<LayerOutcome>& outcomes, const StepContext& context) const {
    const GraphIndex index(model.graph);
    std::vector<SolvableLayer> solvable;
    solvable.reserve(layers.size());
    for (const WeightOnlyLayer& layer : layers) {
      solvable.push_back(solvable_layer(layer.node, index, /*corrects_bias=*/true));
    }
    const auto solve = [&](size_t layer, int64_t /*first*/, const Reconstruction& problem) {
      const auto [weights, grids] =
          gptq(problem, matrix_of(layers[layer]).taps(), layers[layer].format);
      return Tensors{weights, grids.scale, grids.zero_point};
    };
    const std::vector<LayerSolution> solutions = solve_layers(
        model, nullptr, solvable, {kGptqOutputsPerTask, solve}, options_.solver, context);

    Quantizers quantizers;
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto& [weight, grids, failure] = solutions[i];
      set_constant_input(model, layers[i].node.name, 1, weight);
      quantizers[layers[i].node.name] = quantizer_of(layers[i], {grids[0], grids[1]});
      outcomes[layers[i].outcome].detail += describe_rounding("GPTQ", failure);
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
