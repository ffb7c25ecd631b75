#include "compression/language/packing_sweep.h"

#include <algorithm>
#include <unordered_map>

#include "compression/layerwise/layer_moments.h"
#include "compression/layerwise/layer_solving.h"
#include "core/base/arithmetic.h"
#include "core/base/text.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/tensor/idle_memory.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/block_solver.h"
#include "quant/pack/shared_factors.h"
#include "worker/pass/resumable.h"

namespace wring {
namespace {

// Of each stream of activations. A language model's are mostly on disk in any case.
constexpr int64_t kStreamBytesInMemory = int64_t{16} << 20U;

// Places among the layers.
using Round = std::vector<size_t>;

bool is_solved(const LayerToPack& layer) {
  return layer.settings.rounding != RoundingMethod::kNearest;
}

// By depth, which is the most solved layers on any way to a layer: its place, and its input.
using Depths = std::vector<std::vector<std::pair<size_t, std::string>>>;

Depths sort_by_depth(const Graph& graph, const std::vector<LayerToPack>& layers) {
  Depths found;
  std::unordered_map<std::string, size_t> depths;  // by tensor
  size_t next = 0;
  for (const Node& node : graph.nodes) {
    size_t depth = 0;
    for (const std::string& input : node.inputs) depth = std::max(depth, depths[input]);
    for (const std::string& input : captured_inputs(node)) depth = std::max(depth, depths[input]);
    if (next < layers.size() && layers[next].name == node.name) {
      if (is_solved(layers[next])) {
        found.resize(std::max(found.size(), ++depth));
        found[depth - 1].emplace_back(next, node.inputs[0]);
      }
      ++next;
    }
    for (const std::string& output : node.outputs) depths[output] = depth;
  }
  return found;
}

// Layers of one depth do not depend on each other. A block's experts may take several rounds, since
// each input has a Gram matrix.
std::vector<Round> find_rounds(const Graph& graph, const std::vector<LayerToPack>& layers) {
  constexpr int64_t kMostGramEntries = int64_t{1} << 24U;
  std::vector<Round> rounds;
  for (const auto& level : sort_by_depth(graph, layers)) {
    int64_t entries = kMostGramEntries;
    std::string last_input;
    for (const auto& [place, input] : level) {
      if (const int64_t columns = layers[place].weight.dim(1); input != last_input) {
        entries += columns * columns;
        if (entries > kMostGramEntries) {
          rounds.emplace_back();
          entries = columns * columns;
        }
      }
      last_input = input;
      rounds.back().push_back(place);
    }
  }
  return rounds;
}

// Each task factors the Gram matrix anew, which then takes a fifth of its time.
int64_t outputs_per_packing_task(int64_t columns) { return std::max<int64_t>(columns / 4, 384); }

double noise_of(const Tensor& weight, const PackedMatrix& packed) {
  double error = 0;
  double energy = 0;
  const auto sum_of_squares = [](const Tensor& x) {
    return reduce(ReduceOp::kSum, map(MapOp::kSquare, x), {0, 1}).item<double>();
  };
  for_each_piece(weight, 0, [&](int64_t first, int64_t count) {
    const Tensor floats = cast(slice(weight, 0, first, count), DType::kFloat32);
    error += sum_of_squares(packed.format->decode(slice(packed.bytes, 0, first, count)) - floats);
    energy += sum_of_squares(floats);
  });
  return energy > 0 ? error / energy : 0;
}

class Packer {
 public:
  Packer(Model& model, PackingPlan& plan, const StepContext& context)
      : model_(model), plan_(plan), context_(context), bytes_(placeholder_bytes(plan.layers)) {
    settle_shared_factors();
  }

  void round_to_nearest(size_t place) {
    constexpr int64_t kWeightsOfTask = int64_t{1} << 17U;
    const Tensor& weight = plan_.layers[place].weight;
    const PackedFormat& format = *plan_.layers[place].settings.format;
    const int64_t rows = round_up(divide_up(kWeightsOfTask, weight.dim(1)), 32);
    const auto pack_rows = [&](int64_t task, Worker& /*alone*/) {
      const int64_t count = std::min(rows, weight.dim(0) - task * rows);
      return Tensors{format.pack(round_blocks(slice(weight, 0, task * rows, count), format.scheme,
                                              shared_factors(place, task * rows, count)))};
    };
    const auto pack_all = [&] {
      Tensors parts;
      const int64_t tasks = divide_up(weight.dim(0), rows);
      for (Tensors& part : context_.worker.map("rounding", tasks, pack_rows)) {
        parts.push_back(std::move(part[0]));
      }
      return concatenate(parts, 0);
    };
    bytes_[place] = recall(context_.worker.journal(), "a packed layer", pack_all,
                           [&](Tensor& bytes) { spill_.move_out({&bytes}); });
  }

  void solve(const Dataset& data, const SolverOptions& options) {
    const std::vector<Round> rounds = find_rounds(model_.graph, plan_.layers);
    if (rounds.empty()) return;
    const Model packed = model_to_sweep();
    const GraphIndex index(packed.graph);
    for (const Node& node : packed.graph.nodes) nodes_[node.name] = &node;
    // Rounding to 8 bits leaves later layers too little to make up for to repay a second stream.
    std::optional<Model> reference;
    const auto is_coarse = [](const LayerToPack& layer) {
      return layer.settings.format->bits_per_weight() < 8;
    };
    if (std::ranges::any_of(plan_.layers, is_coarse))
      remove_activation_rounding(reference.emplace(model_));
    Sweep sweep("solving", packed, reference ? &*reference : nullptr, stops_of(rounds), data,
                context_.worker, kStreamBytesInMemory);
    ConstantEditor constants(model_);
    for (size_t stop = 0; stop < rounds.size(); ++stop) {
      std::vector<SolvableLayer> layers;
      for (const size_t place : rounds[stop]) layers.push_back(solvable(place, index));
      const SolvedRound solved = recall(
          context_.worker.journal(), "a round of packed layers",
          [&] { return solve_round(sweep, stop, rounds[stop], layers, options); },
          [&](SolvedRound& round) { put_away(round, spill_); });
      for (size_t at = 0; at < layers.size(); ++at) {
        const auto& [tensors, rows] = solved[at];
        const size_t place = rounds[stop][at];
        bytes_[place] = squeeze(tensors.front(), 0);
        sweep.constants().set(weight_constant(layers[at].node, index), bytes_[place]);
        if (const auto& bias = layers[at].bias) {
          const Tensor shifted = bias->values + reshape(tensors.back(), {-1});
          for (ConstantEditor* each : {&sweep.constants(), &constants}) {
            each->set(layers[at].node.inputs[bias->input], shifted);
          }
        }
        note_rounding(place, rows);
      }
    }
  }

  void finish() && {
    apply_packing(model_, plan_.layers, bytes_);
    const auto measure = [&](int64_t place, Worker& /*alone*/) {
      const LayerToPack& layer = plan_.layers[place];
      return Tensors{
          Tensor::scalar(noise_of(layer.weight, {layer.settings.format, bytes_[place]}))};
    };
    const std::vector<Tensors> noises =
        context_.worker.map("measuring rounding errors", std::ssize(bytes_), measure);
    for (size_t place = 0; place < noises.size(); ++place) {
      const auto noise = noises[place][0].item<double>();
      if (noise > 0) plan_.outcomes[plan_.layers[place].outcome].weight_noise = noise;
    }
  }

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
    for (const auto& [key, places] : sharers) {
      const BlockScheme& scheme = key.second->scheme;
      if (scheme.shared->rows != FactorSpan::kAll) {
        Tensor& own = shared_[places.front()] =
            fit_shared_factors(layers[places.front()].weight, scheme);
        spill_.move_out({&own});
        continue;
      }
      Tensors matrices;
      for (const size_t place : places) matrices.push_back(layers[place].weight);
      const Tensor factor = fit_common_factor(matrices, scheme);
      for (const size_t place : places)
        shared_[place] = broadcast_to(factor, {layers[place].weight.dim(0), 1});
    }
  }

  Tensor shared_factors(size_t place, int64_t first, int64_t count) const {
    return shared_.contains(place) ? slice(shared_.at(place), 0, first, count) : Tensor();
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
  SolvableLayer solvable(size_t place, const GraphIndex& index) const {
    const LayerToPack& layer = plan_.layers[place];
    const Node& node = *nodes_.at(layer.name);
    const Tensor* bias = index.constant(node.input(2));
    const Tensor weight = as_read_by(node, layer.weight);
    if (node.input(2).empty())
      return {node, weight, full({layer.weight.dim(0)}, 0, DType::kFloat32)};
    const bool is_plain = bias != nullptr && bias->shape() == Shape{layer.weight.dim(0)} &&
                          index.uses(node.input(2)).size() == 1;
    if (!is_plain) return {node, weight};
    return {node, weight, *bias, SolvableLayer::Bias{node.name, 2, *bias}};
  }

  // The two models route different tokens to an expert. A tied head must stay near its table.
  static MomentsRequest request_for(const LayerToPack& layer, const Shape& shape) {
    MomentsRequest request{layer.name, shape, MomentsAim::kInput, layer.sum,
                           /*takes_every_row=*/true};
    if (!layer.sum.empty()) request.aim = MomentsAim::kOutput;
    if (layer.role == LayerRole::kExpert || !layer.tied.empty()) request.aim = MomentsAim::kNone;
    return request;
  }

  SolvedRound solve_round(Sweep& sweep, size_t stop, const Round& round,
                          const std::vector<SolvableLayer>& layers,
                          const SolverOptions& options) const {
    std::vector<MomentsRequest> requests;
    requests.reserve(round.size());
    for (size_t at = 0; at < round.size(); ++at) {
      requests.push_back(request_for(plan_.layers[round[at]], layers[at].weight.shape()));
    }
    const auto solve_outputs = [&](size_t at, int64_t first, const Reconstruction& problem) {
      const PackedFormat& format = *plan_.layers[round[at]].settings.format;
      const BlockCodes coded = solve_blocks(
          problem, format.scheme, shared_factors(round[at], first, problem.weights().dim(1)));
      return SolvedOutputs{unsqueeze(weights_of(format.scheme, coded), 0),
                           {unsqueeze(format.pack(coded), 0)}};
    };
    // Running, summing and solving each want large blocks of other sizes.
    Sweep::Slices slices = sweep.move_to(stop);
    release_idle_memory();
    const std::vector<LayerMoments> moments =
        gather_moments(sweep, std::move(slices), requests, context_.seed);
    release_idle_memory();
    SolvedRound solved = solve_in_tasks(layers, moments, {outputs_per_packing_task, solve_outputs},
                                        options, context_.worker);
    release_idle_memory();
    return solved;
  }

  void note_rounding(size_t place, int64_t rows) {
    const LayerToPack& layer = plan_.layers[place];
    std::string& detail = plan_.outcomes[layer.outcome].detail;
    detail += describe_rounding(layer.settings.rounding, rows > 0 ? "" : kNoInputToSolveFrom);
    if (rows > 0 && rows < layer.weight.dim(1)) {
      detail += fmt::format(", held back since only {} reached it", count_of(rows, "token"));
    }
  }

  Model& model_;
  PackingPlan& plan_;
  const StepContext& context_;
  Tensors bytes_;                    // by layer
  std::map<size_t, Tensor> shared_;  // by layer
  Spill spill_;
  std::unordered_map<std::string, const Node*> nodes_;  // of the model that is swept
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
