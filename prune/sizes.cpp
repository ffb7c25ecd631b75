#include "prune/sizes.h"

namespace wring {

Size Size::following(Lane lane) const {
  Size result{factor, symbols};
  if (lane != kNoLane) result.lanes.push_back(lane);
  return result;
}

Size operator*(Size a, const Size& b) {
  if (__builtin_mul_overflow(a.factor, b.factor, &a.factor)) a.factor = 0;
  a.symbols.insert(a.symbols.end(), b.symbols.begin(), b.symbols.end());
  a.lanes.insert(a.lanes.end(), b.lanes.begin(), b.lanes.end());
  a.is_irregular |= b.is_irregular;
  return a;
}

Size Symbols::named(const std::string& name) {
  if (name.empty()) return unknown();
  const auto [entry, is_new] = named_.try_emplace(name);
  if (is_new) entry->second = unknown();
  return entry->second;
}

void Symbols::equate(const Size& a, const Size& b) {
  if (a.factor == b.factor && a.symbols.size() == 1 && b.symbols.size() == 1) {
    equal_.merge(a.symbols[0], b.symbols[0]);
  }
}

bool Symbols::are_equal(const Size& a, const Size& b) {
  const std::optional<Size> quotient = divide(a, b);
  return quotient && quotient->is(1);
}

std::optional<Size> Symbols::divide(const Size& a, const Size& b) {
  if (a.factor <= 0 || b.factor <= 0 || a.factor % b.factor != 0) return std::nullopt;
  Size quotient{a.factor / b.factor, a.symbols};
  for (const int32_t symbol : b.symbols) {
    const auto same = std::ranges::find(quotient.symbols, equal_.find(symbol),
                                        [&](int32_t other) { return equal_.find(other); });
    if (same == quotient.symbols.end()) return std::nullopt;
    quotient.symbols.erase(same);
  }
  return quotient;
}

}  // namespace wring
