// Operators that read or write elements by position.
#include <algorithm>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

Shape axes_between(const Tensor& x, int64_t first, int64_t end) {
  return {x.shape().begin() + first, x.shape().begin() + end};
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Tensor positions_along(const Tensor& x, int64_t axis) {
  return along_axis(iota(x.dim(axis), x.device()), axis, x.rank());
}

void require_shape(const char* name, const Tensor& x, const Shape& expected) {
  if (x.shape() != expected) {
    throw InputError("expected {} of shape {}, got {}", name, to_string(expected),
                     to_string(x.shape()));
  }
}

// Throws unless all of `values` lie in [0, highest].
void require_up_to(const char* name, const Tensor& values, int64_t highest) {
  for (const int64_t value : values.to_vector<int64_t>()) {
    if (value < 0 || value > highest)
      throw InputError("{} must be from 0 to {}, got {}", name, highest, value);
  }
}

ScatterOp read_reduction(NodeReader& node) {
  const std::string name = node.choice("reduction", {"none", "add", "mul", "min", "max"});
  if (name == "none") return ScatterOp::kAssign;
  if (name == "add") return ScatterOp::kAdd;
  if (name == "mul") return ScatterOp::kMultiply;
  return name == "min" ? ScatterOp::kMin : ScatterOp::kMax;
}

Kernel build_gather(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", 0);
  return [=](Tensors& inputs) { return single(take(inputs[0], inputs[1], axis)); };
}

// The corner of `x` that `indices` covers: on other axes than `axis`, it may be the smaller.
Tensor covered_part(Tensor x, const Tensor& indices, int64_t axis) {
  if (indices.rank() != x.rank()) throw InputError("the indices and the data differ in rank");
  for (const int64_t other : all_axes(x)) {
    if (other != normalize_axis(axis, x.rank())) x = slice(x, other, 0, indices.dim(other));
  }
  return x;
}

Kernel build_gather_elements(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", 0);
  return [=](Tensors& inputs) {
    return single(gather(covered_part(inputs[0], inputs[1], axis), inputs[1], axis));
  };
}

// `x`, with `corner` in place of its first elements along every axis.
Tensor with_corner(const Tensor& x, const Tensor& corner) {
  Shape margins = x.shape();
  for (const int64_t axis : all_axes(x)) margins[axis] -= corner.dim(axis);
  const auto enlarge = [&](const Tensor& part) {
    return pad(part, Shape(x.rank()), margins, full({}, 0, part.dtype()));
  };
  return map(MapOp::kSelect, enlarge(full(corner.shape(), 1, DType::kBool)), enlarge(corner), x);
}

Kernel build_scatter_elements(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", 0);
  const ScatterOp op = read_reduction(node);
  return [=](Tensors& inputs) {
    Tensor& x = inputs[0];
    require_shape("updates", inputs[2], inputs[1].shape());
    if (covered_part(x, inputs[1], axis).shape() == x.shape()) {
      return single(scatter(op, std::move(x), inputs[1], inputs[2], axis));
    }
    const Tensor corner = covered_part(x, inputs[1], axis);
    return single(with_corner(x, scatter(op, corner, inputs[1], inputs[2], axis)));
  };
}

// The slices of a tensor that index tuples name, as rows of that tensor seen as a matrix.
struct NamedRows {
  Shape matrix;
  Tensor rows;   // [tuples, 1]
  Shape slices;  // the shape of all named slices together
};

NamedRows find_rows(const Tensor& x, const Tensor& tuples, int64_t batch_axes) {
  if (batch_axes < 0 || batch_axes >= tuples.rank() || batch_axes + tuples.dim(-1) > x.rank() ||
      axes_between(x, 0, batch_axes) != axes_between(tuples, 0, batch_axes)) {
    throw InputError("the indices do not fit the data, with {} batch axes", batch_axes);
  }
  const int64_t end = batch_axes + tuples.dim(-1);
  const Shape listed = axes_between(tuples, 0, tuples.rank() - 1);
  Tensor rows = full(joined(listed, {1}), 0, DType::kInt64, tuples.device());
  for (int64_t axis = 0; axis < end; ++axis) {
    const Tensor index =
        axis < batch_axes ? positions_along(tuples, axis)
                          : normalize_indices(slice(tuples, -1, axis - batch_axes, 1), x.dim(axis));
    rows = map(MapOp::kMultiplyAdd, std::move(rows), Tensor::scalar(x.dim(axis)), index);
  }
  const Shape slice_shape = axes_between(x, end, x.rank());
  return {{element_count(axes_between(x, 0, end)), element_count(slice_shape)},
          reshape(rows, {rows.size(), 1}),
          joined(listed, slice_shape)};
}

Kernel build_gather_nd(NodeReader& node) {
  const auto batch_axes = node.get<int64_t>("batch_dims", 0);
  return [=](Tensors& inputs) {
    const NamedRows named = find_rows(inputs[0], inputs[1], batch_axes);
    return single(reshape(gather(reshape(inputs[0], named.matrix), named.rows, 0), named.slices));
  };
}

Kernel build_scatter_nd(NodeReader& node) {
  const ScatterOp op = read_reduction(node);
  return [=](Tensors& inputs) {
    const Shape shape = inputs[0].shape();
    const NamedRows named = find_rows(inputs[0], inputs[1], 0);
    require_shape("updates", inputs[2], named.slices);
    const Tensor updates = reshape(inputs[2], {named.rows.size(), named.matrix[1]});
    inputs[0] = reshape(inputs[0], named.matrix);
    return single(reshape(scatter(op, std::move(inputs[0]), named.rows, updates, 0), shape));
  };
}

Kernel build_tensor_scatter(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", -2);
  const bool circular = node.choice("mode", {"linear", "circular"}) == "circular";
  return [=](Tensors& inputs) {
    const Tensor& update = inputs[1];
    const int64_t capacity = inputs[0].dim(axis);
    Tensor positions = positions_along(update, axis);
    if (const Tensor starts = optional_input(inputs, 2); starts.defined()) {
      if (!circular) require_up_to("write_indices", starts, capacity - update.dim(axis));
      positions = std::move(positions) + along_axis(starts, 0, update.rank());
    }
    if (circular) positions = map(MapOp::kMod, std::move(positions), Tensor::scalar(capacity));
    return single(scatter(ScatterOp::kAssign, std::move(inputs[0]), positions, update, axis));
  };
}

Kernel build_reverse_sequence(NodeReader& node) {
  const auto batch_axis = node.get<int64_t>("batch_axis", 1);
  const auto time_axis = node.get<int64_t>("time_axis", 0);
  if (std::min(batch_axis, time_axis) != 0 || std::max(batch_axis, time_axis) != 1) {
    node.refuse("time_axis", "must be 0 or 1, and batch_axis the other");
  }
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    require_shape("sequence_lens", inputs[1], {x.dim(batch_axis)});
    require_up_to("sequence_lens", inputs[1], x.dim(time_axis));
    const Tensor lengths = along_axis(inputs[1], batch_axis, x.rank());
    const Tensor times = positions_along(x, time_axis);
    const Tensor sources =
        map(MapOp::kSelect, map(MapOp::kLess, times, lengths), lengths - times + -1.0, times);
    return single(gather(x, sources, time_axis));
  };
}

Kernel build_one_hot(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", -1);
  return [=](Tensors& inputs) {
    const auto depth = inputs[1].item<int64_t>();
    const Tensor& values = inputs[2];
    require_shape("values", values, {2});
    const Tensor given = unsqueeze(cast(inputs[0], DType::kInt64), axis);
    const Tensor is_negative = map(MapOp::kLess, given, Tensor::scalar(int64_t{0}));
    const Tensor indices = map(MapOp::kSelect, is_negative, given + Tensor::scalar(depth), given);
    const Tensor is_hot = map(MapOp::kEqual, indices, along_axis(iota(depth), axis, given.rank()));
    return single(map(MapOp::kSelect, is_hot, slice(values, 0, 1, 1), slice(values, 0, 0, 1)));
  };
}

// Which diagonal each element of x's last two axes lies on; those above the main one are positive.
Tensor diagonals(const Tensor& x) {
  return iota(x.dim(-1), x.device()) - unsqueeze(iota(x.dim(-2), x.device()), 1);
}

Kernel build_eye_like(NodeReader& node) {
  const auto diagonal = node.get<int64_t>("k", 0);
  const auto code = node.find<int64_t>("dtype");
  const auto dtype = code ? std::optional(dtype_from_onnx(*code)) : std::nullopt;
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    if (x.rank() != 2) throw InputError("expected a matrix");
    return single(cast(map(MapOp::kEqual, diagonals(x), Tensor::scalar(diagonal)),
                       dtype.value_or(x.dtype())));
  };
}

Kernel build_trilu(NodeReader& node) {
  const bool upper = node.flag("upper", true);
  return [=](Tensors& inputs) {
    const Tensor given = optional_input(inputs, 1);
    const Tensor edge = Tensor::scalar(given.defined() ? given.item<int64_t>() : 0);
    const Tensor diagonal = diagonals(inputs[0]);
    const Tensor kept = map(MapOp::kLessEqual, upper ? edge : diagonal, upper ? diagonal : edge);
    const Tensor zero = full({}, 0, inputs[0].dtype());
    return single(map(MapOp::kSelect, kept, std::move(inputs[0]), zero));
  };
}

}  // namespace

OperatorTable indexing_operators() {
  return {
      {"EyeLike", build_eye_like},
      {"Gather", build_gather},
      {"GatherElements", build_gather_elements},
      {"GatherND", build_gather_nd},
      {"OneHot", build_one_hot},
      {"ReverseSequence", build_reverse_sequence},
      {"ScatterElements", build_scatter_elements},
      {"ScatterND", build_scatter_nd},
      {"TensorScatter", build_tensor_scatter},
      {"Trilu", build_trilu},
  };
}

}  // namespace wring
