// Operators that combine the elements along axes.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Axes = std::vector<int64_t>;
using Builder = std::function<Kernel(NodeReader&)>;
// Keeps the reduced axes.
using Reducer = std::function<Tensor(Tensor x, const Axes& axes)>;

Tensor sum(const Tensor& x, const Axes& axes) { return reduce(ReduceOp::kSum, x, axes); }

Tensor energy(Tensor x, const Axes& axes) { return sum_of_squares(std::move(x), axes); }

Tensor l1_norm(Tensor x, const Axes& axes) { return sum(map(MapOp::kAbs, std::move(x)), axes); }

Tensor l2_norm(Tensor x, const Axes& axes) {
  return map(MapOp::kSqrt, sum_of_squares(std::move(x), axes));
}

Tensor log_sum(const Tensor& x, const Axes& axes) { return map(MapOp::kLog, sum(x, axes)); }

Tensor log_sum_exp(Tensor x, const Axes& axes) {
  if (!is_floating(x.dtype())) x = cast(std::move(x), DType::kFloat64);
  const Tensor greatest = reduce(ReduceOp::kMax, detach(x), axes);  // cancels out
  const Tensor shift =
      map(MapOp::kSelect, map(MapOp::kIsInf, greatest), full({}, 0, x.dtype()), greatest);
  return log_sum(map(MapOp::kExp, std::move(x) - shift), axes) + shift;
}

Tensor drop_axes(const Tensor& x, const Axes& axes) {
  Shape shape = x.shape();
  for (const int64_t axis : axes) shape[normalize_axis(axis, x.rank())] = -1;
  std::erase(shape, -1);
  return reshape(x, std::move(shape));
}

// The axes were an attribute before they became an input.
Builder reduction(const Reducer& reducer) {
  return [=](NodeReader& node) -> Kernel {
    const auto fixed_axes = node.get<Axes>("axes", {});
    const bool keep_axes = node.flag("keepdims", true);
    const bool none_means_all = !node.flag("noop_with_empty_axes", false);
    return [=](Tensors& inputs) {
      const Tensor given = optional_input(inputs, 1);
      Axes axes = given.defined() ? given.to_vector<int64_t>() : fixed_axes;
      if (axes.empty() && none_means_all) axes = all_axes(inputs[0]);
      const DType dtype = inputs[0].dtype();
      const Tensor result = cast(reducer(std::move(inputs[0]), axes), dtype);
      return single(keep_axes ? result : drop_axes(result, axes));
    };
  };
}

Builder primitive(ReduceOp op) {
  return reduction([=](const Tensor& x, const Axes& axes) { return reduce(op, x, axes); });
}

// Keeps what lies between the steps of `reducer` from overflowing a narrow type.
Builder composed(const Reducer& reducer) {
  return reduction([=](Tensor x, const Axes& axes) {
    const DType working = compute_type(x.dtype());
    return reducer(cast(std::move(x), working), axes);
  });
}

Tensor reversed(const Tensor& x, int64_t axis) {
  return slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1);
}

Builder arg_reduction(ReduceOp op) {
  return [=](NodeReader& node) -> Kernel {
    const auto axis = node.get<int64_t>("axis", 0);
    const bool keep_axes = node.flag("keepdims", true);
    const bool last = node.flag("select_last_index", false);
    return [=](Tensors& inputs) {
      const Tensor& x = inputs[0];
      if (!last) return single(reduce(op, x, {axis}, keep_axes));
      return single(Tensor::scalar(x.dim(axis) - 1) -
                    reduce(op, reversed(x, axis), {axis}, keep_axes));
    };
  };
}

// `x` is a row-major matrix. Each row becomes its combination with the rows before it.
template <typename T>
void accumulate_rows(MapOp op, Tensor& x) {
  const std::span<T> values = x.mutable_values<T>();
  const auto columns = static_cast<size_t>(x.dim(1));
  for (size_t i = columns; i < values.size(); ++i) {
    const T before = values[i - columns];
    values[i] = op == MapOp::kAdd ? before + values[i] : before * values[i];
  }
}

// Along the first axis, on the host. Unsigned arithmetic wraps, and serves every integer type.
Tensor scan(MapOp op, const Tensor& x, bool exclusive) {
  const bool floating = is_floating(x.dtype());
  Tensor result = Tensor::empty(x.shape(), floating ? DType::kFloat64 : DType::kUInt64);
  if (x.size() == 0) return result;
  const int64_t shift = exclusive ? 1 : 0;
  const int64_t count = x.dim(0) - shift;
  assign(slice(result, 0, 0, shift), Tensor::scalar(op == MapOp::kAdd ? 0.0 : 1.0));
  assign(slice(result, 0, shift, count), slice(x, 0, 0, count));
  Tensor rows = reshape(result, {x.dim(0), -1});
  if (floating) {
    accumulate_rows<double>(op, rows);
  } else {
    accumulate_rows<uint64_t>(op, rows);
  }
  return result;
}

Tensor scan_along(MapOp op, const Tensor& x, int64_t axis, bool exclusive, bool reverse) {
  const auto orient = [=](const Tensor& rows) { return reverse ? reversed(rows, 0) : rows; };
  const Tensor scanned = orient(scan(op, orient(swap_axes(x, 0, axis)), exclusive));
  Tensor result = empty_like(x, x.shape(), x.dtype());
  assign(result, swap_axes(scanned, 0, axis));
  return result;
}

Builder cumulative(MapOp op) {
  return [=](NodeReader& node) -> Kernel {
    const bool exclusive = node.flag("exclusive", false);
    const bool reverse = node.flag("reverse", false);
    return [=](Tensors& inputs) {
      const auto axis = inputs[1].item<int64_t>();
      Tensor result = scan_along(op, detach(inputs[0]), axis, exclusive, reverse);
      if (op != MapOp::kAdd) return single(std::move(result));
      return single(with_gradient(std::move(result), {inputs[0]}, [=](const Tensor& gradient) {
        return single(scan_along(op, gradient, axis, exclusive, !reverse));
      }));
    };
  };
}

// By Gaussian elimination with partial pivoting, which overwrites the matrix.
double determinant(double* matrix, int64_t size) {
  double result = 1;
  for (int64_t column = 0; column < size; ++column) {
    double* top = matrix + column * size;
    double* pivot = top;
    for (double* row = top; row < matrix + size * size; row += size) {
      if (std::abs(row[column]) > std::abs(pivot[column])) pivot = row;
    }
    if (pivot[column] == 0) return 0;
    result *= pivot == top ? pivot[column] : -pivot[column];
    if (pivot != top) std::swap_ranges(top, top + size, pivot);
    for (double* row = top + size; row < matrix + size * size; row += size) {
      const double factor = row[column] / top[column];
      for (int64_t i = column; i < size; ++i) row[i] -= factor * top[i];
    }
  }
  return result;
}

Kernel build_det(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const Tensor& x = inputs[0];
    if (x.rank() < 2 || x.dim(-1) != x.dim(-2)) throw InputError("expected square matrices");
    const int64_t size = x.dim(-1);
    std::vector<double> matrices = x.to_vector<double>();
    Tensor result = Tensor::empty({x.shape().begin(), x.shape().end() - 2}, DType::kFloat64);
    double* matrix = matrices.data();
    for (double& value : result.mutable_values<double>()) {
      value = determinant(matrix, size);
      matrix += size * size;
    }
    return single(cast(std::move(result), x.dtype()));
  };
}

}  // namespace

OperatorTable reduction_operators() {
  return {
      {"ArgMax", arg_reduction(ReduceOp::kArgMax)},
      {"ArgMin", arg_reduction(ReduceOp::kArgMin)},
      {"CumProd", cumulative(MapOp::kMul)},
      {"CumSum", cumulative(MapOp::kAdd)},
      {"Det", build_det},
      {"ReduceL1", composed(l1_norm)},
      {"ReduceL2", composed(l2_norm)},
      {"ReduceLogSum", composed(log_sum)},
      {"ReduceLogSumExp", composed(log_sum_exp)},
      {"ReduceMax", primitive(ReduceOp::kMax)},
      {"ReduceMean", reduction([](const Tensor& x, const Axes& axes) { return mean(x, axes); })},
      {"ReduceMin", primitive(ReduceOp::kMin)},
      {"ReduceProd", primitive(ReduceOp::kProduct)},
      {"ReduceSum", primitive(ReduceOp::kSum)},
      {"ReduceSumSquare", composed(energy)},
  };
}

}  // namespace wring
