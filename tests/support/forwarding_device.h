#pragma once

#include "core/tensor/device.h"

namespace wring::test {

// The CPU under another name and without its optional primitives. It exercises the composed
// defaults, and the moves between devices.
class ForwardingDevice : public Device {
 public:
  std::string name() const override { return "forwarding"; }
  void* allocate(size_t bytes) override { return host().allocate(bytes); }
  void release(void* block, size_t bytes) override { host().release(block, bytes); }
  void transfer(void* destination, const void* source, size_t bytes) override {
    host().transfer(destination, source, bytes);
  }
  void map(MapOp op, const Tensors& inputs, const MapScalars& scalars,
           const Tensor& output) override {
    host().map(op, inputs, scalars, output);
  }
  void reduce(ReduceOp op, const Tensor& input, const Tensor& output) override {
    host().reduce(op, input, output);
  }
  void gather(const Tensor& input, const Tensor& indices, int64_t axis,
              const Tensor& output) override {
    host().gather(input, indices, axis, output);
  }
  void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
               const Tensor& output) override {
    host().scatter(op, updates, indices, axis, output);
  }
  void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
              const Tensor& output) override {
    host().matmul(a, b, epilogue, output);
  }
  void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
            const Epilogue& epilogue, const Tensor& output) override {
    host().conv(input, weight, window, groups, epilogue, output);
  }
  void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                       int64_t groups, const Tensor& output) override {
    host().conv_grad_input(gradient, weight, window, groups, output);
  }
  void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                        int64_t groups, const Tensor& output) override {
    host().conv_grad_weight(input, gradient, window, groups, output);
  }
  void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
            const Tensor& indices) override {
    host().pool(input, pooling, output, indices);
  }
  void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                 const Tensor& output) override {
    host().pool_grad(gradient, indices, pooling, output);
  }
  std::unique_ptr<HistogramCounter> make_histogram() override { return host().make_histogram(); }
};

}  // namespace wring::test
