#include "compression/quantize/weight_rounding.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "compression/layerwise/layer_solving.h"
#include "core/graph/pieces.h"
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

WeightMatrix matrix_in(const LayerToRound& job) {
  return *WeightMatrix::of(job.layer.node, job.layer.weight.shape());
}

// `x` is [groups, outputs, columns], and `grids` are [groups, outputs, blocks].
Tensor over_columns(const LayerToRound& job, const Tensor& x, const Grids& grids,
                    const GridArithmetic& arithmetic) {
  if (job.format.block <= 0) return arithmetic(x, grids);
  const auto by_tap = [taps = matrix_in(job).taps()](const Tensor& all) {
    return reshape(all, {all.dim(0), all.dim(1), -1, taps});
  };
  return reshape(over_grids(by_tap(x), {by_tap(grids.scale), by_tap(grids.zero_point)}, 2,
                            job.format.block, DType::kFloat32, arithmetic),
                 x.shape());
}

// The places of a layer's coded tensors.
enum CodedPart : uint8_t { kPackedCodes, kScales, kZeroPoints };

Grids grids_in(const Tensors& coded) { return {coded[kScales], coded[kZeroPoints]}; }

Tensor decode_outputs(const LayerToRound& job, const Tensors& coded) {
  const Tensor& packed = coded[kPackedCodes];
  const Tensor codes =
      job.format.unpack(packed, {packed.dim(0), packed.dim(1), matrix_in(job).columns()});
  return over_columns(job, codes, grids_in(coded),
                      std::bind_front(&NumberFormat::decode, &job.format));
}

SolvedOutputs round_outputs(const LayerToRound& job, int64_t first, const Reconstruction& problem,
                            const SolverOptions& options) {
  const int64_t taps = matrix_in(job).taps();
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
  Tensor codes =
      over_columns(job, weights, grids, std::bind_front(&NumberFormat::encode, &job.format));
  return {weights, {job.format.pack(std::move(codes)), grids.scale, grids.zero_point}};
}

}  // namespace

std::vector<RoundedLayer> round_layers(Model& model, const Model* reference,
                                       const std::vector<LayerToRound>& layers,
                                       const SolverOptions& options, const StepContext& context) {
  std::vector<SolvableLayer> solvable(layers.size());
  std::ranges::transform(layers, solvable.begin(), &LayerToRound::layer);
  const bool has_adaround =
      std::ranges::count(layers, RoundingMethod::kAdaRound, &LayerToRound::method) > 0;
  const LayerSolver solver{
      [=](int64_t) { return has_adaround ? kAdaRoundOutputsPerTask : kGptqOutputsPerTask; },
      [&](size_t layer, int64_t first, const Reconstruction& problem) {
        return round_outputs(layers[layer], first, problem, options);
      },
      [&](size_t layer, const Tensors& coded) { return decode_outputs(layers[layer], coded); }};
  std::vector<RoundedLayer> rounded;
  for (const LayerSolution& solution :
       solve_layers(model, reference, solvable, solver, options, context)) {
    const LayerToRound& job = layers[rounded.size()];
    rounded.push_back({solution.weight, grids_in(solution.coded),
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
