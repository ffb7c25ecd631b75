#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "core/tensor/cpu/layers.h"
#include "core/tensor/cpu/threads.h"

namespace wring::cpu {
namespace {

// The part of one window along one axis that lies within the input.
struct Taps {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 1;
  int64_t count_with_padding = 1;
};

struct Axis {
  int64_t input_size = 1;
  std::vector<Taps> windows = {Taps{}};
};

Axis lay_out_axis(const Pooling& pooling, size_t axis, int64_t input_size, int64_t output_size) {
  const Window& window = pooling.window;
  const int64_t step = window.dilations[axis];
  Axis result{input_size, {}};
  for (int64_t place = 0; place < output_size; ++place) {
    const int64_t start = place * window.strides[axis] - window.pads_before[axis];
    const auto taps_before = [&](int64_t limit) {
      return std::clamp<int64_t>((limit - start + step - 1) / step, 0, pooling.kernel[axis]);
    };
    result.windows.push_back({start + taps_before(0) * step, step,
                              taps_before(input_size) - taps_before(0),
                              taps_before(input_size + window.pads_after[axis])});
  }
  return result;
}

// One window over one channels-last sample.
struct Patch {
  float* sample;
  int64_t channels;
  int64_t height;
  int64_t width;
  std::array<Taps, 3> taps;

  // Calls visit(position, its channels), in row-major order.
  template <typename Visit>
  void for_each_pixel(Visit visit) const {
    const auto& [depths, rows, columns] = taps;
    for (int64_t z = 0; z < depths.count; ++z) {
      for (int64_t y = 0; y < rows.count; ++y) {
        const int64_t row = (depths.first + z * depths.step) * height + rows.first + y * rows.step;
        for (int64_t x = 0; x < columns.count; ++x) {
          const int64_t position = row * width + columns.first + x * columns.step;
          visit(position, sample + position * channels);
        }
      }
    }
  }

  // What an average divides by.
  float divisor(PoolOp op) const {
    int64_t count = 1;
    for (const Taps& axis : taps) {
      count *= op == PoolOp::kAverageWithPadding ? axis.count_with_padding : axis.count;
    }
    return static_cast<float>(std::max<int64_t>(count, 1));
  }
};

// All windows over `image`, in rows along the last axis of `pooled`.
class Patches {
 public:
  Patches(const Tensor& image, const Pooling& pooling, const Tensor& pooled)
      : image_(static_cast<float*>(image.address())),
        channels_(image.dim(1)),
        sample_size_(image.size() / image.dim(0)) {
    for (int64_t axis = 2; axis < image.rank(); ++axis) {
      axes_[axis + 3 - image.rank()] =
          lay_out_axis(pooling, axis - 2, image.dim(axis), pooled.dim(axis));
    }
  }

  int64_t row_size() const { return std::ssize(axes_[2].windows) * channels_; }
  int64_t rows_per_sample() const {
    return std::ssize(axes_[0].windows) * std::ssize(axes_[1].windows);
  }

  // Calls visit(patch, the offset of its channels in `pooled`).
  template <typename Visit>
  void for_each(int64_t first_row, int64_t end_row, Visit visit) const {
    const int64_t height = std::ssize(axes_[1].windows);
    for (int64_t row = first_row; row < end_row; ++row) {
      Patch patch{
          image_ + row / rows_per_sample() * sample_size_,
          channels_,
          axes_[1].input_size,
          axes_[2].input_size,
          {axes_[0].windows[row % rows_per_sample() / height], axes_[1].windows[row % height]}};
      int64_t offset = row * row_size();
      for (const Taps& columns : axes_[2].windows) {
        patch.taps[2] = columns;
        visit(patch, offset);
        offset += channels_;
      }
    }
  }

 private:
  float* image_;
  int64_t channels_;
  int64_t sample_size_;
  std::array<Axis, 3> axes_;
};

void average(const Patch& patch, PoolOp op, float* result) {
  const int64_t channels = patch.channels;
  std::fill_n(result, channels, 0.0F);
  patch.for_each_pixel([=](int64_t, const float* pixel) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) result[c] += pixel[c];
  });
  const float count = patch.divisor(op);
#pragma omp simd
  for (int64_t c = 0; c < channels; ++c) result[c] /= count;
}

// A NaN wins.
void maximum(const Patch& patch, float* result) {
  const int64_t channels = patch.channels;
  std::fill_n(result, channels, -std::numeric_limits<float>::infinity());
  patch.for_each_pixel([=](int64_t, const float* pixel) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      // Masks, since GCC makes a branch of any choice here, and then does not vectorize.
      const int32_t wins =
          -static_cast<int32_t>(pixel[c] > result[c]) | -static_cast<int32_t>(std::isnan(pixel[c]));
      result[c] = std::bit_cast<float>((std::bit_cast<int32_t>(pixel[c]) & wins) |
                                       (std::bit_cast<int32_t>(result[c]) & ~wins));
    }
  });
}

// The first position of each maximum, or -1 for a window that covers only padding.
void locate(const Patch& patch, const float* maxima, int64_t* positions) {
  const int64_t channels = patch.channels;
  std::fill_n(positions, channels, -1);
  patch.for_each_pixel([=](int64_t position, const float* pixel) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      // Masks, since no processor could predict a branch here.
      const int32_t matches = -static_cast<int32_t>(pixel[c] == maxima[c]) |
                              -static_cast<int32_t>(std::isnan(pixel[c]));
      positions[c] += (position + 1) & matches & (positions[c] >> 63);
    }
  });
}

void spread_average(const Patch& patch, PoolOp op, const float* gradient) {
  const int64_t channels = patch.channels;
  const float share = 1 / patch.divisor(op);
  patch.for_each_pixel([=](int64_t, float* pixel) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) pixel[c] += share * gradient[c];
  });
}

void route_to_maxima(const Patch& patch, const int64_t* positions, const float* gradient) {
  for (int64_t c = 0; c < patch.channels; ++c) {
    if (positions[c] >= 0) patch.sample[positions[c] * patch.channels + c] += gradient[c];
  }
}

}  // namespace

void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
          const Tensor& indices) {
  const Patches patches(input, pooling, output);
  auto* results = static_cast<float*>(output.address());
  auto* positions = indices.defined() ? static_cast<int64_t*>(indices.address()) : nullptr;
  const auto pool_patch = [&](const Patch& patch, int64_t offset) {
    if (pooling.op == PoolOp::kMax) {
      maximum(patch, results + offset);
    } else {
      average(patch, pooling.op, results + offset);
    }
    if (positions != nullptr) locate(patch, results + offset, positions + offset);
  };
  parallel_for(output.size() / patches.row_size(), patches.row_size(),
               [&](int64_t begin, int64_t end) { patches.for_each(begin, end, pool_patch); });
}

void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
               const Tensor& output) {
  const Patches patches(output, pooling, gradient);
  const auto* gradients = static_cast<const float*>(gradient.address());
  const auto* positions = indices.defined() ? static_cast<int64_t*>(indices.address()) : nullptr;
  const auto add_patch = [&](const Patch& patch, int64_t offset) {
    if (positions != nullptr) {
      route_to_maxima(patch, positions + offset, gradients + offset);
    } else {
      spread_average(patch, pooling.op, gradients + offset);
    }
  };
  // Windows overlap, so threads take whole samples.
  const int64_t sample_size = output.size() / output.dim(0);
  const int64_t rows = patches.rows_per_sample();
  parallel_for(output.dim(0), sample_size, [&](int64_t begin, int64_t end) {
    for (int64_t sample = begin; sample < end; ++sample) {
      std::fill_n(static_cast<float*>(output.address()) + sample * sample_size, sample_size, 0.0F);
      patches.for_each(sample * rows, (sample + 1) * rows, add_patch);
    }
  });
}

}  // namespace wring::cpu
