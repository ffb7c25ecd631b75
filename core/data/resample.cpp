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

// The pixels [first, end) of one axis.
struct Extent {
  int64_t first;
  int64_t end;
};

// For each output position, a run of input pixels and their weights.
struct Taps {
  struct Run {
    int64_t first;
    int64_t count;
    size_t weights_offset;
  };
  std::vector<Run> runs;
  std::vector<int32_t> weights;
  bool only_copies = false;

  // Returns the input pixels in use, and from then on counts from the first of them.
  Extent trim() {
    const Extent used{runs.front().first, runs.back().first + runs.back().count};
    for (Run& run : runs) run.first -= used.first;
    return used;
  }
};

Taps single_taps(const ResizeAxis& axis) {
  Taps taps{.weights = {kOne}, .only_copies = axis.original == axis.resized};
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

Image blank_image(ImageSize size, int64_t channels) {
  return {size, channels, std::vector<uint8_t>(size.width * size.height * channels)};
}

const uint8_t* pixel_at(const Image& image, int64_t row, int64_t column) {
  return &image.pixels[(row * image.size.width + column) * image.channels];
}

Image filter_horizontally(const Image& image, const Taps& taps, Extent rows) {
  Image result = blank_image({std::ssize(taps.runs), rows.end - rows.first}, image.channels);
  const int64_t row_bytes = result.size.width * image.channels;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    uint8_t* output = &result.pixels[(row - rows.first) * row_bytes];
    if (taps.only_copies) {
      std::copy_n(pixel_at(image, row, taps.runs[0].first), row_bytes, output);
    } else if (image.channels == 1) {
      filter_row<1>(pixel_at(image, row, 0), taps, output);
    } else {
      filter_row<3>(pixel_at(image, row, 0), taps, output);
    }
  }
  return result;
}

Image filter_vertically(const Image& image, const Taps& taps, Extent columns) {
  Image result = blank_image({columns.end - columns.first, std::ssize(taps.runs)}, image.channels);
  const int64_t row_bytes = result.size.width * image.channels;
  std::vector<int32_t> sums(row_bytes);
  for (int64_t row = 0; row < result.size.height; ++row) {
    const Taps::Run& run = taps.runs[row];
    std::ranges::fill(sums, 0);
    for (int64_t tap = 0; tap < run.count; ++tap) {
      add_weighted(pixel_at(image, run.first + tap, columns.first),
                   taps.weights[run.weights_offset + tap], row_bytes, sums.data());
    }
    round_to_pixels(sums.data(), row_bytes, &result.pixels[row * row_bytes]);
  }
  return result;
}

}  // namespace

Image resample(const Image& image, const ResizeAxis& x, const ResizeAxis& y,
               Interpolation interpolation) {
  Taps across = make_taps(x, interpolation);
  Taps down = make_taps(y, interpolation);
  // The first pass clips any overshoot, so the order shows at sharp edges. This is Pillow 13's.
  if (y.original - y.resized > std::max<int64_t>(2 * (x.original - x.resized), 0)) {
    const Image shortened = filter_vertically(image, down, across.trim());
    return filter_horizontally(shortened, across, {0, y.count});
  }
  Image narrowed = filter_horizontally(image, across, down.trim());
  if (down.only_copies) return narrowed;
  return filter_vertically(narrowed, down, {0, x.count});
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
