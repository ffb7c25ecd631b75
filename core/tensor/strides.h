#pragma once

#include "core/tensor/tensor.h"

// Reasoning about memory order, for core/tensor and its devices.
namespace wring {

// The axes from outermost in memory to innermost. Those that the strides say nothing about (size
// one, or broadcast) keep their place.
std::vector<int64_t> memory_order(const Tensor& x);
std::vector<int64_t> inverse_order(const std::vector<int64_t>& order);

// Whether the elements fill a block of memory upwards from address(), in any order of axes.
bool is_dense(const Tensor& x);

// Whether `x` may be overwritten: it is dense and the only owner of storage that is not frozen.
bool is_reusable(const Tensor& x);

// Rewrites views of one shape to the fewest axes, at least one, in the memory order of the first.
// Elements that had the same index still do.
void merge_axes(Tensors& views);

// The device of the first tensor that is not on the host, or else the host.
Device& common_device(const Tensors& tensors);

}  // namespace wring
