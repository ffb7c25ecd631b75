#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "core/tensor/histogram.h"
#include "core/tensor/layers.h"
#include "core/tensor/math.h"
#include "core/tensor/rounding/strip_job.h"

namespace wring {

// Memory, and the few primitives that every operation is built from. Threads may share a device.
//
// Only core/tensor calls the primitives. It has checked the arguments, broadcast them, moved them
// to this device, allocated the output, and dealt with empty tensors. Gradients are written above
// this interface, so they work on every device.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // Aligned to 64 bytes. Released blocks are kept for reuse.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* block, size_t bytes) = 0;
  // Whether so much more may stay in its memory for long, and leave room for the work.
  virtual bool has_room_for(int64_t bytes) = 0;
  // Each address is in this device's memory or the host's. Host memory is ready on return.
  virtual void transfer(void* destination, const void* source, size_t bytes) = 0;

  // All tensors have one shape, with axes sorted and merged so that the last is innermost in the
  // output. kCopy and kSelect take any type, logic takes bool, and arithmetic takes float32,
  // float64, int64 or uint64. `output` may be one of the inputs; with no inputs it is row-major.
  virtual void map(MapOp op, const Tensors& inputs, const MapScalars& scalars,
                   const Tensor& output) = 0;

  // Reduces the middle axis of `input` [outer, count, inner] into `output` [outer, inner]. Both
  // are row-major, and `input` has a type that arithmetic takes.
  virtual void reduce(ReduceOp op, const Tensor& input, const Tensor& output) = 0;

  // `indices` is int64, in range, and has the shape of `output` or `updates`; so has the indexed
  // tensor, but for `axis`. gather and kAssign take any type, the rest those of arithmetic.
  virtual void gather(const Tensor& input, const Tensor& indices, int64_t axis,
                      const Tensor& output) = 0;
  virtual void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
                       const Tensor& output) = 0;

  // Whether it multiplies bfloat16 faster than float32.
  virtual bool has_bfloat16() const = 0;

  // The rest take float32. If it has bfloat16, both operands of a product may be that instead; and
  // so may a convolution's images, to whose type it then rounds the weight. Spatial tensors are
  // channels-last. A residual is `output` itself.
  //
  // Operands have one rank, with batch axes of equal size or 1; either may be transposed. With no
  // batch axes, their rows may lie further apart than they are long.
  virtual void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue,
                      const Tensor& output) = 0;
  virtual void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
                    const Epilogue& epilogue, const Tensor& output) = 0;
  virtual void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                               int64_t groups, const Tensor& output) = 0;
  // `output` is row-major, and has the shape of the weight.
  virtual void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                                int64_t groups, const Tensor& output) = 0;
  // `indices` may be undefined.
  virtual void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
                    const Tensor& indices) = 0;
  // `output` has the shape of pool's input. `indices` are pool's for kMax, and otherwise undefined.
  virtual void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
                         const Tensor& output) = 0;
  virtual std::unique_ptr<HistogramCounter> make_histogram() = 0;

  virtual void round_strip(const GridRules& rules, const Strip& strip) = 0;
  // All are row-major, and each row of the uint8 `codes` is a ScatteredCode.
  virtual void look_up_codes(const Tensor& blocks, const Tensor& codes, const Tensor& values,
                             const Tensor& output) = 0;

  // Optional, over the rows of a row-major matrix. A device that returns false gets them composed
  // from map and reduce.
  virtual bool softmax(const Tensor& /*input*/, const Tensor& /*output*/) { return false; }
  virtual bool layer_norm(const Tensor& /*input*/, const Tensor& /*scale*/, const Tensor& /*bias*/,
                          float /*epsilon*/, const Tensor& /*output*/) {
    return false;
  }
};

// Work that the calling thread gives the CPU device is spread over `count` threads; the default is
// one. With one, results depend on nothing but the inputs, the build and the model of CPU.
void set_cpu_threads(int count);

// While it lives, the calling thread's results are the same for any such count: products are cut
// into tiles by their shapes alone, and each tile and each convolution has one thread.
class SteadyKernels {
 public:
  SteadyKernels();
  ~SteadyKernels();
  SteadyKernels(const SteadyKernels&) = delete;
  SteadyKernels& operator=(const SteadyKernels&) = delete;
};

// The CPU device's libraries and instruction set, for --version and for noticing mixed hardware.
std::string describe_cpu();

}  // namespace wring
