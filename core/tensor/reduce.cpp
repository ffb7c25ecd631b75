#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <numeric>

#include "core/base/error.h"
#include "core/tensor/device.h"
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

std::vector<bool> mark_axes(const Tensor& x, const std::vector<int64_t>& axes) {
  std::vector<bool> marked(x.shape().size());
  for (const int64_t axis : axes) {
    auto mark = marked[normalize_axis(axis, x.rank())];
    if (mark) throw InputError("axes {} name one axis twice", axes);
    mark = true;
  }
  return marked;
}

Tensor identity_of(ReduceOp op, DType dtype) {
  if (op == ReduceOp::kSum || op == ReduceOp::kAbsMax) return Tensor::scalar(0.0);
  if (op == ReduceOp::kProduct) return Tensor::scalar(1.0);
  if (gives_index(op)) throw InputError("an empty axis has no least or greatest element");
  const bool highest = op == ReduceOp::kMin;
  if (is_floating(dtype) || size_of(dtype) == 8) {
    // Conversion to a 64-bit integer saturates.
    return Tensor::scalar((highest ? 1 : -1) * std::numeric_limits<double>::infinity());
  }
  return Tensor::scalar(highest ? range_of(dtype).highest : range_of(dtype).lowest);
}

// Reduces the axes in [first, end) of a row-major tensor to size one.
Tensor reduce_run(ReduceOp op, const Tensor& x, int64_t first, int64_t end) {
  Shape shape = x.shape();
  const int64_t outer = element_count({shape.begin(), shape.begin() + first});
  const int64_t inner = element_count({shape.begin() + end, shape.end()});
  std::fill(shape.begin() + first, shape.begin() + end, 1);
  Tensor result = Tensor::empty(shape, gives_index(op) ? DType::kInt64 : x.dtype(), x.device());
  x.device().reduce(op, reshape(x, {outer, -1, inner}), reshape(result, {outer, inner}));
  return result;
}

// One pass for each run of marked axes that are neighbours in memory.
Tensor reduce_marked(ReduceOp op, const Tensor& x, const std::vector<bool>& marked) {
  const std::vector<int64_t> order = memory_order(x);
  Tensor result = row_major(cast(permute(x, order), compute_type(x.dtype())));
  for (int64_t first = 0; first < x.rank(); ++first) {
    if (!marked[order[first]]) continue;
    int64_t end = first + 1;
    while (end < x.rank() && (marked[order[end]] || result.dim(end) == 1)) ++end;
    result = reduce_run(op, result, first, end);
    first = end;
  }
  return permute(result, inverse_order(order));
}

}  // namespace

Tensor reduce(ReduceOp op, const Tensor& x, const std::vector<int64_t>& axes, bool keep_axes) {
  if (gives_index(op) && axes.size() != 1) throw InputError("expected one axis, got {}", axes);
  if (axes.empty()) return op == ReduceOp::kAbsMax ? map(MapOp::kAbs, x) : x;
  if (is_tracked(x)) return tracked_reduce(op, x, axes, keep_axes);
  const std::vector<bool> marked = mark_axes(x, axes);
  const DType dtype = gives_index(op) ? DType::kInt64 : x.dtype();
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (keep_axes || !marked[axis]) shape.push_back(marked[axis] ? 1 : x.shape()[axis]);
  }
  if (x.size() > 0) return reshape(cast(reduce_marked(op, x, marked), dtype), shape);
  Tensor result = Tensor::empty(shape, dtype, x.device());
  if (result.size() > 0) assign(result, identity_of(op, dtype));
  return result;
}

Tensor mean(const Tensor& x, const std::vector<int64_t>& axes, bool keep_axes) {
  const DType working = compute_type(x.dtype());
  Tensor sum = reduce(ReduceOp::kSum, cast(x, working), axes, keep_axes);
  double count = 1;
  for (const int64_t axis : axes) count *= static_cast<double>(x.dim(axis));
  return cast(std::move(sum) / full({}, count, working, x.device()), x.dtype());
}

Tensor sum_of_squares(Tensor x, const std::vector<int64_t>& axes, bool keep_axes) {
  return reduce(ReduceOp::kSum, map(MapOp::kSquare, std::move(x)), axes, keep_axes);
}

Tensor sum_of_squares(Tensor x) {
  const std::vector<int64_t> axes = all_axes(x);
  return sum_of_squares(std::move(x), axes);
}

std::vector<int64_t> all_axes(const Tensor& x) {
  std::vector<int64_t> axes(x.shape().size());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

std::vector<int64_t> axes_but(const Tensor& x, int64_t kept) {
  std::vector<int64_t> axes = all_axes(x);
  std::erase(axes, kept);
  return axes;
}

}  // namespace wring
