#pragma once

#include "core/tensor/map_op.h"
#include "core/tensor/tensor.h"

// Element-wise arithmetic, reductions and indexing, for every type.
//
// Inputs broadcast as in NumPy. Work runs on the device of any input that is not on the host.
// Results keep the order of dimensions in memory of their largest input. A tensor passed by value
// may be overwritten if it is its storage's only owner, so std::move what is no longer needed.
namespace wring {

// Inputs share one type, but for kSelect's condition and kPow's exponent. Tests give bool.
Tensor map(MapOp op, Tensor x, MapScalars scalars = {});
Tensor map(MapOp op, Tensor x, Tensor y);
Tensor map(MapOp op, Tensor x, Tensor y, Tensor z, MapScalars scalars = {});
// The same for any number of inputs, all of one type but for kSelect's condition.
Tensor map_list(MapOp op, Tensors inputs, const MapScalars& scalars = {});

// The scalars with which kClamp and the quantizing functions keep to `codes`.
inline MapScalars bounds_of(IntegerRange codes) {
  return {static_cast<double>(codes.lowest), static_cast<double>(codes.highest)};
}

// Returns `x` itself if it has that type. Floats become integers by truncation.
Tensor cast(Tensor x, DType dtype);

// The type that devices do arithmetic in for `dtype`: float32, float64, int64 or uint64.
DType compute_type(DType dtype);

Tensor full(Shape shape, double value, DType dtype, Device& device = host());
Tensor iota(int64_t count, Device& device = host());  // int64: 0, 1, ...
Tensor random_uniform(Shape shape, uint64_t seed, Device& device = host());

Tensor operator+(Tensor x, Tensor y);
Tensor operator-(Tensor x, Tensor y);
Tensor operator*(Tensor x, Tensor y);
Tensor operator/(Tensor x, Tensor y);
Tensor operator+(Tensor x, double y);
Tensor operator*(Tensor x, double y);

// Reduced axes stay, with size 1, unless `keep_axes` is false. No axes means no reduction, and no
// elements give the operation's identity. kArgMin and kArgMax take one axis, and give the first
// such index as int64. The order of a sum depends only on the shape and strides.
Tensor reduce(ReduceOp op, const Tensor& x, const std::vector<int64_t>& axes,
              bool keep_axes = true);
Tensor mean(const Tensor& x, const std::vector<int64_t>& axes, bool keep_axes = true);
Tensor sum_of_squares(Tensor x, const std::vector<int64_t>& axes, bool keep_axes = true);
Tensor sum_of_squares(Tensor x);  // of all its elements
std::vector<int64_t> all_axes(const Tensor& x);
std::vector<int64_t> axes_but(const Tensor& x, int64_t kept);  // `kept` counts from the front

// A negative index counts from the end of the axis; one out of range throws InputError.
//
// The indices as int64 in [0, size).
Tensor normalize_indices(const Tensor& indices, int64_t size);
// NumPy's take: `axis` is replaced by the axes of `indices`.
Tensor take(const Tensor& x, const Tensor& indices, int64_t axis);
// result[i, j, k] = x[i, indices[i, j, k], k] for axis 1. Other axes broadcast.
Tensor gather(const Tensor& x, const Tensor& indices, int64_t axis);
// The adjoint of gather: `x` with x[i, indices[i, j, k], k] combined with updates[i, j, k].
Tensor scatter(ScatterOp op, Tensor x, const Tensor& indices, const Tensor& updates, int64_t axis);

}  // namespace wring
