#include "prune/elimination.h"

#include <algorithm>
#include <numeric>

#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// On a diagonal of ones. With few rows for each input, much of their correlation is chance.
constexpr double kEliminationDamping = 0.01;
constexpr double kDampingPerInput = 0.1;
constexpr int64_t kEliminationRounds = 24;

using UnitPlaces = std::vector<int64_t>;

Tensor main_diagonal(const Tensor& square) {
  return slice(reshape(square, {-1}), 0, 0, square.dim(0), square.dim(0) + 1);
}

std::vector<double> energies_of(const Tensor& rows, int64_t unit_width) {
  const Tensor by_unit = reshape(rows, {rows.dim(0) / unit_width, -1});
  return sum_of_squares(by_unit, {1}).to_vector<double>();
}

// The places of the `count` lowest, from the lowest.
UnitPlaces lowest_places(const std::vector<double>& costs, int64_t count) {
  UnitPlaces order(costs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t place) { return costs[place]; });
  order.resize(std::min(count, std::ssize(order)));
  return order;
}

// Optimal Brain Surgeon, on whole inputs. Places count the units that are left.
class Elimination {
 public:
  // `rows` has the weights of each input.
  Elimination(Tensor rows, Tensor inverse, int64_t unit_width)
      : rows_(std::move(rows)), inverse_(std::move(inverse)), unit_width_(unit_width) {}

  std::vector<double> run() && {
    std::vector<double> scores(rows_.dim(0) / unit_width_);
    UnitPlaces left(scores.size());
    std::iota(left.begin(), left.end(), 0);
    UnitPlaces order;
    std::vector<double> errors;
    const int64_t batch = std::max<int64_t>(std::ssize(left) / kEliminationRounds, 1);
    while (!left.empty()) {
      const UnitPlaces going = choose(batch);
      std::ranges::copy(remove(going), std::back_inserter(errors));
      for (const int64_t place : going) order.push_back(std::exchange(left[place], -1));
      std::erase(left, -1);
    }
    std::ranges::sort(errors);
    for (size_t at = 0; at < order.size(); ++at) scores[order[at]] = errors[at];
    return scores;
  }

 private:
  // Of losing some inputs in turn. The squares of each row of `errors` sum to what that one adds.
  struct Loss {
    Tensor lower;
    Tensor errors;
  };

  Tensor inputs_of(const UnitPlaces& places) const {
    std::vector<int64_t> inputs;
    for (const int64_t place : places) {
      for (int64_t at = 0; at < unit_width_; ++at) inputs.push_back(place * unit_width_ + at);
    }
    return Tensor::of(inputs);
  }

  Loss loss_of(const UnitPlaces& places) const {
    const Tensor inputs = inputs_of(places);
    const Tensor lower = cholesky(take(take(inverse_, inputs, 0), inputs, 1));
    const Tensor rows = take(rows_, inputs, 0);
    return {lower, lower.defined() ? solve_lower(lower, rows) : rows};
  }

  std::vector<double> costs_alone() const {
    if (unit_width_ == 1) {
      const Tensor roots = map(MapOp::kSqrt, map(MapOp::kAbs, main_diagonal(inverse_)) + 1e-30);
      return energies_of(rows_ / unsqueeze(roots, 1), 1);
    }
    std::vector<double> costs(rows_.dim(0) / unit_width_);
    for (int64_t place = 0; place < std::ssize(costs); ++place) {
      costs[place] = energies_of(loss_of({place}).errors, unit_width_).front();
    }
    return costs;
  }

  // Two that stand in for each other are both cheap, but not together. So twice as many are tried.
  UnitPlaces choose(int64_t count) const {
    const UnitPlaces tried = lowest_places(costs_alone(), 2 * count);
    UnitPlaces chosen = lowest_places(energies_of(loss_of(tried).errors, unit_width_), count);
    std::ranges::sort(chosen);
    for (int64_t& place : chosen) place = tried[place];
    return chosen;
  }

  std::vector<double> remove(const UnitPlaces& going) {
    const auto [lower, errors] = loss_of(going);
    UnitPlaces staying(rows_.dim(0) / unit_width_);
    std::iota(staying.begin(), staying.end(), 0);
    for (const int64_t place : going) staying[place] = -1;
    std::erase(staying, -1);
    if (staying.empty()) return energies_of(errors, unit_width_);

    const Tensor inputs = inputs_of(staying);
    const Tensor columns = take(inverse_, inputs, 1);
    inverse_ = row_major(take(columns, inputs, 0));
    rows_ = take(rows_, inputs, 0);
    if (lower.defined()) {
      const Tensor shares = solve_lower(lower, take(columns, inputs_of(going), 0));
      inverse_ = row_major(std::move(inverse_) - matmul(swap_axes(shares, 0, 1), shares));
      rows_ = std::move(rows_) - matmul(swap_axes(shares, 0, 1), errors);
    }
    return energies_of(errors, unit_width_);
  }

  Tensor rows_;
  Tensor inverse_;  // of the inputs' correlations
  int64_t unit_width_;
};

}  // namespace

std::vector<double> elimination_scores(const Tensor& weight, const LayerMoments& moments,
                                       int64_t unit_width, bool is_refitted) {
  const int64_t inputs = weight.dim(1);
  if (moments.rows == 0) return std::vector<double>(inputs / unit_width);
  const Tensor gram = row_major(squeeze(moments.gram, 0));
  const Tensor sizes = map(MapOp::kSqrt, main_diagonal(gram) + 1e-18);
  const Tensor rows = row_major(swap_axes(cast(weight, DType::kFloat32) * sizes, 0, 1));
  if (!is_refitted) return energies_of(rows, unit_width);

  Tensor square = row_major(gram / sizes / unsqueeze(sizes, 1));
  const double scarcity = static_cast<double>(inputs) / static_cast<double>(moments.rows);
  assign(main_diagonal(square),
         Tensor::scalar<float>(1 + kEliminationDamping + kDampingPerInput * scarcity));
  const Tensor lower = cholesky(square);
  if (!lower.defined()) return energies_of(rows, unit_width);
  square = full({inputs, inputs}, 0, DType::kFloat32);
  assign(main_diagonal(square), Tensor::scalar(1.0F));
  square = solve_lower(lower, square);
  square = row_major(matmul(swap_axes(square, 0, 1), square));
  return Elimination(rows, std::move(square), unit_width).run();
}

}  // namespace wring
