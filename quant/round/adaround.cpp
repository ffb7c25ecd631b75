#include "quant/round/adaround.h"

#include <cmath>
#include <optional>
#include <utility>

#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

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

// The problem, in steps of the grid. Each weight becomes floor + room * h, with h from 0 to 1.
struct Choices {
  const Reconstruction& problem;
  Tensor weights;
  Tensor slope;
  Tensor floor;
  Tensor room;  // 1, or 0 for a weight that is on the grid or beyond its end

  Tensor codes(const Tensor& h) const { return map(MapOp::kMultiplyAdd, room, h, floor); }
  // Half the error's gradient with respect to the codes.
  Tensor gradient(const Tensor& h) const {
    return matmul(codes(h) - weights, problem.curvature()) - slope;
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

// Returns h, rounded. It starts where the codes are the float weights.
Tensor relax(const Choices& choices, int64_t iterations) {
  const Tensor fraction = map(MapOp::kClamp, choices.weights - choices.floor, {0, 1});
  const Tensor start = affine(fraction, 1 / kStretch, kOvershoot / kStretch);
  Tensor logits = map(MapOp::kLog, start / affine(start, -1, 1));
  // Kept to where h is not yet rectified, a weight that has reached an end can still leave it.
  const double reach = std::log((1 + kOvershoot) / kOvershoot);

  const Tensor diagonal = row_major(choices.problem.diagonal());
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

// Improves one output's codes by exact steps. `moves` is what a flip would add to each code.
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
    return 2 * moves_[column] * gradient_[column] + diagonal_[column];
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
  return affine(std::move(moves), -0.5, 0.5);
}

}  // namespace

Tensor adaround(const Reconstruction& problem, const Tensor& scale, IntegerRange codes,
                int64_t iterations) {
  const MapScalars ends = bounds_of(codes);
  const Tensor weights = problem.weights() / scale;
  const Tensor floor = map(MapOp::kClamp, map(MapOp::kFloor, weights), ends);
  const Choices choices{problem, weights, problem.slope() / scale, floor,
                        map(MapOp::kClamp, map(MapOp::kCeil, weights), ends) - floor};
  return choices.codes(descend(choices, relax(choices, iterations)));
}

}  // namespace wring
