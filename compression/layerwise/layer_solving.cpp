#include "compression/layerwise/layer_solving.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "compression/layerwise/layer_moments.h"
#include "core/base/arithmetic.h"
#include "core/base/log.h"
#include "core/graph/downstream.h"
#include "core/graph/edit.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/runtime/layer_matrix.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/pass/resumable.h"
#include "worker/worker.h"

namespace wring {
namespace {

LayerMatrix matrix_of(const SolvableLayer& layer) {
  return *LayerMatrix::of(layer.node, layer.weight.shape());
}

// Some outputs of one layer of a round.
struct Task {
  size_t layer;
  int64_t first;
  int64_t count;
  int64_t work;
};

// The longest first; those of one layer stay in order.
std::vector<Task> make_tasks(std::span<const SolvableLayer> layers, const LayerSolver& solver) {
  std::vector<Task> tasks;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const LayerMatrix matrix = matrix_of(layers[layer]);
    const int64_t outputs_per_task = solver.outputs_per_task(matrix.columns());
    for (int64_t first = 0; first < matrix.outputs(); first += outputs_per_task) {
      const int64_t count = std::min(outputs_per_task, matrix.outputs() - first);
      tasks.push_back(
          {layer, first, count, matrix.groups() * count * matrix.columns() * matrix.columns()});
    }
  }
  std::ranges::stable_sort(tasks, std::greater(), &Task::work);
  return tasks;
}

Tensors join_outputs(size_t layer, const std::vector<Task>& tasks, std::vector<Tensors>& results) {
  std::vector<Tensors> parts;
  for (size_t task = 0; task < tasks.size(); ++task) {
    if (tasks[task].layer != layer) continue;
    parts.resize(results[task].size());
    for (size_t i = 0; i < parts.size(); ++i) parts[i].push_back(std::move(results[task][i]));
  }
  Tensors joined;
  for (const Tensors& part : parts) joined.push_back(concatenate(part, 1));
  return joined;
}

// For each layer: its coded tensors and then the shift of its bias; and the rows that it was solved
// from.
using SolvedRound = std::vector<std::pair<Tensors, int64_t>>;

// A collective. The solver's `decode` is not called.
SolvedRound solve_in_tasks(std::span<const SolvableLayer> layers,
                           const std::vector<LayerMoments>& moments, const LayerSolver& solver,
                           const SolverOptions& options, Worker& worker) {
  const std::vector<Task> tasks = make_tasks(layers, solver);
  std::vector<Tensors> results =
      worker.map("rounding", std::ssize(tasks), [&](int64_t number, Worker& /*alone*/) {
        const auto [layer, first, count, work] = tasks[number];
        const Reconstruction problem(layers[layer], moments[layer], first, count, options);
        auto [weights, result] = solver.solve(layer, first, problem);
        result.push_back(problem.bias_shift(weights));
        return result;
      });
  SolvedRound round;
  round.reserve(layers.size());
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    round.emplace_back(join_outputs(layer, tasks, results), moments[layer].rows);
  }
  return round;
}

void put_away(SolvedRound& round, Spill& spill) {
  std::vector<Tensor*> tensors;
  for (auto& [own, rows] : round) {
    for (Tensor& tensor : own) tensors.push_back(&tensor);
  }
  spill.move_out(tensors);
}

std::vector<Stop> stops_of(const std::vector<SolvableLayer>& layers, const SolverOptions& options) {
  std::vector<Stop> stops(count_rounds(layers.size(), options));
  for (size_t at = 0; at < layers.size(); ++at) {
    stops[at / options.layers_per_round].push_back(layers[at].node.name);
  }
  return stops;
}

class Rounds {
 public:
  Rounds(Model& model, const Model* reference, const std::vector<SolvableLayer>& layers,
         const LayerSolver& solver, const SolverOptions& options, const StepContext& context)
      : constants_(model),
        sweep_("solving", model, reference, stops_of(layers, options), *context.calibration,
               context.worker),
        layers_(layers),
        solver_(solver),
        options_(options),
        context_(context) {
    // Until it is solved a layer is float, or later ones would make up for errors that will go.
    for (const SolvableLayer& layer : layers) {
      sweep_.constants().set_input(layer.node.name, 1, layer.weight);
      if (const auto& bias = layer.bias) {
        sweep_.constants().set_input(bias->reader, bias->input, bias->values);
      }
    }
  }

  std::vector<LayerSolution> solve() && {
    for (size_t stop = 0; solutions_.size() < layers_.size(); ++stop) {
      const auto rest = std::span(layers_).subspan(solutions_.size());
      const auto round = rest.first(std::min<size_t>(options_.layers_per_round, rest.size()));
      // As a whole, so that the journal does not keep the moments.
      const SolvedRound results = recall(
          context_.worker.journal(), "a round of coded layers",
          [&] { return solve_round(stop, round); },
          [&](SolvedRound& solved) { put_away(solved, spill_); });
      const Tensors weights = weights_of(round, results);
      for (size_t layer = 0; layer < round.size(); ++layer)
        adopt(round[layer], weights[layer], results[layer]);
    }
    return std::move(solutions_);
  }

 private:
  using Result = SolvedRound::value_type;

  SolvedRound solve_round(size_t stop, std::span<const SolvableLayer> round) {
    const size_t done = solutions_.size();
    log_debug(fmt::format("solving layers {} to {} of {}", done + 1, done + round.size(),
                          layers_.size()));
    std::vector<MomentsRequest> requests;
    std::set<std::string> names;
    for (const SolvableLayer& layer : round) {
      requests.push_back({layer.node.name, layer.weight.shape()});
      names.insert(layer.node.name);
    }
    Sweep::Slices slices = sweep_.move_to(stop);
    // Only the first in line makes up for earlier rounds' errors; the next would do so again.
    const std::set<std::string> later = nodes_after(slices.model.graph, names);
    std::vector<LayerMoments> moments =
        gather_moments(sweep_, std::move(slices), requests, context_.seed);
    for (size_t layer = 0; layer < round.size(); ++layer) {
      if (later.contains(round[layer].node.name)) moments[layer].cross = Tensor();
    }

    const auto solve = [&](size_t layer, int64_t first, const Reconstruction& problem) {
      return solver_.solve(done + layer, first, problem);
    };
    return solve_in_tasks(round, moments, {solver_.outputs_per_task, solve}, options_,
                          context_.worker);
  }

  // As the model will hold them.
  Tensors weights_of(std::span<const SolvableLayer> round, const SolvedRound& results) {
    Tensors weights(round.size());
    std::vector<Tensor*> tensors;
    for (size_t layer = 0; layer < round.size(); ++layer) {
      weights[layer] = Tensor::empty(round[layer].weight.shape(), round[layer].weight.dtype());
      tensors.push_back(&weights[layer]);
      const Tensor matrix = matrix_of(round[layer]).matrix(weights[layer]);
      for_each_piece(matrix, 1, [&](int64_t first, int64_t count) {
        Tensors coded = coded_in(results[layer]);
        for (Tensor& part : coded) part = slice(part, 1, first, count);
        assign(slice(matrix, 1, first, count), solver_.decode(solutions_.size() + layer, coded));
      });
    }
    spill_.move_out(tensors);
    return weights;
  }

  static Tensors coded_in(const Result& result) {
    return {result.first.begin(), result.first.end() - 1};
  }

  void adopt(const SolvableLayer& layer, const Tensor& weight, const Result& solved) {
    const auto& [result, rows] = solved;
    sweep_.constants().set_input(layer.node.name, 1, weight);
    if (const auto& bias = layer.bias) {
      const Tensor shifted = cast(bias->values, DType::kFloat32) + reshape(result.back(), {-1});
      for (ConstantEditor* constants : {&sweep_.constants(), &constants_}) {
        constants->set_input(bias->reader, bias->input, cast(shifted, bias->values.dtype()));
      }
    }
    solutions_.push_back({weight, coded_in(solved)});
    if (rows == 0) solutions_.back().failure = kNoInputToSolveFrom;
  }

  ConstantEditor constants_;  // of the caller's model
  Sweep sweep_;
  Spill spill_;
  const std::vector<SolvableLayer>& layers_;
  const LayerSolver& solver_;
  const SolverOptions& options_;
  const StepContext& context_;
  std::vector<LayerSolution> solutions_;
};

}  // namespace

int count_rounds(size_t layers, const SolverOptions& options) {
  return static_cast<int>(divide_up(layers, options.layers_per_round));
}

std::vector<LayerSolution> solve_layers(Model& model, const Model* reference,
                                        const std::vector<SolvableLayer>& layers,
                                        const LayerSolver& solver, const SolverOptions& options,
                                        const StepContext& context) {
  std::vector<LayerSolution> solutions =
      Rounds(model, reference, layers, solver, options, context).solve();
  remove_unused(model);
  return solutions;
}

}  // namespace wring
