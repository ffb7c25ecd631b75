#include "tests/support/devices.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/base/error.h"
#include "core/tensor/cuda/gpu.h"
#include "core/tensor/cuda/kernel_device.h"
#include "core/tensor/layout.h"

namespace wring::test {
namespace {

// No process has memory at an address with this bit.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62U;
constexpr size_t kFenceBytes = 64;
constexpr unsigned char kPoison = 0xFF;  // NaN, or the index -1

std::atomic<int64_t> download_count = 0;

bool is_on_device(const void* address) {
  return (reinterpret_cast<uintptr_t>(address) & kDeviceBit) != 0;
}

unsigned char* flip(const void* address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<unsigned char*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

template <typename T>
T& element(const cuda::Matrices& matrices, int64_t batch, int64_t row, int64_t column) {
  if (matrices.transposed) std::swap(row, column);
  return static_cast<T*>(
      matrices.data)[batch * matrices.spacing + row * matrices.row_length + column];
}

class EmulatedGpu final : public cuda::KernelDevice {
 public:
  std::string name() const override { return "emulated"; }

  bool has_bfloat16() const override { return true; }

  void* allocate(size_t bytes) override {
    auto* block = static_cast<unsigned char*>(host().allocate(bytes + 2 * kFenceBytes));
    std::memset(block, kPoison, bytes + 2 * kFenceBytes);
    return flip(block + kFenceBytes);
  }

  void release(void* block, size_t bytes) override {
    unsigned char* start = flip(block);
    for (const unsigned char* fence : {start - kFenceBytes, start + bytes}) {
      if (std::count(fence, fence + kFenceBytes, kPoison) == kFenceBytes) continue;
      std::fputs("a kernel wrote outside its tensor\n", stderr);
      std::abort();
    }
    std::memset(start, kPoison, bytes);
    host().release(start - kFenceBytes, bytes + 2 * kFenceBytes);
  }

  // So that tests take both ways, and mix them.
  bool has_room_for(int64_t /*bytes*/) override { return ++questions_ % 3 != 0; }

  void transfer(void* destination, const void* source, size_t bytes) override {
    if (!is_on_device(destination)) ++download_count;
    std::memcpy(is_on_device(destination) ? flip(destination) : destination,
                is_on_device(source) ? flip(source) : source, bytes);
  }

 private:
  std::atomic<int> questions_ = 0;

  void* kernel_address(const Tensor& x) const override {
    if (&x.device() != this) throw Error("a kernel was given a tensor on {}", x.device().name());
    return flip(x.address());
  }

  void launch(const cuda::Body& body, int64_t count) override {
    if (count <= 0) throw Error("a launch must have threads");
    int64_t step = count * 5 / 8;
    while (std::gcd(step, count) != 1) ++step;
    std::visit(
        [&](const auto& run) {
          for (int64_t done = 0, index = count / 2; done < count; ++done) {
            run(index);
            index += index + step < count ? step : step - count;
          }
        },
        body);
  }

  void count_values(const float* values, int64_t count, cuda::HistogramCounts* counts) override {
    for (int64_t i = 0; i < count; ++i) {
      if (const int bin = counts->tally.note(values[i]); bin != cuda::kNoBin) ++counts->bins[bin];
    }
  }

  void multiply(const cuda::Product& product) override {
    const auto& [a, b, output, batches, rows, columns, depth, operands] = product;
    const auto read = [is_narrow = operands == DType::kBFloat16](const auto&... place) {
      return is_narrow ? element<scalar::BFloat16>(place...).value() : element<float>(place...);
    };
    // As cuBLAS demands.
    if (a.row_length < (a.transposed ? rows : depth) ||
        b.row_length < (b.transposed ? depth : columns) || output.transposed) {
      throw Error("the matrices' rows overlap");
    }
    for (int64_t line = 0; line < batches * rows; ++line) {
      const int64_t batch = line / rows;
      const int64_t row = line % rows;
      for (int64_t column = 0; column < columns; ++column) {
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k) {
          sum += double{read(a, batch, row, k)} * read(b, batch, k, column);
        }
        element<float>(output, batch, row, column) = static_cast<float>(sum);
      }
    }
  }

  // Like cuDNN, it takes the layout on trust.
  Tensor as_channels_last(const Tensor& x) const {
    Shape shape = x.shape();
    std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
    std::vector<int64_t> order = all_axes(x);
    std::rotate(order.begin() + 1, order.end() - 1, order.end());
    return permute(Tensor::borrow(nullptr, kernel_address(x), shape, x.dtype()), order);
  }

  void convolve(const cuda::Convolution& call) override {
    if (call.x.dtype() != call.weight.dtype() || call.x.dtype() != call.y.dtype()) {
      throw Error("the convolution's types do not agree");
    }
    const PrecisionScope as_given(Precision::kFloat32);
    const Window window{call.strides, call.dilations, call.pads, call.pads};
    const int64_t groups = call.x.dim(1) / call.weight.dim(1);
    const Tensor x = as_channels_last(call.x);
    const Tensor weight = as_channels_last(call.weight);
    const Tensor y = as_channels_last(call.y);
    Tensor result;
    Tensor output;
    if (call.result == cuda::Convolution::Result::kY) {
      result = wring::conv(x, weight, window, groups);
      output = call.y;
    } else if (call.result == cuda::Convolution::Result::kX) {
      result = wring::conv_grad_input(y, weight, window, groups, x.shape());
      output = call.x;
    } else {
      result = channels_last(wring::conv_grad_weight(x, y, window, groups, weight.shape()));
      output = call.weight;
    }
    if (result.shape() != output.shape()) throw Error("the convolution's shapes do not agree");
    transfer(output.address(), result.address(), result.byte_count());
  }
};

}  // namespace

Device& emulated_gpu() {
  static Device* const device = new EmulatedGpu;
  return *device;
}

int64_t emulated_downloads() { return download_count; }

void DeviceTest::SetUp() {
  try {
    if (GetParam() == "cuda") open_gpu(0, false);
  } catch (const InputError& obstacle) {
    GTEST_SKIP() << obstacle.what();
  }
}

Device& DeviceTest::device() {
  if (GetParam() == "emulated") return emulated_gpu();
  try {
    return GetParam() == "cuda" ? *open_gpu(0, false).device : host();
  } catch (const InputError&) {
    return host();  // for a fixture's members; SetUp() then skips the test
  }
}

}  // namespace wring::test
