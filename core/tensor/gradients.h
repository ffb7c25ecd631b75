#pragma once

#include <utility>

#include "core/tensor/autodiff.h"
#include "core/tensor/layers.h"

// How core/tensor's operations are recorded; for core/tensor alone.
namespace wring {

// The ways back to an operation's inputs; null for one that is not tracked.
using Links = std::vector<std::shared_ptr<GradientNode>>;

// Detaches `inputs`. Links hold no storage, so the operation may still work in place.
Links take_links(Tensors& inputs);
Tensor record(Tensor result, Links inputs, GradientRule rule);

// For a result that reads only part of `input`: the rule adds its gradient into `total`, which has
// the input's shape and may be overwritten. Many small reads then cost no more than their size.
using AccumulatingRule = std::function<Tensor(Tensor total, Tensor gradient)>;
Tensor with_accumulated_gradient(Tensor result, const Tensor& input, AccumulatingRule rule);

// The adjoint of broadcasting from `shape`.
Tensor sum_to(Tensor gradient, const Shape& shape);

// Throws if a gradient would be lost in `operation`, which has none.
void require_untracked(const Tensor& x, const char* operation);

// `result` holds the values of `x`: copied, converted, moved or broadcast.
Tensor tracked_copy(Tensor result, const Tensor& x);
// `result` holds them in the same row-major order, under another shape.
Tensor tracked_reshape(Tensor result, const Tensor& x);

// Each of these is the operation of that name, for when one of its inputs is tracked.
Tensor tracked_permute(const Tensor& x, const std::vector<int64_t>& order);
Tensor tracked_slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step);
Tensor tracked_concatenate(const Tensors& parts, int64_t axis);
Tensor tracked_pad(const Tensor& x, const Shape& before, const Shape& after, const Tensor& value);
Tensor tracked_reduce(ReduceOp op, const Tensor& x, const std::vector<int64_t>& axes,
                      bool keep_axes);
Tensor tracked_gather(const Tensor& x, const Tensor& indices, int64_t axis);
Tensor tracked_scatter(ScatterOp op, Tensor x, const Tensor& indices, const Tensor& updates,
                       int64_t axis);
Tensor tracked_map(MapOp op, Tensors inputs, const MapScalars& scalars);
Tensor tracked_matmul(const Tensor& a, const Tensor& b, Epilogue epilogue);  // of matrices
Tensor tracked_conv(const Tensor& x, const Tensor& weight, const Window& window, int64_t groups,
                    Epilogue epilogue);
Tensor tracked_conv_grad_input(const Tensor& x, const Tensor& weight, const Window& window,
                               int64_t groups, const Shape& shape);
Tensor tracked_pool(const Tensor& x, const Pooling& pooling, Tensor* indices);
Tensor tracked_softmax(const Tensor& x, int64_t axis);
Tensor tracked_layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon);

// What the gradient of a function of one input is computed from.
enum class Saved : uint8_t { kNothing, kInput, kOutput };
Saved saved_by(const Activation& activation);
Tensor activation_gradient(const Activation& activation, const Tensor& saved, Tensor gradient);

}  // namespace wring
