#include "quant/round/adaround.h"

#include <cmath>
#include <optional>
#include <utility>

#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/formats/weights.h"

namespace wring {
namespace {

// The rectified sigmoid is stretched past 0 and 1 by this much, so that it can reach them.
constexpr double kOvershoot = 0.1;
constexpr double kStretch = 1 + 2 * kOvershoot;

// Exact gradients allow far longer steps, and a shorter memory, than the paper's mini-batches.
constexpr double kLearningRate = 0.6;
constexpr double kMeanDecay = 0.7;
constexpr double kSquareDecay = 0.9;
constexpr double kEpsilon = 1e-8;

// The regularizer is strength * (1 - |2h - 1|^exponent), in units of each column's curvature.
constexpr double kFirstExponent = 4;
constexpr double kLastExponent = 2;
constexpr double kFirstStrength = 0.015;
constexpr double kLastStrength = 0.2;

// A flip that gains less may be an artefact of rounding, and be undone by the next.
constexpr float kSmallestGain = 1e-6F;
// Beyond this, trying every pair of flips takes longer than it is worth.
constexpr size_t kMostColumnsForPairs = 256;

// The problem, in units of each output's greatest scale. Each weight becomes floor + room * h, with
// h from 0 to 1.
struct Choices {
  const Reconstruction& problem;
  Tensor weights;
  Tensor slope;
  Tensor floor;
  Tensor room;  // to the next value; 0 for a weight that is on the grid or beyond its end

  Tensor values(const Tensor& h) const { return map(MapOp::kMultiplyAdd, room, h, floor); }
  // Half the error's gradient with respect to the values.
  Tensor gradient(const Tensor& h) const {
    return matmul(values(h) - weights, problem.curvature()) - slope;
  }
};

Tensor affine(Tensor x, double factor, double offset) {
  return map(MapOp::kAffine, std::move(x), {factor, offset});
}

// Half the regularizer's gradient, with its sign reversed: the push towards the nearer end.
Tensor push_outwards(const Tensor& h, double progress) {
  const double exponent = std::lerp(kFirstExponent, kLastExponent, progress);
  const double strength = kFirstStrength * std::pow(kLastStrength / kFirstStrength, progress);
  const Tensor centred = affine(h, 2, -1);
  Tensor logarithm = map(MapOp::kLog, map(MapOp::kAbs, centred) + kEpsilon);
  return map(MapOp::kExp,
             affine(std::move(logarithm), exponent - 2, std::log(strength * exponent))) *
         centred;
}

// Returns h, rounded. It starts where the values are the float weights.
Tensor relax(const Choices& choices, int64_t iterations) {
  const Tensor room = map(MapOp::kMax, choices.room, Tensor::scalar(kSmallestScale));
  const Tensor fraction = map(MapOp::kClamp, (choices.weights - choices.floor) / room, {0, 1});
  const Tensor start = affine(fraction, 1 / kStretch, kOvershoot / kStretch);
  Tensor logits = map(MapOp::kLog, start / affine(start, -1, 1));
  // Kept to where h is not yet rectified, a weight that has reached an end can still leave it.
  const double reach = std::log((1 + kOvershoot) / kOvershoot);

  // The error and the regularizer are both divided by the room, which Adam does not notice.
  const Tensor diagonal = room * row_major(choices.problem.diagonal());
  Tensor mean = full(logits.shape(), 0, DType::kFloat32);
  Tensor square = full(logits.shape(), 0, DType::kFloat32);
  for (int64_t step = 1; step <= iterations; ++step) {
    const auto time = static_cast<double>(step);
    const Tensor sigmoid = map(MapOp::kSigmoid, logits);
    const Tensor h = map(MapOp::kHardSigmoid, sigmoid, {kStretch, -kOvershoot});
    const Tensor gradient = map(
        MapOp::kSigmoidGrad, sigmoid,
        choices.gradient(h) - push_outwards(h, time / static_cast<double>(iterations)) * diagonal);

    mean = std::move(mean) * kMeanDecay + gradient * (1 - kMeanDecay);
    square = std::move(square) * kSquareDecay + gradient * gradient * (1 - kSquareDecay);
    const double rate = kLearningRate * std::sqrt(1 - std::pow(kSquareDecay, time)) /
                        (1 - std::pow(kMeanDecay, time));
    logits =
        map(MapOp::kClamp, std::move(logits) - mean * rate / (map(MapOp::kSqrt, square) + kEpsilon),
            {-reach, reach});
  }
  return cast(map(MapOp::kLess, Tensor::scalar(0.0F), logits), DType::kFloat32);
}

// Improves one output's values by exact steps. `moves` is what a flip would add to each.
class Descent {
 public:
  Descent(std::span<float> moves, std::span<float> gradient, std::span<const float> curvature,
          std::span<const float> diagonal)
      : moves_(moves), gradient_(gradient), curvature_(curvature), diagonal_(diagonal) {}

  void run() {
    const size_t columns = moves_.size();
    for (size_t step = 0; step < 2 * columns; ++step) {
      if (!flip_best() && (columns > kMostColumnsForPairs || !flip_best_pair())) return;
    }
  }

 private:
  // What flipping it would add to the error.
  float cost(size_t column) const {
    const float move = moves_[column];
    return 2 * move * gradient_[column] + move * move * diagonal_[column];
  }

  std::span<const float> coupling(size_t column) const {
    return curvature_.subspan(column * moves_.size(), moves_.size());
  }

  void flip(size_t column) {
    const float move = moves_[column];
    const std::span<const float> row = coupling(column);
    for (size_t other = 0; other < row.size(); ++other) gradient_[other] += move * row[other];
    moves_[column] = -move;
  }

  bool flip_best() {
    std::optional<size_t> best;
    float least = -kSmallestGain;
    for (size_t column = 0; column < moves_.size(); ++column) {
      if (const float change = cost(column); change < least) {
        least = change;
        best = column;
      }
    }
    if (best) flip(*best);
    return best.has_value();
  }

  // Of two inputs that are much alike, one weight can often go up only if the other goes down.
  bool flip_best_pair() {
    std::optional<std::pair<size_t, size_t>> best;
    float least = -kSmallestGain;
    for (size_t first = 0; first < moves_.size(); ++first) {
      const std::span<const float> row = coupling(first);
      for (size_t second = 0; second < first; ++second) {
        const float change =
            cost(first) + cost(second) + 2 * moves_[first] * moves_[second] * row[second];
        if (change < least) {
          least = change;
          best = {first, second};
        }
      }
    }
    if (!best) return false;
    flip(best->first);
    flip(best->second);
    return true;
  }

  std::span<float> moves_;
  std::span<float> gradient_;
  std::span<const float> curvature_;
  std::span<const float> diagonal_;
};

// Returns where the weights go up, as bool.
Tensor descend(const Choices& choices, const Tensor& h) {
  Tensor moves = row_major(affine(h, -2, 1) * choices.room);
  Tensor gradient = row_major(choices.gradient(h));
  const Tensor diagonal = row_major(choices.problem.diagonal());
  const auto outputs = static_cast<size_t>(h.dim(1));
  const auto columns = static_cast<size_t>(h.dim(2));
  for (size_t row = 0; row < h.dim(0) * outputs; ++row) {
    const size_t group = row / outputs;
    Descent(moves.mutable_values<float>().subspan(row * columns, columns),
            gradient.mutable_values<float>().subspan(row * columns, columns),
            choices.problem.curvature().values<float>().subspan(group * columns * columns),
            diagonal.values<float>().subspan(group * columns, columns))
        .run();
  }
  return map(MapOp::kLess, std::move(moves), Tensor::scalar(0.0F));
}

// [groups, outputs, blocks], so that it broadcasts to the columns.
Tensor by_column(const Tensor& grid, int64_t columns, int64_t taps, const NumberFormat& format) {
  if (grid.dim(2) == 1) return grid;
  std::vector<int64_t> blocks(columns);
  for (int64_t column = 0; column < columns; ++column)
    blocks[column] = block_of(column, taps, format);
  return row_major(take(grid, Tensor::of(blocks), 2));
}

}  // namespace

Tensor adaround(const Reconstruction& problem, int64_t taps, const NumberFormat& format,
                const Grids& grids, int64_t iterations) {
  const int64_t columns = problem.weights().dim(2);
  const Grids spread{by_column(grids.scale, columns, taps, format),
                     by_column(grids.zero_point, columns, taps, format)};
  const Tensor unit = reduce(ReduceOp::kMax, grids.scale, {2});
  const Grids relative{spread.scale / unit, spread.zero_point};
  const Tensor weights = problem.weights() / unit;

  const Tensor nearest = format.encode(weights, relative);
  const Tensor rounded = format.decode(nearest, relative);
  const auto neighbour = [&](const Tensor& moves, double step) {
    return map(MapOp::kClamp, nearest + cast(moves, DType::kFloat32) * step,
               bounds_of(format.codes));
  };
  const Tensor below = neighbour(map(MapOp::kLess, weights, rounded), -1);
  const Tensor above = neighbour(map(MapOp::kLess, rounded, weights), 1);
  const Tensor floor = format.decode(below, relative);
  const Choices choices{problem, weights, problem.slope() / unit, floor,
                        format.decode(above, relative) - floor};
  const Tensor goes_up = descend(choices, relax(choices, iterations));
  return format.decode(map(MapOp::kSelect, goes_up, above, below), spread);
}

}  // namespace wring
