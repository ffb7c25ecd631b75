#include <algorithm>
#include <array>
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
  const float* sample;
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
};

void average(const Patch& patch, bool counts_padding, float* result) {
  const int64_t channels = patch.channels;
  std::fill_n(result, channels, 0.0F);
  patch.for_each_pixel([=](int64_t, const float* pixel) {
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) result[c] += pixel[c];
  });
  float count = 1;
  for (const Taps& taps : patch.taps) {
    count *= static_cast<float>(counts_padding ? taps.count_with_padding : taps.count);
  }
  count = std::max(count, 1.0F);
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
      const float larger = pixel[c] > result[c] ? pixel[c] : result[c];
      result[c] = std::isnan(pixel[c]) ? pixel[c] : larger;
    }
  });
}

// The first position of each maximum, or -1 for a window that covers only padding.
void locate(const Patch& patch, const float* maxima, int64_t* positions) {
  std::fill_n(positions, patch.channels, -1);
  patch.for_each_pixel([&](int64_t position, const float* pixel) {
    for (int64_t c = 0; c < patch.channels; ++c) {
      const bool matches = pixel[c] == maxima[c] || std::isnan(pixel[c]);
      if (matches && positions[c] < 0) positions[c] = position;
    }
  });
}

}  // namespace

void pool(const Tensor& input, const Pooling& pooling, const Tensor& output,
          const Tensor& indices) {
  std::array<Axis, 3> axes;
  for (int64_t axis = 2; axis < input.rank(); ++axis) {
    axes[axis + 3 - input.rank()] =
        lay_out_axis(pooling, axis - 2, input.dim(axis), output.dim(axis));
  }
  const int64_t channels = input.dim(1);
  const int64_t sample_size = input.size() / input.dim(0);
  const int64_t depth = std::ssize(axes[0].windows);
  const int64_t height = std::ssize(axes[1].windows);
  const int64_t row_size = std::ssize(axes[2].windows) * channels;
  const auto* source = static_cast<const float*>(input.address());
  auto* results = static_cast<float*>(output.address());
  auto* positions = indices.defined() ? static_cast<int64_t*>(indices.address()) : nullptr;

  const auto pool_row = [&](int64_t row) {
    Patch patch{source + row / (depth * height) * sample_size,
                channels,
                axes[1].input_size,
                axes[2].input_size,
                {axes[0].windows[row / height % depth], axes[1].windows[row % height]}};
    int64_t offset = row * row_size;
    for (const Taps& columns : axes[2].windows) {
      patch.taps[2] = columns;
      if (pooling.op == PoolOp::kMax) {
        maximum(patch, results + offset);
      } else {
        average(patch, pooling.op == PoolOp::kAverageWithPadding, results + offset);
      }
      if (positions != nullptr) locate(patch, results + offset, positions + offset);
      offset += channels;
    }
  };
  parallel_for(output.size() / row_size, row_size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) pool_row(row);
  });
}

}  // namespace wring::cpu
