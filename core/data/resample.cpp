#include "core/data/resample.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

namespace wring {
namespace {

// Weights are fixed-point. Eight bits of pixel and two for overshoot leave 22 of an int32.
constexpr int kFractionBits = 22;
constexpr int32_t kOne = 1 << kFractionBits;

uint8_t to_pixel(int32_t sum) { return std::clamp((sum + kOne / 2) >> kFractionBits, 0, 255); }

struct Filter {
  double radius;
  double (*weight)(double distance);  // for a distance in [0, radius)
};

double triangle(double distance) { return 1 - distance; }

// Keys' cubic with a = -0.5.
double cubic(double distance) {
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return -0.5 * (((distance - 5) * distance + 8) * distance - 4);
}

double lanczos(double distance) {
  const double angle = distance * std::numbers::pi;
  return angle == 0 ? 1 : 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle);
}

Filter filter_of(Interpolation interpolation) {
  if (interpolation == Interpolation::kBicubic) return {2, cubic};
  if (interpolation == Interpolation::kLanczos) return {3, lanczos};
  return {1, triangle};
}

// For each output position, a run of input pixels and their weights.
struct Taps {
  struct Run {
    int64_t first;
    int64_t count;
    size_t weights_offset;
  };
  std::vector<Run> runs;
  std::vector<int32_t> weights;
};

Taps single_taps(const ResizeAxis& axis) {
  Taps taps{.weights = {kOne}};
  for (const int64_t pixel : nearest_pixels(axis)) taps.runs.push_back({pixel, 1, 0});
  return taps;
}

Taps make_taps(const ResizeAxis& axis, Interpolation interpolation) {
  if (interpolation == Interpolation::kNearest || axis.original == axis.resized) {
    return single_taps(axis);
  }
  const Filter filter = filter_of(interpolation);
  const double step = static_cast<double>(axis.original) / axis.resized;
  const double widening = std::max(step, 1.0);
  const double reach = filter.radius * widening;

  Taps taps;
  std::vector<double> weights;
  for (int64_t position = axis.first; position < axis.first + axis.count; ++position) {
    const double centre = (position + 0.5) * step;
    const int64_t first = std::max<int64_t>(std::llround(centre - reach), 0);
    const int64_t end = std::min<int64_t>(std::llround(centre + reach), axis.original);
    weights.clear();
    for (int64_t pixel = first; pixel < end; ++pixel) {
      const double distance = std::abs(pixel + 0.5 - centre) / widening;
      weights.push_back(distance < filter.radius ? filter.weight(distance) : 0);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    taps.runs.push_back({first, end - first, taps.weights.size()});
    for (const double weight : weights) taps.weights.push_back(std::lround(weight / total * kOne));
  }
  return taps;
}

template <int kChannels>
void filter_row(const uint8_t* input, const Taps& taps, uint8_t* __restrict output) {
  for (const Taps::Run& run : taps.runs) {
    const uint8_t* pixel = input + run.first * kChannels;
    const int32_t* weights = &taps.weights[run.weights_offset];
    std::array<int32_t, kChannels> sums{};
    for (int64_t tap = 0; tap < run.count; ++tap, pixel += kChannels) {
#pragma GCC unroll 3
      for (int channel = 0; channel < kChannels; ++channel) {
        sums[channel] += pixel[channel] * weights[tap];
      }
    }
#pragma GCC unroll 3
    for (int channel = 0; channel < kChannels; ++channel) *output++ = to_pixel(sums[channel]);
  }
}

void add_weighted(const uint8_t* __restrict row, int32_t weight, int64_t count,
                  int32_t* __restrict sums) {
  for (int64_t at = 0; at < count; ++at) sums[at] += row[at] * weight;
}

void round_to_pixels(const int32_t* __restrict sums, int64_t count, uint8_t* __restrict row) {
  for (int64_t at = 0; at < count; ++at) row[at] = to_pixel(sums[at]);
}

// Rows [top, bottom) of `image`, resized horizontally.
std::vector<uint8_t> resize_rows(const Image& image, int64_t top, int64_t bottom,
                                 const ResizeAxis& x, Interpolation interpolation) {
  const Taps taps = make_taps(x, interpolation);
  const int64_t row_bytes = x.count * image.channels;
  std::vector<uint8_t> rows((bottom - top) * row_bytes);
  for (int64_t row = top; row < bottom; ++row) {
    const uint8_t* input = &image.pixels[row * image.size.width * image.channels];
    uint8_t* output = &rows[(row - top) * row_bytes];
    if (x.original == x.resized) {
      std::copy_n(input + x.first * image.channels, row_bytes, output);
    } else if (image.channels == 1) {
      filter_row<1>(input, taps, output);
    } else {
      filter_row<3>(input, taps, output);
    }
  }
  return rows;
}

}  // namespace

Image resample(const Image& image, const ResizeAxis& x, const ResizeAxis& y,
               Interpolation interpolation) {
  const Taps taps = make_taps(y, interpolation);
  const int64_t top = taps.runs.front().first;
  const int64_t bottom = taps.runs.back().first + taps.runs.back().count;
  std::vector<uint8_t> rows = resize_rows(image, top, bottom, x, interpolation);
  if (y.original == y.resized) return {{x.count, y.count}, image.channels, std::move(rows)};

  const int64_t row_bytes = x.count * image.channels;
  Image result{{x.count, y.count}, image.channels, std::vector<uint8_t>(y.count * row_bytes)};
  std::vector<int32_t> sums(row_bytes);
  for (int64_t row = 0; row < y.count; ++row) {
    const Taps::Run& run = taps.runs[row];
    std::ranges::fill(sums, 0);
    for (int64_t tap = 0; tap < run.count; ++tap) {
      add_weighted(&rows[(run.first + tap - top) * row_bytes],
                   taps.weights[run.weights_offset + tap], row_bytes, sums.data());
    }
    round_to_pixels(sums.data(), row_bytes, &result.pixels[row * row_bytes]);
  }
  return result;
}

std::vector<int64_t> nearest_pixels(const ResizeAxis& axis) {
  const double step = static_cast<double>(axis.original) / axis.resized;
  std::vector<int64_t> pixels;
  // Summed, not multiplied, so that a centre on the edge between two pixels falls as in Pillow.
  double centre = step / 2;
  for (int64_t position = 0; position < axis.first + axis.count; ++position) {
    if (position >= axis.first) pixels.push_back(std::min<int64_t>(centre, axis.original - 1));
    centre += step;
  }
  return pixels;
}

}  // namespace wring
