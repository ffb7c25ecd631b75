#include "compression/language/packing_sweep.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "compression/language/solving/round_solving.h"
#include "compression/language/solving/rounds.h"
#include "core/base/arithmetic.h"
#include "core/base/text.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/graph/spill.h"
#include "core/tensor/idle_memory.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/shared_factors.h"
#include "worker/pass/resumable.h"

namespace wring {
namespace {

constexpr int64_t kMostWeightsOfSmallRound = 8'000'000;

class Packer {
 public:
  Packer(Model& model, PackingPlan& plan, const StepContext& context)
      : model_(model),
        plan_(plan),
        context_(context),
        bytes_(placeholder_bytes(plan.layers)),
        shared_(plan.layers.size()) {
    settle_shared_factors();
  }

  void round_to_nearest(size_t place) {
    constexpr int64_t kWeightsOfTask = int64_t{1} << 20U;
    const RoundLayer layer{&plan_.layers[place], shared_[place]};
    const Shape& shape = layer.packed->weight.shape();
    Device& device = context_.worker.device();
    const int64_t rows = std::max(outputs_of_task(shape[0], device),
                                  round_up(kWeightsOfTask / shape[1], kOutputsAtOnce));
    const auto pack_rows = [&](int64_t task, Worker& /*alone*/) {
      const PackedRows part =
          pack_nearest(layer, task * rows, std::min(rows, shape[0] - task * rows), device);
      return Tensors{part.bytes, Tensor::scalar(part.error), Tensor::scalar(part.energy)};
    };
    const auto pack_all = [&] {
      std::vector<PackedRows> parts;
      for (Tensors& part : context_.worker.map("rounding", divide_up(shape[0], rows), pack_rows)) {
        parts.push_back({std::move(part[0]), {}, part[1].item<double>(), part[2].item<double>()});
      }
      return join_rows(parts);
    };
    keep(place, recall(context_.worker.journal(), "a layer that was packed", pack_all,
                       [&](PackedRows& packed) { spill_.move_out({&packed.bytes}); }));
  }

  void solve(const Dataset& data, const SolverOptions& options) {
    const std::vector<Round> rounds = find_rounds(model_.graph, plan_.layers);
    if (rounds.empty()) return;
    const Model packed = model_to_sweep();
    const GraphIndex index(packed.graph);
    std::unordered_map<std::string, const Node*> nodes;
    for (const Node& node : packed.graph.nodes) nodes[node.name] = &node;
    std::optional<Model> reference;
    if (needs_reference(plan_.layers)) remove_activation_rounding(reference.emplace(model_));
    Sweep sweep("solving", packed, reference ? &*reference : nullptr, stops_of(rounds), data,
                context_.worker, kStreamBytesInMemory, context_.worker.precision());
    ConstantEditor constants(model_);
    for (size_t stop = 0; stop < rounds.size(); ++stop) {
      std::vector<RoundLayer> layers;
      for (const size_t place : rounds[stop]) {
        const LayerToPack& layer = plan_.layers[place];
        layers.push_back(
            {&layer, shared_[place], has_own_bias(*nodes.at(layer.name), layer, index)});
      }
      const std::vector<PackedRows> solved = solve_stop(sweep, stop, layers, options);
      for (size_t at = 0; at < layers.size(); ++at) {
        const Node& node = *nodes.at(layers[at].packed->name);
        keep(rounds[stop][at], solved[at]);
        note_rounding(*layers[at].packed, solved[at].data_rows);
        sweep.constants().set(weight_constant(node, index), solved[at].bytes);
        if (!solved[at].bias_shift.defined()) continue;
        const Tensor shifted = *index.constant(node.input(2)) + solved[at].bias_shift;
        for (ConstantEditor* each : {&sweep.constants(), &constants})
          each->set(node.input(2), shifted);
      }
    }
    forget_generated_kernels();  // each strip had shapes of its own
  }

  void finish() && { apply_packing(model_, plan_.layers, bytes_); }

 private:
  // Those that span rows, which tasks would otherwise each fit to their own. Layers that the target
  // runs as one get one factor for a whole matrix.
  void settle_shared_factors() {
    const std::vector<LayerToPack>& layers = plan_.layers;
    std::map<std::pair<std::string, const PackedFormat*>, std::vector<size_t>> sharers;
    for (size_t place = 0; place < layers.size(); ++place) {
      const PackedFormat* format = layers[place].settings.format;
      if (!format->scheme.shared || format->scheme.shared->rows == 1) continue;
      const bool is_whole = format->scheme.shared->rows == FactorSpan::kAll;
      sharers[{is_whole ? layers[place].input : layers[place].name, format}].push_back(place);
    }
    const std::vector groups(std::views::values(sharers).begin(),
                             std::views::values(sharers).end());
    const auto fit = [&](int64_t task, Worker& /*alone*/) {
      const BlockScheme& scheme = layers[groups[task].front()].settings.format->scheme;
      Tensors matrices;
      for (const size_t place : groups[task]) matrices.push_back(layers[place].weight);
      if (scheme.shared->rows == FactorSpan::kAll)
        return Tensors{fit_common_factor(matrices, scheme)};
      const Tensor all = fit_shared_factors(matrices.front(), scheme);
      const int64_t height = scheme.shared->rows;
      return Tensors{slice(all, 0, 0, divide_up(all.dim(0), height), height)};
    };
    const std::vector<Tensors> fitted =
        context_.worker.map("fitting shared scales", std::ssize(groups), fit);
    for (size_t task = 0; task < groups.size(); ++task) {
      for (const size_t place : groups[task]) share_factors(place, fitted[task].front());
    }
  }

  // `factors` is a scalar, or has a row for each span of rows.
  void share_factors(size_t place, const Tensor& factors) {
    const LayerToPack& layer = plan_.layers[place];
    const BlockScheme& scheme = layer.settings.format->scheme;
    const int64_t rows = layer.weight.dim(0);
    if (factors.rank() == 0) {
      shared_[place] = broadcast_to(factors, {rows, layer.weight.dim(1) / scheme.block});
      return;
    }
    shared_[place] = take(factors, iota(rows) / Tensor::scalar(scheme.shared->rows), 0);
    spill_.move_out({&shared_[place]});
  }

  // No layer runs before it is solved. A table that is solved with its head is float until then.
  Model model_to_sweep() const {
    std::vector<LayerToPack> layers = plan_.layers;
    for (LayerToPack& layer : layers) {
      if (is_solved(layer)) layer.tied.clear();
    }
    Model packed = model_;
    apply_packing(packed, layers, bytes_);
    return packed;
  }

  std::vector<Stop> stops_of(const std::vector<Round>& rounds) const {
    std::vector<Stop> stops;
    for (const Round& round : rounds) {
      Stop& stop = stops.emplace_back();
      for (const size_t place : round) {
        stop.push_back(plan_.layers[place].name);
        if (!plan_.layers[place].sum.empty()) stop.push_back(plan_.layers[place].sum);
      }
    }
    return stops;
  }

  // A file has no place for a bias that its model lacks.
  static bool has_own_bias(const Node& node, const LayerToPack& layer, const GraphIndex& index) {
    const Tensor* bias = index.constant(node.input(2));
    return bias != nullptr && bias->shape() == Shape{layer.weight.dim(0)} &&
           index.uses(node.input(2)).size() == 1;
  }

  std::vector<PackedRows> solve_stop(Sweep& sweep, size_t stop,
                                     const std::vector<RoundLayer>& layers,
                                     const SolverOptions& options) {
    int64_t weights = 0;
    for (const RoundLayer& layer : layers) weights += layer.packed->weight.size();
    // Running and solving want blocks of other sizes, which are worth keeping only if small.
    const auto make_room = [&] {
      if (weights > kMostWeightsOfSmallRound) release_idle_memory();
    };
    const auto solve = [&] {
      Sweep::Slices slices = sweep.move_to(stop);
      make_room();
      auto solved = solve_round(sweep, std::move(slices), layers, options, context_.worker.pass());
      make_room();
      return solved;
    };
    return recall(context_.worker.journal(), "a round that was packed", solve,
                  [&](std::vector<PackedRows>& solved) {
                    std::vector<Tensor*> bytes(solved.size());
                    std::ranges::transform(solved, bytes.begin(),
                                           [](auto& rows) { return &rows.bytes; });
                    spill_.move_out(bytes);
                  });
  }

  void keep(size_t place, const PackedRows& packed) {
    bytes_[place] = packed.bytes;
    if (packed.error > 0 && packed.energy > 0) {
      plan_.outcomes[plan_.layers[place].outcome].weight_noise = packed.error / packed.energy;
    }
  }

  void note_rounding(const LayerToPack& layer, int64_t rows) {
    std::string& detail = plan_.outcomes[layer.outcome].detail;
    detail += describe_rounding(layer.settings.rounding, rows > 0 ? "" : kNoInputToSolveFrom);
    if (rows > 0 && rows < layer.weight.dim(1)) {
      detail += fmt::format(", held back since only {} reached it", count_of(rows, "token"));
    }
  }

  Model& model_;
  PackingPlan& plan_;
  const StepContext& context_;
  // By layer.
  Tensors bytes_;
  Tensors shared_;
  Spill spill_;
};

}  // namespace

int count_packing_rounds(const Model& model, const std::vector<LayerToPack>& layers) {
  return static_cast<int>(find_rounds(model.graph, layers).size());
}

void pack_layers(Model& model, PackingPlan& plan, const Dataset* data, const SolverOptions& options,
                 const StepContext& context) {
  Packer packer(model, plan, context);
  for (size_t place = 0; place < plan.layers.size(); ++place) {
    if (data == nullptr || !is_solved(plan.layers[place])) packer.round_to_nearest(place);
  }
  if (data != nullptr) packer.solve(*data, options);
  std::move(packer).finish();
}

}  // namespace wring
