#pragma once

#include <array>
#include <cstdint>

// The transforms of one tile of a Winograd convolution. A pixel is `channels` adjacent floats.
namespace wring::cpu::winograd {

constexpr int64_t kOutputSide = 4;
constexpr int64_t kInputSide = 6;
constexpr int64_t kPlaces = kInputSide * kInputSide;
constexpr int64_t kChannelMultiple = 8;

// The polynomials are evaluated at 0, plus and minus these, and infinity. They round several
// times less than the usual 1 and 2.
constexpr float kNear = 0.625F;
constexpr float kFar = 1.5F;

// Row-major.
using InputPixels = std::array<const float*, kPlaces>;
using OutputPixels = std::array<float*, kOutputSide * kOutputSide>;

// `places` is [kPlaces, channels].
void transform_input(const InputPixels& pixels, int64_t channels, float* places);
// Null pixels are left out. With `accumulates`, what a pixel holds is added to its result.
void transform_output(const float* places, const float* bias, bool accumulates, int64_t channels,
                      const OutputPixels& pixels);

}  // namespace wring::cpu::winograd
