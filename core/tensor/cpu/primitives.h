#pragma once

#include "core/tensor/map_op.h"
#include "core/tensor/tensor.h"

// The CPU's element-wise, reducing and indexing primitives, under the contracts of Device.
namespace wring::cpu {

void map(MapOp op, const Tensors& inputs, const MapScalars& scalars, const Tensor& output);
void reduce(ReduceOp op, const Tensor& input, const Tensor& output);
void gather(const Tensor& input, const Tensor& indices, int64_t axis, const Tensor& output);
void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
             const Tensor& output);

}  // namespace wring::cpu
