#pragma once

#include <functional>

#include "core/tensor/tensor.h"

// Reverse-mode gradients. An operation of layout.h, math.h or layers.h that is given a tracked
// tensor and gives a floating one records how to go back, and its result is tracked too. With no
// tracked input it records nothing. One thread builds a record and goes back through it.
//
// Step functions (kSign, kFloor, kCeil, kRound) have no slope, so their results are not tracked.
// kQuantize and kFakeQuantize instead pass gradients straight through their rounding. A tie in
// map's kMin or kMax goes to the first input; ties in a reduction share the gradient.
namespace wring {

// The same values, as a leaf that gradients can be asked for.
Tensor track(Tensor x);
inline bool is_tracked(const Tensor& x) { return x.gradient_node() != nullptr; }
bool any_tracked(const Tensors& tensors);
// The same values, with no way back.
Tensor detach(Tensor x);

// From the gradient of a result, those of its inputs, in order. One may be left undefined if it is
// zero or its input is not tracked. One that has the shape its input was broadcast to is summed.
// `gradient` has the result's shape, type, device and order of dimensions in memory.
using GradientRule = std::function<Tensors(Tensor gradient)>;

// `result`, which was computed from detached inputs, with `rule` as its way back to `inputs`.
Tensor with_gradient(Tensor result, const Tensors& inputs, GradientRule rule);

// `result`, which depends on a tracked tensor in a way that has no gradient. If backward() needs
// one, it throws InputError with `message`. Integers made from `result` stay marked like this, for
// when they become floats again; tests and indexing drop the mark.
Tensor with_refused_gradient(Tensor result, std::string message);

// Goes back from the scalar `loss`, freeing the record as it goes; rules run in the reverse of the
// order in which they were recorded. Calls `deliver` once for each of `leaves` as soon as its
// gradient is whole, with an undefined tensor if `loss` does not depend on it. Gradients may share
// storage with each other.
void backward(const Tensor& loss, const Tensors& leaves,
              const std::function<void(size_t leaf, Tensor gradient)>& deliver);

}  // namespace wring
