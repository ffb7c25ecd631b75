#include "core/base/error.h"
#include "core/tensor/device.h"
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

Shape with_size(Shape shape, int64_t axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

// The shape that `listed` and `x` broadcast to, on every axis but `axis`.
Shape indexed_shape(const Tensor& x, const Shape& listed, int64_t axis) {
  if (std::ssize(listed) > x.rank()) {
    throw InputError("indices {} have more dimensions than the data {}", to_string(listed),
                     to_string(x.shape()));
  }
  return broadcast_shapes(with_size(x.shape(), axis, 1), listed);
}

}  // namespace

Tensor normalize_indices(const Tensor& indices, int64_t size) {
  if (is_floating(indices.dtype()) || indices.dtype() == DType::kBool) {
    throw InputError("indices must be integers, got {}", name_of(indices.dtype()));
  }
  Tensor wide = cast(indices, DType::kInt64);
  if (wide.size() == 0) return wide;
  const auto least = reduce(ReduceOp::kMin, wide, all_axes(wide)).item<int64_t>();
  const auto greatest = reduce(ReduceOp::kMax, wide, all_axes(wide)).item<int64_t>();
  if (least < -size || greatest >= size) {
    throw InputError("index {} is out of range for an axis of size {}",
                     greatest >= size ? greatest : least, size);
  }
  return least < 0 ? map(MapOp::kMod, std::move(wide), Tensor::scalar(size)) : wide;
}

Tensor take(const Tensor& x, const Tensor& indices, int64_t axis) {
  axis = normalize_axis(axis, x.rank());
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  return reshape(gather(x, along_axis(indices, axis, x.rank()), axis), std::move(shape));
}

Tensor gather(const Tensor& x, const Tensor& indices, int64_t axis) {
  axis = normalize_axis(axis, x.rank());
  if (is_tracked(x)) return tracked_gather(x, indices, axis);
  Device& device = common_device({x, indices});
  const Shape shape = indexed_shape(x, indices.shape(), axis);
  const Tensor positions = to_device(normalize_indices(indices, x.dim(axis)), device);
  const Tensor source = broadcast_to(to_device(x, device), with_size(shape, axis, x.dim(axis)));
  Tensor result = empty_like(source, shape, x.dtype());
  if (result.size() > 0) device.gather(source, broadcast_to(positions, shape), axis, result);
  return result;
}

Tensor scatter(ScatterOp op, Tensor x, const Tensor& indices, const Tensor& updates, int64_t axis) {
  axis = normalize_axis(axis, x.rank());
  if (is_tracked(x) || is_tracked(updates)) {
    return tracked_scatter(op, std::move(x), indices, updates, axis);
  }
  const DType dtype = x.dtype();
  if (updates.dtype() != dtype) {
    throw InputError("cannot scatter {} into {}", name_of(updates.dtype()), name_of(dtype));
  }
  Device& device = common_device({x, indices, updates});
  const DType working = op == ScatterOp::kAssign ? dtype : compute_type(dtype);
  const int64_t count =
      indexed_shape(x, broadcast_shapes(indices.shape(), updates.shape()), axis)[axis];
  const Shape shape = with_size(x.shape(), axis, count);
  const Tensor positions =
      broadcast_to(to_device(normalize_indices(indices, x.dim(axis)), device), shape);
  const Tensor values = broadcast_to(to_device(cast(updates, working), device), shape);
  if (values.size() == 0) return x;

  x = to_device(x, device);
  Tensor result = working == dtype && is_reusable(x) ? x : empty_like(x, x.shape(), working);
  if (result.storage() != x.storage()) assign(result, x);
  device.scatter(op, values, positions, axis, result);
  return cast(std::move(result), dtype);
}

}  // namespace wring
