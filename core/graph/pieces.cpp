#include "core/graph/pieces.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kPieceElements = int64_t{1} << 18U;

// The scale and the zero point are scalars, or have the rank of `x` and broadcast to it.
struct GridOperands {
  Tensor result;
  Tensor x;
  Tensor scale;
  Tensor zero_point;
};

// Of those that are longer than 1.
int64_t outermost_axis(const Tensor& x) {
  return std::ranges::max(all_axes(x), {},
                          [&](int64_t axis) { return x.dim(axis) > 1 ? x.strides()[axis] : -1; });
}

void fill_by_pieces(const GridOperands& whole, const GridArithmetic& arithmetic) {
  const auto& [result, x, scale, zero_point] = whole;
  if (x.size() <= kPieceElements) {
    const auto floats = [](const Tensor& part) { return cast(part, DType::kFloat32); };
    assign(result, arithmetic(floats(x), {floats(scale), floats(zero_point)}));
    return;
  }
  const int64_t axis = outermost_axis(result);
  for_each_piece(x, axis, [&](int64_t first, int64_t count) {
    const auto piece = [&](const Tensor& all) {
      return all.rank() == 0 || all.dim(axis) == 1 ? all : slice(all, axis, first, count);
    };
    fill_by_pieces(
        {piece(whole.result), piece(whole.x), piece(whole.scale), piece(whole.zero_point)},
        arithmetic);
  });
}

// Views in which `count` blocks from `first`, of `length` entries each, have an axis of their own.
GridOperands with_block_axis(const GridOperands& whole, int64_t axis, int64_t block, int64_t first,
                             int64_t count, int64_t length) {
  Shape shape = whole.x.shape();
  shape[axis] = length;
  shape.insert(shape.begin() + axis, count);
  const auto values = [&](const Tensor& all) {
    return reshape(slice(all, axis, first * block, count * length), shape);
  };
  const auto grids = [&](const Tensor& all) {
    return all.rank() == 0 ? all : unsqueeze(slice(all, axis, first, count), axis + 1);
  };
  return {values(whole.result), values(whole.x), grids(whole.scale), grids(whole.zero_point)};
}

}  // namespace

void for_each_piece(const Tensor& x, int64_t axis,
                    const std::function<void(int64_t, int64_t)>& visit) {
  if (x.size() == 0) return;
  const int64_t length = x.dim(axis);
  const int64_t step = std::max<int64_t>(kPieceElements / (x.size() / length), 1);
  for (int64_t first = 0; first < length; first += step)
    visit(first, std::min(step, length - first));
}

Tensor with_own_storage(const Tensor& part) {
  return Tensor::borrow(part.storage(), part.address(), part.shape(), part.dtype());
}

Tensor over_grids(const Tensor& x, const Grids& grids, int64_t axis, int64_t block, DType dtype,
                  const GridArithmetic& arithmetic) {
  Shape blocks = x.shape();
  if (block > 0) {
    axis = normalize_axis(axis, x.rank());
    blocks[axis] = divide_up(blocks[axis], block);
  }
  const auto laid_out = [&](const Tensor& parameter) {
    if (!parameter.defined()) return Tensor::scalar(0.0F);
    if (block > 0 && parameter.shape() == blocks) return parameter;
    Tensor spread = spread_over(x, parameter, axis, block);
    while (spread.rank() > 0 && spread.rank() < x.rank()) spread = unsqueeze(spread, 0);
    return spread;
  };
  const GridOperands whole{empty_like(x, x.shape(), dtype), x, laid_out(grids.scale),
                           laid_out(grids.zero_point)};
  if (x.size() == 0) return whole.result;
  if (block == 0) {
    fill_by_pieces(whole, arithmetic);
    return whole.result;
  }
  const int64_t complete = x.dim(axis) / block;
  const int64_t rest = x.dim(axis) % block;
  if (complete > 0)
    fill_by_pieces(with_block_axis(whole, axis, block, 0, complete, block), arithmetic);
  if (rest > 0) fill_by_pieces(with_block_axis(whole, axis, block, complete, 1, rest), arithmetic);
  return whole.result;
}

}  // namespace wring
