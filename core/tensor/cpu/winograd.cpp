#include "core/tensor/cpu/winograd.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/tensor/cpu/plan.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/cpu/winograd_tiles.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage.h"

namespace wring::cpu {
namespace winograd {
namespace {

// The paper's G, a row for each point at which the kernel's polynomial is evaluated.
std::array<std::array<double, 3>, kInputSide> kernel_transform() {
  const std::array<double, kInputSide - 1> points = {0, kNear, -kNear, kFar, -kFar};
  std::array<std::array<double, 3>, kInputSide> rows{};
  for (size_t row = 0; row < points.size(); ++row) {
    double divisor = 1;
    for (const double other : points) divisor *= other == points[row] ? 1 : points[row] - other;
    rows[row] = {1 / divisor, points[row] / divisor, points[row] * points[row] / divisor};
  }
  rows.back() = {0, 0, 1};
  return rows;
}

// [kPlaces, output channels, input channels]. All threads share the result, so it is not made by
// a matrix product, whose rounding may depend on the thread count of whoever asked first.
Tensor transform_weight(const Tensor& weight) {
  constexpr int64_t kAtOnce = 16;  // kernels, so that each place gets a whole cache line
  const auto points = kernel_transform();
  const int64_t count = weight.dim(0) * weight.dim(1);
  const Tensor kernels = row_major(weight);
  const float* all_taps = kernels.values<float>().data();
  Tensor places = Tensor::empty({kPlaces, weight.dim(0), weight.dim(1)}, DType::kFloat32);
  for (int64_t first = 0; first < count; first += kAtOnce) {
    const int64_t lanes = std::min(kAtOnce, count - first);
    std::array<std::array<double, kAtOnce>, 9> taps{};
    for (int64_t at = 0; at < 9 * lanes; ++at) taps[at % 9][at / 9] = all_taps[9 * first + at];
    float* place = places.mutable_values<float>().data() + first;
    for (const auto& y : points) {
      std::array<std::array<double, kAtOnce>, 3> row{};
      for (size_t at = 0; at < 3; ++at) {
        for (int64_t k = 0; k < kAtOnce; ++k) {
          row[at][k] = y[0] * taps[at][k] + y[1] * taps[at + 3][k] + y[2] * taps[at + 6][k];
        }
      }
      for (const auto& x : points) {
        for (int64_t k = 0; k < lanes; ++k) {
          place[k] = static_cast<float>(x[0] * row[0][k] + x[1] * row[1][k] + x[2] * row[2][k]);
        }
        place += count;
      }
    }
  }
  return places;
}

// Tiles are numbered in row-major order, through the whole batch.
class Tiling {
 public:
  explicit Tiling(const Tensor& output)
      : rows_(divide_up(output.dim(2), kOutputSide)),
        columns_(divide_up(output.dim(3), kOutputSide)),
        count_(output.dim(0) * rows_ * columns_) {}

  int64_t count() const { return count_; }

  // The square of `image` at a tile, moved up and left by `margins`.
  template <int64_t kSide, typename Pixel>
  std::array<Pixel, kSide * kSide> pixels(const Tensor& image, int64_t tile, const Shape& margins,
                                          Pixel outside) const {
    const Shape& shape = image.shape();
    const int64_t channels = shape[1];
    const int64_t height = shape[2];
    const int64_t width = shape[3];
    const int64_t top = tile / columns_ % rows_ * kOutputSide - margins[0];
    const int64_t left = tile % columns_ * kOutputSide - margins[1];
    float* sample =
        static_cast<float*>(image.address()) + tile / columns_ / rows_ * height * width * channels;
    std::array<Pixel, kSide * kSide> found{};
    auto next = found.begin();
    for (int64_t y = top; y < top + kSide; ++y) {
      for (int64_t x = left; x < left + kSide; ++x) {
        const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
        *next++ = is_inside ? sample + (y * width + x) * channels : outside;
      }
    }
    return found;
  }

 private:
  int64_t rows_;
  int64_t columns_;
  int64_t count_;
};

// Each place has a matrix of its own, so this is a pointwise convolution with a group for each.
std::shared_ptr<const Plan> plan_products(int64_t tiles, int64_t inputs, int64_t outputs) {
  using Tag = dnnl::memory::format_tag;
  const auto layout = [](const Shape& shape, Tag tag) {
    return dnnl::memory::desc(shape, dnnl::memory::data_type::f32, tag);
  };
  const auto describe = [&](dnnl::primitive_attr& attributes) {
    return dnnl::convolution_forward::primitive_desc(
        engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
        layout({1, kPlaces * inputs, 1, tiles}, Tag::nhwc),
        layout({kPlaces, outputs, inputs, 1, 1}, Tag::any),
        layout({1, kPlaces * outputs, 1, tiles}, Tag::nhwc), {1, 1}, {0, 0}, {0, 0}, attributes);
  };
  return Plan::find(PlanKey("winograd", tiles, inputs, outputs), describe);
}

// All but the activation.
void convolve(const Tensor& input, const Tensor& weight, const Shape& pads_before,
              const Epilogue& epilogue, const Tensor& output) {
  constexpr int64_t kMostTilesPerThread = 96;  // fewer stay in cache; more share a read of a weight
  const int64_t inputs = weight.dim(1);
  const int64_t outputs = weight.dim(0);
  const std::vector<float> zeros(std::max(inputs, outputs));
  const float* bias = epilogue.bias.defined() ? epilogue.bias.values<float>().data() : zeros.data();
  const Shape no_margins = {0, 0};

  const Tiling tiling(output);
  const int64_t block =
      divide_up(tiling.count(), divide_up(tiling.count(), kMostTilesPerThread * library_threads()));
  const auto plan = plan_products(block, inputs, outputs);
  const Tensor packed = plan->pack(weight, transform_weight);
  Tensor operands = Tensor::empty({block, kPlaces, inputs}, DType::kFloat32);
  Tensor products = Tensor::empty({block, kPlaces, outputs}, DType::kFloat32);
  float* const operand = operands.mutable_values<float>().data();
  float* const product = products.mutable_values<float>().data();

  for (int64_t first = 0; first < tiling.count(); first += block) {
    // A short last block also multiplies what the one before left, so that one plan serves all.
    const int64_t tiles = std::min(block, tiling.count() - first);
    parallel_for(tiles, kPlaces * inputs, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        transform_input(tiling.pixels<kInputSide>(input, first + tile, pads_before, zeros.data()),
                        inputs, operand + tile * kPlaces * inputs);
      }
    });
    plan->run(
        {{DNNL_ARG_SRC, operand}, {DNNL_ARG_WEIGHTS, packed.address()}, {DNNL_ARG_DST, product}});
    parallel_for(tiles, kPlaces * outputs, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        transform_output(
            product + tile * kPlaces * outputs, bias, epilogue.residual.defined(), outputs,
            tiling.pixels<kOutputSide, float*>(output, first + tile, no_margins, nullptr));
      }
    });
  }
}

}  // namespace
}  // namespace winograd

bool suits_winograd(const Tensor& weight, const Window& window, int64_t groups,
                    const Tensor& output) {
  constexpr int64_t kLeastChannels = 32;
  constexpr int64_t kLeastSide = 7;
  constexpr int64_t kMostKernels = 1 << 16;  // which take 9 MB, four times their own size
  const Shape ones = {1, 1};
  const auto has_enough = [](int64_t channels) {
    return channels >= kLeastChannels && channels % winograd::kChannelMultiple == 0;
  };
  return weight.storage()->frozen() && groups == 1 && window.strides == ones &&
         window.dilations == ones && weight.dim(2) == 3 && weight.dim(3) == 3 &&
         has_enough(weight.dim(0)) && has_enough(weight.dim(1)) &&
         weight.dim(0) * weight.dim(1) <= kMostKernels &&
         std::min(output.dim(2), output.dim(3)) >= kLeastSide;
}

void winograd_conv(const Tensor& input, const Tensor& weight, const Window& window,
                   const Epilogue& epilogue, const Tensor& output) {
  winograd::convolve(input, weight, window.pads_before, epilogue, output);
  if (epilogue.activation) {
    const Tensor values = reshape(permute(output, {0, 2, 3, 1}), {-1});
    host().map(epilogue.activation->op, {values}, epilogue.activation->scalars, values);
  }
}

}  // namespace wring::cpu
