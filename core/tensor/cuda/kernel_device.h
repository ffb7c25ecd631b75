#pragma once

#include <functional>

#include "core/tensor/cuda/bodies.h"
#include "core/tensor/cuda/tally.h"
#include "core/tensor/device.h"

namespace wring::cuda {

// Evenly spaced row-major matrices, or the transposes of such.
struct Matrices {
  void* data;
  bool transposed;
  int64_t row_length;  // as stored
  int64_t spacing;
};

// output = a b, for each of `batches`. The output is not transposed.
struct Product {
  Matrices a, b, output;
  int64_t batches, rows, columns, depth;
  DType operands;  // float32 or bfloat16; the output is float32
};

// All three tensors are channels-last and of one type, float32 or bfloat16, with two or three
// spatial axes, and the number of groups follows from their shapes. The padding is the same on both
// sides, and less than the kernel spans.
struct Convolution {
  // Which tensor is computed from the other two. For `x` and `weight`, it and `y` are gradients.
  enum class Result : uint8_t { kY, kX, kWeight };

  Result result;
  Tensor x, weight, y;
  Shape strides, dilations, pads;
};

// The part of the CUDA device that needs no CUDA: it turns each primitive into launches of bodies,
// products and convolutions. The GPU supplies those and the memory, and so does a stand-in in
// tests.
class KernelDevice : public Device {
 public:
  void map(MapOp op, const Tensors& inputs, const MapScalars& scalars, const Tensor& output) final;
  void reduce(ReduceOp op, const Tensor& input, const Tensor& output) final;
  void gather(const Tensor& input, const Tensor& indices, int64_t axis, const Tensor& output) final;
  void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
               const Tensor& output) final;
  void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
              const Tensor& output) final;
  void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
            const Epilogue& epilogue, const Tensor& output) final;
  void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                       int64_t groups, const Tensor& output) final;
  void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                        int64_t groups, const Tensor& output) final;
  void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
            const Tensor& indices) final;
  void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                 const Tensor& output) final;
  std::unique_ptr<HistogramCounter> make_histogram() final;
  void round_strip(const GridRules& rules, const Strip& strip) final;
  void look_up_codes(const Tensor& blocks, const Tensor& codes, const Tensor& values,
                     const Tensor& output) final;

 protected:
  // Work runs in the order of these calls, but perhaps after they return.
  virtual void launch(const Body& body, int64_t count) = 0;
  virtual void count_values(const float* values, int64_t count, HistogramCounts* counts) = 0;
  virtual void multiply(const Product& product) = 0;
  virtual void convolve(const Convolution& convolution) = 0;

  // Where a kernel finds `x`.
  virtual void* kernel_address(const Tensor& x) const { return x.address(); }

 private:
  class Counter;

  // Merges the axes of views of one shape, and visits parts of them that have at most `rank`.
  static void for_each_slab(Tensors views, int64_t rank,
                            const std::function<void(const Tensors&)>& visit);
  // Launches `body` on every element of `views`, filling in its walk.
  template <typename Walker>
  void launch_over(Tensors views, Walker body, int width = 1);
  // `views` are the output, then the inputs, which have type `dtype`.
  void launch_map(MapOp op, Tensors views, DType dtype, const MapScalars& scalars,
                  bool sums_inputs = false);
  Walk make_walk(const Tensors& views, int width) const;

  void multiply_matrices(const Tensor& a, const Tensor& b, const Tensor& output);
  // As convolve(), with a float32 result.
  void convolve_wide(Convolution call);
  // Has `compute` write a tensor like `output`, and puts that through the epilogue.
  void with_epilogue(const Epilogue& epilogue, int64_t channel_axis, const Tensor& output,
                     const std::function<void(const Tensor&)>& compute);
};

}  // namespace wring::cuda
