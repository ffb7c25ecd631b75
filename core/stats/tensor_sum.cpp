#include "core/stats/tensor_sum.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/base/error.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int kDigitBits = 32;
constexpr double kBase = 0x1p32;
constexpr int64_t kLowestPlace = -31;   // its unit's reciprocal is still a double
constexpr int64_t kSpoiledPlace = 100;  // above any finite value's

constexpr size_t kWordsOfBundle = size_t{1} << 18U;

// The place of the leading digit of the greatest magnitude.
template <typename T>
int64_t leading_place(std::span<const T> values) {
  // The magnitudes' bits are in their order, with NaN above infinity.
  using Bits = std::conditional_t<sizeof(T) == sizeof(int32_t), int32_t, int64_t>;
  Bits greatest = 0;
  for (const T value : values) greatest = std::max(greatest, std::bit_cast<Bits>(std::abs(value)));
  const auto peak = std::bit_cast<T>(greatest);
  if (!std::isfinite(peak)) return kSpoiledPlace;
  if (peak == 0) return kLowestPlace;
  const double place = std::floor(static_cast<double>(std::ilogb(peak)) / kDigitBits);
  return std::max(static_cast<int64_t>(place), kLowestPlace);
}

template <typename T>
void add_digits(std::span<const T> values, int64_t place, std::span<int64_t> digits) {
  const double per_unit = std::ldexp(1.0, static_cast<int>(-place * kDigitBits));
  for (size_t index = 0; index < values.size(); ++index) {
    const double units = values[index] * per_unit;
    const auto upper = static_cast<int64_t>(units);
    digits[2 * index] += upper;
    digits[2 * index + 1] += static_cast<int64_t>((units - static_cast<double>(upper)) * kBase);
  }
}

template <typename T>
Tensor from_digits(const Shape& shape, int64_t place, std::span<const int64_t> digits) {
  const double unit =
      place == kSpoiledPlace ? NAN : std::ldexp(1.0, static_cast<int>(place * kDigitBits));
  Tensor result = Tensor::empty(shape, dtype_of<T>());
  const std::span<T> values = result.mutable_values<T>();
  for (size_t index = 0; index < values.size(); ++index) {
    const auto upper = static_cast<double>(digits[2 * index]);
    const auto lower = static_cast<double>(digits[2 * index + 1]);
    values[index] = static_cast<T>((upper + lower / kBase) * unit);
  }
  return result;
}

}  // namespace

TensorSum::TensorSum(Shape shape)
    : shape_(std::move(shape)), place_(kLowestPlace), digits_(2 * element_count(shape_)) {}

void TensorSum::add(const Tensor& term) {
  if (term.shape() != shape_) {
    throw Error("cannot add {} to a sum of {}", to_string(term.shape()), to_string(shape_));
  }
  const auto add_values = [this](auto values) {
    raise_to(leading_place(values));
    if (place_ != kSpoiledPlace) add_digits(values, place_, digits_);
  };
  const Tensor on_host = to_device(term, host());
  if (term.dtype() == DType::kFloat32) return add_values(row_major(on_host).values<float>());
  add_values(row_major(cast(on_host, DType::kFloat64)).values<double>());
}

Tensor TensorSum::value(DType dtype) const {
  if (dtype == DType::kFloat32) return from_digits<float>(shape_, place_, digits_);
  return cast(from_digits<double>(shape_, place_, digits_), dtype);
}

void TensorSum::raise_to(int64_t place) {
  if (place <= place_) return;
  for (size_t index = 0; index < digits_.size(); index += 2) {
    digits_[index + 1] = place == place_ + 1 ? digits_[index] : 0;
    digits_[index] = 0;
  }
  place_ = place;
}

void merge_across_ranks(std::span<TensorSum> sums, const IntegerAllReduce& all_reduce) {
  std::vector<int64_t> places(sums.size());
  std::ranges::transform(sums, places.begin(), &TensorSum::place_);
  all_reduce.max(places);
  // Small sums travel together, since each message waits for every rank.
  std::vector<int64_t> bundle;
  std::vector<TensorSum*> bundled;
  const auto send_bundle = [&] {
    if (!bundled.empty()) all_reduce.sum(bundle);
    const int64_t* next = bundle.data();
    for (TensorSum* sum : std::exchange(bundled, {})) {
      std::copy_n(next, sum->digits_.size(), sum->digits_.begin());
      next += sum->digits_.size();
    }
    bundle.clear();
  };
  for (size_t index = 0; index < sums.size(); ++index) {
    TensorSum& sum = sums[index];
    sum.raise_to(places[index]);
    if (sum.digits_.size() >= kWordsOfBundle) {
      all_reduce.sum(sum.digits_);
      continue;
    }
    bundle.insert(bundle.end(), sum.digits_.begin(), sum.digits_.end());
    bundled.push_back(&sum);
    if (bundle.size() >= kWordsOfBundle) send_bundle();
  }
  send_bundle();
}

}  // namespace wring
