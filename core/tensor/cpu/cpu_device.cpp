#include <cstring>

#include "core/base/error.h"
#include "core/tensor/cpu/block_pool.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/device.h"

namespace wring {
namespace {

class CpuDevice final : public Device {
 public:
  std::string name() const override { return "cpu"; }

  void* allocate(size_t bytes) override { return pool_.allocate(bytes); }
  void release(void* block, size_t bytes) override { pool_.release(block, bytes); }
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

  void matmul(const Tensor&, const Tensor&, const Epilogue&, const Tensor&) override {
    throw Error("no matmul");
  }
  void conv(const Tensor&, const Tensor&, const Window&, int64_t, const Epilogue&,
            const Tensor&) override {
    throw Error("no conv");
  }
  void conv_grad_input(const Tensor&, const Tensor&, const Window&, int64_t,
                       const Tensor&) override {
    throw Error("no conv_grad_input");
  }
  void pool(const Tensor&, const Pooling&, const Tensor&, const Tensor&) override {
    throw Error("no pool");
  }
  std::unique_ptr<HistogramCounter> make_histogram() override { throw Error("no histogram"); }

 private:
  cpu::BlockPool pool_;
};

}  // namespace

Device& host() {
  // Never destroyed, so that tensors in static storage may outlive main().
  static Device* const device = new CpuDevice;
  return *device;
}

}  // namespace wring
