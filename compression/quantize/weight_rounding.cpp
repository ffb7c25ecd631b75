#include "compression/quantize/weight_rounding.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "compression/layerwise/layer_solving.h"
#include "core/tensor/layout.h"
#include "quant/formats/weights.h"
#include "quant/round/adaround.h"
#include "quant/round/gptq.h"

namespace wring {
namespace {

// Each task factors the Gram matrix anew, so only a layer as wide as a vocabulary is split.
constexpr int64_t kGptqOutputsPerTask = 4096;
// Enough for the products to run at full speed.
constexpr int64_t kAdaRoundOutputsPerTask = 256;

// Where its input is rounded too, GPTQ overfits scarce data so far as to lose to the nearest
// rounding. This much more damping, times columns over rows, prevents that.
constexpr double kDampingOfRoundedInput = 0.25;

// Where to clip goes by how much each column's input matters.
Grids fit_to_problem(const Reconstruction& problem, int64_t taps, const NumberFormat& format) {
  Tensors scales;
  Tensors zero_points;
  for (int64_t group = 0; group < problem.weights().dim(0); ++group) {
    const Grids grids = fit_matrix(slice(problem.weights(), 0, group, 1), taps, format,
                                   slice(problem.diagonal(), 0, group, 1));
    scales.push_back(grids.scale);
    zero_points.push_back(grids.zero_point);
  }
  return {concatenate(scales, 0), concatenate(zero_points, 0)};
}

// The weights of the outputs from `first`, and their grids if those were not given.
Tensors round_outputs(const LayerToRound& job, int64_t first, const Reconstruction& problem,
                      const SolverOptions& options) {
  const int64_t taps = WeightMatrix::of(job.layer.node, job.layer.weight.shape())->taps();
  const auto own = [&](const Tensor& all) {
    return slice(all, 1, first, problem.weights().dim(1));
  };
  const bool is_given = job.grids.scale.defined();
  const Grids grids = is_given ? Grids{own(job.grids.scale), own(job.grids.zero_point)}
                               : fit_to_problem(problem, taps, job.format);
  const double damping = job.has_rounded_input ? kDampingOfRoundedInput * problem.scarcity() : 0;
  const Tensor weights =
      job.method == RoundingMethod::kGptq
          ? gptq(problem, taps, job.format, grids, damping)
          : adaround(problem, taps, job.format, grids, options.adaround_iterations);
  return is_given ? Tensors{weights} : Tensors{weights, grids.scale, grids.zero_point};
}

}  // namespace

std::vector<RoundedLayer> round_layers(Model& model, const Model* reference,
                                       const std::vector<LayerToRound>& layers,
                                       const SolverOptions& options, const StepContext& context) {
  std::vector<SolvableLayer> solvable(layers.size());
  std::ranges::transform(layers, solvable.begin(), &LayerToRound::layer);
  const bool has_adaround =
      std::ranges::count(layers, RoundingMethod::kAdaRound, &LayerToRound::method) > 0;
  const LayerSolver solver{has_adaround ? kAdaRoundOutputsPerTask : kGptqOutputsPerTask,
                           [&](size_t layer, int64_t first, const Reconstruction& problem) {
                             return round_outputs(layers[layer], first, problem, options);
                           }};
  std::vector<RoundedLayer> rounded;
  for (const LayerSolution& solution :
       solve_layers(model, reference, solvable, solver, options, context)) {
    const LayerToRound& job = layers[rounded.size()];
    rounded.push_back(
        {solution.weight,
         solution.rest.empty() ? job.grids : Grids{solution.rest[0], solution.rest[1]},
         describe_rounding(job.method, solution.failure)});
  }
  return rounded;
}

std::string describe_methods(const std::vector<RoundingMethod>& methods) {
  std::set<std::string> titles;
  for (const RoundingMethod method : methods) titles.insert(title_of(method));
  return fmt::format("{}", fmt::join(titles, " and "));
}

}  // namespace wring
