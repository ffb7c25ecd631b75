#include "quant/round/reconstruction.h"

#include <algorithm>

#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/round/bias_correction.h"

namespace wring {
namespace {

// With few rows for each column, much of the correlation between columns is chance. Each diagonal
// entry grows by this share of itself, times columns over rows, so that less of it is fitted.
constexpr double kShrinkage = 0.1;
// The same holds, far more, of what the weights seem able to undo of the errors before the layer.
constexpr double kSlopeShrinkage = 4;

// With fewer rows than columns, as an expert may have, even the diagonal is partly chance.
constexpr double kDampingOfFewRows = 0.02;

// Variances below this share of the inputs' mean square are lost in the rounding of float32.
constexpr double kSmallestVariance = 1e-4;
constexpr double kSmallestMeanSquare = 1e-30;

// A view: [groups, 1, n] of [groups, n, n], row-major.
Tensor diagonal_of(const Tensor& squares) {
  const int64_t size = squares.dim(1);
  return slice(reshape(squares, {squares.dim(0), 1, -1}), 2, 0, size, size + 1);
}

}  // namespace

std::string objection_to_solving(const Node& node, const Graph& main, const GraphIndex& index) {
  const Layer layer = *find_layer(node, index);
  if (node.op == "ConvTranspose") return "it is a ConvTranspose";
  if (layer.weight_input != 1) return "its weights are the first operand";
  if (!layer.matrix()) return "its weights are not a matrix";
  if (index.scope(node.outputs[0]) != &main) return "it is inside a branch or loop";
  return layer.is_shared(index) ? "another layer shares its weights" : "";
}

const char* title_of(RoundingMethod method) {
  if (method == RoundingMethod::kNearest) return "nearest rounding";
  return method == RoundingMethod::kGptq ? "GPTQ" : "AdaRound";
}

std::string describe_rounding(RoundingMethod method, const std::string& objection) {
  return objection.empty() ? std::string("; ") + title_of(method)
                           : "; nearest rounding, since " + objection;
}

SolvableLayer solvable_layer(const Node& node, const GraphIndex& index, bool corrects_bias) {
  const Layer layer = *find_layer(node, index);
  SolvableLayer result{
      node, layer.weight,
      node.op == "MatMul" ? full({layer.weight.dim(1)}, 0, DType::kFloat32) : layer.bias(index)};
  if (const auto correction = BiasCorrection::find(layer, index); correction && corrects_bias) {
    const Node& reader = correction->reader();
    const size_t input = correction->reader_input();
    result.bias = {reader.name, input,
                   &reader == &node ? cast(result.own_bias, layer.weight.dtype())
                                    : *index.constant(reader.inputs[input])};
  }
  return result;
}

Conditioning::Conditioning(int64_t columns, int64_t rows, const SolverOptions& options)
    : scarcity(static_cast<double>(columns) / static_cast<double>(rows)),
      slope_share(1 / (1 + kSlopeShrinkage * scarcity)),
      growth(1 + options.shrinkage + kShrinkage * scarcity),
      damping(options.damping + kDampingOfFewRows * std::max(scarcity - 1, 0.0)) {}

Tensor Conditioning::unit(Tensor diagonal, const Tensor& squares) {
  return map(MapOp::kMax, std::move(diagonal), squares * kSmallestVariance + kSmallestMeanSquare);
}

Tensor Conditioning::raised(Tensor diagonal) const {
  return map(MapOp::kRelu, std::move(diagonal)) * growth + damping;
}

Reconstruction::Reconstruction(const SolvableLayer& layer, const LayerMoments& moments,
                               int64_t first, int64_t count, const SolverOptions& options) {
  const WeightMatrix matrix = *WeightMatrix::of(layer.node, layer.weight.shape());
  const int64_t groups = matrix.groups();
  const int64_t columns = matrix.columns();
  const auto own_outputs = [&](const Tensor& all) {
    return cast(slice(all, 1, first, count), DType::kFloat32);
  };
  weights_ = row_major(own_outputs(matrix.matrix(layer.weight)));
  slope_ = full(weights_.shape(), 0, DType::kFloat32);
  mean_drift_ = full({groups, count, 1}, 0, DType::kFloat32);
  if (moments.rows == 0) {
    input_means_ = full({groups, 1, columns}, 0, DType::kFloat32);
    curvature_ = full({groups, columns, columns}, 0, DType::kFloat32);
    assign(diagonal(), Tensor::scalar(1.0F));
    return;
  }

  input_means_ = moments.inputs;
  const Tensor means = swap_axes(input_means_, 1, 2);
  if (moments.cross.defined() && layer.own_bias.defined()) {
    const Tensor bias = own_outputs(reshape(layer.own_bias, {groups, -1, 1}));
    mean_drift_ = own_outputs(moments.outputs) - bias - matmul(weights_, means);
    slope_ = own_outputs(moments.cross) - bias * input_means_ - matmul(weights_, moments.gram);
  }
  // A bias takes up any error in the mean, which leaves the weights only what varies.
  curvature_ = moments.gram;
  if (layer.bias) {
    curvature_ = map(MapOp::kMultiplyAdd, means * -1, input_means_, moments.gram);
    slope_ = std::move(slope_) - mean_drift_ * input_means_;
  }

  curvature_ = row_major(curvature_);
  const Tensor unit =
      Conditioning::unit(mean(diagonal(), {2}), mean(diagonal_of(moments.gram), {2}));
  curvature_ = row_major(std::move(curvature_) / unit);
  const Conditioning conditioning(columns, moments.rows, options);
  scarcity_ = conditioning.scarcity;
  slope_ = row_major(std::move(slope_) / (unit * (1 / conditioning.slope_share)));
  assign(diagonal(), conditioning.raised(diagonal()));
}

Tensor Reconstruction::diagonal() const { return diagonal_of(curvature_); }

Tensor Reconstruction::bias_shift(const Tensor& rounded) const {
  return mean_drift_ - reduce(ReduceOp::kSum, (rounded - weights_) * input_means_, {2});
}

}  // namespace wring
