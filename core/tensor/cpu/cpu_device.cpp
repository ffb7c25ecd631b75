#include <malloc.h>

#include <cstring>

#include "core/tensor/bit_fields.h"
#include "core/tensor/cpu/block_pool.h"
#include "core/tensor/cpu/layers.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/device.h"
#include "core/tensor/idle_memory.h"

namespace wring {
namespace {

class CpuDevice final : public Device {
 public:
  std::string name() const override { return "cpu"; }

  void* allocate(size_t bytes) override { return pool_.allocate(bytes); }
  void release(void* block, size_t bytes) override { pool_.release(block, bytes); }
  bool has_room_for(int64_t /*bytes*/) override { return true; }
  void transfer(void* destination, const void* source, size_t bytes) override {
    std::memcpy(destination, source, bytes);
  }

  void map(MapOp op, const Tensors& inputs, const MapScalars& scalars,
           const Tensor& output) override {
    cpu::map(op, inputs, scalars, output);
  }
  void reduce(ReduceOp op, const Tensor& input, const Tensor& output) override {
    cpu::reduce(op, input, output);
  }
  void gather(const Tensor& input, const Tensor& indices, int64_t axis,
              const Tensor& output) override {
    cpu::gather(input, indices, axis, output);
  }
  void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
               const Tensor& output) override {
    cpu::scatter(op, updates, indices, axis, output);
  }

  bool has_bfloat16() const override { return cpu::has_bfloat16(); }

  void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
              const Tensor& output) override {
    cpu::matmul(a, b, epilogue, output);
  }
  void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
            const Epilogue& epilogue, const Tensor& output) override {
    cpu::conv(input, weight, window, groups, epilogue, output);
  }
  void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                       int64_t groups, const Tensor& output) override {
    cpu::conv_grad_input(gradient, weight, window, groups, output);
  }
  void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                        int64_t groups, const Tensor& output) override {
    cpu::conv_grad_weight(input, gradient, window, groups, output);
  }
  void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
            const Tensor& indices) override {
    cpu::pool(input, pooling, output, indices);
  }
  void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                 const Tensor& output) override {
    cpu::pool_grad(gradient, indices, pooling, output);
  }
  std::unique_ptr<HistogramCounter> make_histogram() override { return cpu::make_histogram(); }
  void round_strip(const GridRules& rules, const Strip& strip) override {
    cpu::round_strip(rules, strip);
  }
  void look_up_codes(const Tensor& blocks, const Tensor& codes, const Tensor& values,
                     const Tensor& output) override {
    const auto job = LookUpJob::of(blocks, codes, values, output, &Tensor::address);
    for (int64_t index = 0; index < output.size(); ++index) job(index);
  }

  bool softmax(const Tensor& input, const Tensor& output) override {
    return cpu::softmax(input, output);
  }
  bool layer_norm(const Tensor& input, const Tensor& scale, const Tensor& bias, float epsilon,
                  const Tensor& output) override {
    return cpu::layer_norm(input, scale, bias, epsilon, output);
  }

  void release_idle() { pool_.release_idle(); }

 private:
  cpu::BlockPool pool_;
};

}  // namespace

Device& host() {
  // Never destroyed, so that tensors in static storage may outlive main().
  static Device* const device = new CpuDevice;
  return *device;
}

void release_idle_memory() {
  static_cast<CpuDevice&>(host()).release_idle();
  malloc_trim(0);
}

}  // namespace wring
