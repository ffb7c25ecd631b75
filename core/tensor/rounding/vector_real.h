// `Real` for the CPU: a number for each of kOutputsAtOnce outputs. Include it, after Highway and
// strip_job.h, within the namespace of each instruction set; so it has no guard.

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::CappedTag<float, 16> kFloats;
constexpr hn::RebindToSigned<decltype(kFloats)> kIntegers;
constexpr size_t kWidth = hn::MaxLanes(kFloats);
constexpr size_t kVectors = kOutputsAtOnce / kWidth;
using Floats = hn::Vec<decltype(kFloats)>;

#ifndef WRING_EACH_VECTOR
#define WRING_EACH_VECTOR(Result, ...)                                            \
  Result result;                                                                  \
  HWY_UNROLL(8) for (size_t v = 0; v < kVectors; ++v) result.of[v] = __VA_ARGS__; \
  return result
#endif

struct Real {
  Real() = default;
  HWY_INLINE Real(float value) {
    HWY_UNROLL(8) for (Floats& part : of) part = hn::Set(kFloats, value);
  }
  Floats of[kVectors];
};

struct Test {
  hn::Mask<decltype(kFloats)> of[kVectors];
};

HWY_INLINE Real operator+(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Add(a.of[v], b.of[v])); }
HWY_INLINE Real operator-(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Sub(a.of[v], b.of[v])); }
HWY_INLINE Real operator*(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Mul(a.of[v], b.of[v])); }
HWY_INLINE Real operator/(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Div(a.of[v], b.of[v])); }
HWY_INLINE Test operator<(Real a, Real b) { WRING_EACH_VECTOR(Test, hn::Lt(a.of[v], b.of[v])); }
HWY_INLINE Test operator==(Real a, Real b) { WRING_EACH_VECTOR(Test, hn::Eq(a.of[v], b.of[v])); }
HWY_INLINE Real lesser(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Min(a.of[v], b.of[v])); }
HWY_INLINE Real greater(Real a, Real b) { WRING_EACH_VECTOR(Real, hn::Max(a.of[v], b.of[v])); }
HWY_INLINE Real magnitude(Real x) { WRING_EACH_VECTOR(Real, hn::Abs(x.of[v])); }
HWY_INLINE Real nearest_integer(Real x) { WRING_EACH_VECTOR(Real, hn::Round(x.of[v])); }
HWY_INLINE Real integer_below(Real x) { WRING_EACH_VECTOR(Real, hn::Floor(x.of[v])); }

HWY_INLINE Real multiply_add(Real a, Real b, Real c) {
  WRING_EACH_VECTOR(Real, hn::MulAdd(a.of[v], b.of[v], c.of[v]));
}

HWY_INLINE Real choose(Test test, Real a, Real b) {
  WRING_EACH_VECTOR(Real, hn::IfThenElse(test.of[v], a.of[v], b.of[v]));
}

HWY_INLINE Real power_below(Real x) { WRING_EACH_VECTOR(Real, hn::And(x.of[v], hn::Inf(kFloats))); }

HWY_INLINE Real look_up(const float* table, Real place) {
  WRING_EACH_VECTOR(Real, hn::GatherIndex(kFloats, table, hn::ConvertTo(kIntegers, place.of[v])));
}

HWY_INLINE Real load_real(const float* values) {
  WRING_EACH_VECTOR(Real, hn::LoadU(kFloats, values + v * kWidth));
}

HWY_INLINE void store_real(Real x, float* values) {
  for (size_t v = 0; v < kVectors; ++v) hn::StoreU(x.of[v], kFloats, values + v * kWidth);
}

HWY_INLINE void store_byte(Real x, uint8_t* bytes) {
  constexpr hn::Rebind<uint8_t, decltype(kFloats)> kBytes;
  for (size_t v = 0; v < kVectors; ++v) {
    hn::StoreU(hn::DemoteTo(kBytes, hn::ConvertTo(kIntegers, x.of[v])), kBytes, bytes + v * kWidth);
  }
}
