#pragma once

#include <optional>

#include "core/tensor/map_op.h"
#include "core/tensor/precision.h"
#include "core/tensor/tensor.h"

// The heavy operations of a network, under the conventions of math.h. They take any floating type
// and compute in float32, or as a PrecisionScope says. Spatial operations take [N, C, ...] with one
// to three spatial axes, in any strides, and return channels-last.
namespace wring {

// One entry for each spatial axis.
struct Window {
  std::vector<int64_t> strides;
  std::vector<int64_t> dilations;  // 1 is dense
  std::vector<int64_t> pads_before;
  std::vector<int64_t> pads_after;
};

// `input`, with each spatial size replaced by the number of places that the window takes.
// `round_up` is as in Pooling.
Shape windowed_shape(const Shape& input, const Shape& kernel, const Window& window,
                     bool round_up = false);

struct Activation {
  MapOp op;  // any function of one input
  MapScalars scalars;
};

// Applied to a product in this order; every part is optional. Unlike map, a fused kRelu, kClamp or
// kHardSigmoid may turn a NaN into one of its bounds.
struct Epilogue {
  Tensor bias;      // one value for each output channel or column
  Tensor residual;  // broadcast to the result; overwritten if it is its storage's only owner
  std::optional<Activation> activation;
};

// NumPy's matmul, for integers too. A frozen `b` is packed once.
Tensor matmul(const Tensor& a, const Tensor& b, Epilogue epilogue = {});

// For solvers: the float32 product of two matrices of any floating types. Parts of larger matrices
// are not copied, and no gradient passes. The second adds it to the row-major `sum`, in place.
Tensor multiply(const Tensor& a, const Tensor& b, Precision precision);
void add_product(const Tensor& sum, const Tensor& a, const Tensor& b, Precision precision);

// `weight` is [output channels, input channels / groups, kernel...]; if frozen, it is packed once.
Tensor conv(const Tensor& x, const Tensor& weight, const Window& window, int64_t groups,
            Epilogue epilogue = {});

// The gradient of conv with respect to an input of `input_shape`; also transposed convolution.
Tensor conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                       int64_t groups, const Shape& input_shape);

// The gradient of conv with respect to a weight of `weight_shape`; row-major.
Tensor conv_grad_weight(const Tensor& x, const Tensor& gradient, const Window& window,
                        int64_t groups, const Shape& weight_shape);

enum class PoolOp : uint8_t { kMax, kAverage, kAverageWithPadding };

struct Pooling {
  PoolOp op;
  std::vector<int64_t> kernel;
  Window window;
  bool round_up = false;  // keeps a last, partial window unless it starts in the padding
};

// kMax also takes integers of up to 16 bits. If `indices` is given, it receives the row-major
// position of each maximum among the input's spatial positions, as int64.
Tensor pool(const Tensor& x, const Pooling& pooling, Tensor* indices = nullptr);

// The gradient of pool with respect to an input of `input_shape`. kMax needs pool's `indices`.
Tensor pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                 const Shape& input_shape);

Tensor softmax(const Tensor& x, int64_t axis);

// Normalizes over the last axis. `scale` and `bias` are optional vectors of its length.
Tensor layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon);

}  // namespace wring
