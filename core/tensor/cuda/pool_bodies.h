#pragma once

#include "core/tensor/functors.h"

// The bodies of pooling, over channels-last tensors with three spatial axes.
namespace wring::cuda {

struct PoolAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, dilation = 1, before = 0, after = 0;

  // Of the window at `place`: the first position that it reads, and the bound on the rest.
  WRING_HOST_DEVICE int64_t first_tap(int64_t place) const {
    return start(place) < 0 ? start(place) + taps_before(place, 0) * dilation : start(place);
  }
  WRING_HOST_DEVICE int64_t end_of_taps(int64_t place) const {
    return scalar::min(start(place) + kernel * dilation, input);
  }
  WRING_HOST_DEVICE int64_t tap_count(int64_t place, bool with_padding) const {
    return with_padding ? taps_before(place, input + after)
                        : taps_before(place, input) - taps_before(place, 0);
  }

  // Of the windows that span `position`: the first place, and the bound on the rest.
  WRING_HOST_DEVICE int64_t first_window(int64_t position) const {
    return scalar::max<int64_t>(position + before - (kernel - 1) * dilation + stride - 1, 0) /
           stride;
  }
  WRING_HOST_DEVICE int64_t end_of_windows(int64_t position) const {
    return scalar::min((position + before) / stride + 1, output);
  }
  WRING_HOST_DEVICE bool has_tap_at(int64_t place, int64_t position) const {
    return (position - start(place)) % dilation == 0;
  }

  WRING_HOST_DEVICE int64_t start(int64_t place) const { return place * stride - before; }
  WRING_HOST_DEVICE int64_t taps_before(int64_t place, int64_t limit) const {
    return scalar::clamp<int64_t>((limit - start(place) + dilation - 1) / dilation, 0, kernel);
  }
};

struct PoolGeometry {
  int64_t channels;
  bool averages, counts_padding;
  PoolAxis depth, height, width;

  WRING_HOST_DEVICE float divisor(int64_t plane, int64_t row, int64_t column) const {
    const int64_t count = depth.tap_count(plane, counts_padding) *
                          height.tap_count(row, counts_padding) *
                          width.tap_count(column, counts_padding);
    return static_cast<float>(scalar::max<int64_t>(count, 1));
  }
};

// Takes the coordinate along an innermost axis of `size` off `index`.
WRING_HOST_DEVICE inline int64_t take_coordinate(int64_t& index, int64_t size) {
  const int64_t whole = index;
  index /= size;
  return whole - index * size;
}

// One element of the output.
struct PoolBody : PoolGeometry {
  const float* input;
  float* output;
  int64_t* indices;  // may be null

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    int64_t sample = index;
    const int64_t channel = take_coordinate(sample, channels);
    const int64_t column = take_coordinate(sample, width.output);
    const int64_t row = take_coordinate(sample, height.output);
    const int64_t plane = take_coordinate(sample, depth.output);
    const float* values =
        input + sample * depth.input * height.input * width.input * channels + channel;
    const int64_t left = width.first_tap(column);
    const int64_t top = height.first_tap(row);
    float sum = 0;
    float greatest = -scalar::kInfinity<float>;
    int64_t best = -1;
    for (int64_t z = depth.first_tap(plane); z < depth.end_of_taps(plane); z += depth.dilation) {
      for (int64_t y = top; y < height.end_of_taps(row); y += height.dilation) {
        for (int64_t x = left; x < width.end_of_taps(column); x += width.dilation) {
          const int64_t position = (z * height.input + y) * width.input + x;
          const float value = values[position * channels];
          sum += value;
          if (best >= 0 && !scalar::Maximum<float>::beats(value, greatest)) continue;
          greatest = value;
          best = position;
        }
      }
    }
    output[index] = averages ? sum / divisor(plane, row, column) : greatest;
    if (indices != nullptr) indices[index] = best;
  }
};

// One element of the input's gradient: a sum over the windows that read it.
struct PoolGradBody : PoolGeometry {
  const float* gradient;
  float* output;
  const int64_t* indices;  // null for an average

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    int64_t sample = index;
    const int64_t channel = take_coordinate(sample, channels);
    const int64_t x = take_coordinate(sample, width.input);
    const int64_t y = take_coordinate(sample, height.input);
    const int64_t z = take_coordinate(sample, depth.input);
    const auto share_of = [&](int64_t plane, int64_t row, int64_t column) {
      const int64_t line = (sample * depth.output + plane) * height.output + row;
      const int64_t at = (line * width.output + column) * channels + channel;
      if (!averages)
        return indices[at] == (z * height.input + y) * width.input + x ? gradient[at] : 0;
      const bool is_read =
          depth.has_tap_at(plane, z) && height.has_tap_at(row, y) && width.has_tap_at(column, x);
      return is_read ? 1 / divisor(plane, row, column) * gradient[at] : 0;
    };
    float sum = 0;
    for (int64_t plane = depth.first_window(z); plane < depth.end_of_windows(z); ++plane) {
      for (int64_t row = height.first_window(y); row < height.end_of_windows(y); ++row) {
        for (int64_t column = width.first_window(x); column < width.end_of_windows(x); ++column) {
          sum += share_of(plane, row, column);
        }
      }
    }
    output[index] = sum;
  }
};

}  // namespace wring::cuda
