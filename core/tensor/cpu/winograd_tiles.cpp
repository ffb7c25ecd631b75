// Highway compiles this file once for each instruction set, and picks one when the program runs.
#include "core/tensor/cpu/winograd_tiles.h"

#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/tensor/cpu/winograd_tiles.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::cpu::winograd::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, kChannelMultiple> kTag;
using Vector = hn::Vec<decltype(kTag)>;
using InputLine = std::array<Vector, kInputSide>;
using OutputLine = std::array<Vector, kOutputSide>;

constexpr float kNear2 = kNear * kNear;
constexpr float kFar2 = kFar * kFar;

HWY_INLINE Vector axpy(float factor, Vector x, Vector y) {
  return hn::MulAdd(hn::Set(kTag, factor), x, y);
}

// The paper's B transposed.
HWY_INLINE InputLine spread(const InputLine& x) {
  const Vector near_even = axpy(-kFar2, x[2], x[4]);
  const Vector near_odd = axpy(-kFar2, x[1], x[3]);
  const Vector far_even = axpy(-kNear2, x[2], x[4]);
  const Vector far_odd = axpy(-kNear2, x[1], x[3]);
  return {axpy(-kNear2, axpy(-kFar2, x[0], x[2]), near_even),
          axpy(kNear, near_odd, near_even),
          axpy(-kNear, near_odd, near_even),
          axpy(kFar, far_odd, far_even),
          axpy(-kFar, far_odd, far_even),
          axpy(-kNear2, near_odd, axpy(-kFar2, x[3], x[5]))};
}

// The paper's A transposed.
HWY_INLINE OutputLine gather(const InputLine& x) {
  const Vector near_even = x[1] + x[2];
  const Vector near_odd = (x[1] - x[2]) * hn::Set(kTag, kNear);
  const Vector far_even = x[3] + x[4];
  const Vector far_odd = (x[3] - x[4]) * hn::Set(kTag, kFar);
  return {x[0] + near_even + far_even, near_odd + far_odd,
          axpy(kNear2, near_even, far_even * hn::Set(kTag, kFar2)),
          axpy(kNear2, near_odd, axpy(kFar2, far_odd, x[5]))};
}

void input_loop(const InputPixels& pixels, int64_t channels, float* places) {
  for (int64_t channel = 0; channel < channels; channel += hn::MaxLanes(kTag)) {
    std::array<InputLine, kInputSide> rows;
    for (int64_t y = 0; y < kInputSide; ++y) {
      const auto at = [&](int64_t x) HWY_ATTR {
        return hn::LoadU(kTag, pixels[y * kInputSide + x] + channel);
      };
      rows[y] = spread({at(0), at(1), at(2), at(3), at(4), at(5)});
    }
    for (int64_t x = 0; x < kInputSide; ++x) {
      const InputLine column =
          spread({rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]});
      HWY_UNROLL(6)
      for (int64_t y = 0; y < kInputSide; ++y) {
        hn::StoreU(column[y], kTag, places + (y * kInputSide + x) * channels + channel);
      }
    }
  }
}

void output_loop(const float* places, const float* bias, bool accumulates, int64_t channels,
                 const OutputPixels& pixels) {
  for (int64_t channel = 0; channel < channels; channel += hn::MaxLanes(kTag)) {
    std::array<OutputLine, kInputSide> rows;
    for (int64_t y = 0; y < kInputSide; ++y) {
      const auto at = [&](int64_t x) HWY_ATTR {
        return hn::LoadU(kTag, places + (y * kInputSide + x) * channels + channel);
      };
      rows[y] = gather({at(0), at(1), at(2), at(3), at(4), at(5)});
    }
    const Vector offset = hn::LoadU(kTag, bias + channel);
    for (int64_t x = 0; x < kOutputSide; ++x) {
      const OutputLine column =
          gather({rows[0][x], rows[1][x], rows[2][x], rows[3][x], rows[4][x], rows[5][x]});
      HWY_UNROLL(4)
      for (int64_t y = 0; y < kOutputSide; ++y) {
        float* pixel = pixels[y * kOutputSide + x];
        if (pixel == nullptr) continue;
        const Vector value = column[y] + offset;
        hn::StoreU(accumulates ? value + hn::LoadU(kTag, pixel + channel) : value, kTag,
                   pixel + channel);
      }
    }
  }
}

}  // namespace
}  // namespace wring::cpu::winograd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring::cpu::winograd {

HWY_EXPORT(input_loop);
HWY_EXPORT(output_loop);

void transform_input(const InputPixels& pixels, int64_t channels, float* places) {
  HWY_DYNAMIC_DISPATCH(input_loop)(pixels, channels, places);
}

void transform_output(const float* places, const float* bias, bool accumulates, int64_t channels,
                      const OutputPixels& pixels) {
  HWY_DYNAMIC_DISPATCH(output_loop)(places, bias, accumulates, channels, pixels);
}

}  // namespace wring::cpu::winograd
#endif
