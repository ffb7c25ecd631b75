#include "core/tensor/finite.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/tensor/math.h"
#include "core/tensor/storage.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

// The magnitudes' bits are in their order, with NaN above infinity. So nothing is widened.
template <typename Bits>
bool is_below(const Tensor& dense, Bits infinity) {
  Bits greatest = 0;
  for (const Bits bits : std::span(static_cast<const Bits*>(dense.address()), dense.size())) {
    greatest = std::max(greatest, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
  }
  return greatest < infinity;
}

bool can_scan(const Tensor& x) { return &x.device() == &host() && x.size() > 0 && is_dense(x); }

// Views that only turn a tensor share the answer.
bool answer_for(const Tensor& dense, const std::function<bool()>& find) {
  const std::string key = fmt::format("is finite {} {}", dense.offset(), dense.size());
  return *std::static_pointer_cast<bool>(
      dense.storage()->derived(key, [&] { return std::make_shared<bool>(find()); }));
}

}  // namespace

bool is_finite(const Tensor& x) {
  if (can_scan(x) && size_of(x.dtype()) == 2 && is_floating(x.dtype())) {
    const int16_t infinity = x.dtype() == DType::kBFloat16 ? 0x7F80 : 0x7C00;
    return answer_for(x, [&] { return is_below(x, infinity); });
  }
  if (can_scan(x) && x.dtype() == DType::kFloat32) {
    return answer_for(x, [&] { return is_below(x, int32_t{0x7F80'0000}); });
  }
  return std::isfinite(reduce(ReduceOp::kMin, x, all_axes(x)).item<double>()) &&
         std::isfinite(reduce(ReduceOp::kMax, x, all_axes(x)).item<double>());
}

void remember_is_finite(const Tensor& x, bool answer) {
  if (can_scan(x)) answer_for(x, [&] { return answer; });
}

}  // namespace wring
