#include "core/tensor/allowance.h"

#include <utility>

namespace wring {
namespace {

thread_local MemoryAllowance* innermost_allowance = nullptr;

}  // namespace

MemoryAllowance::MemoryAllowance(int64_t bytes, const char* rule)
    : limit_(bytes), rule_(rule), outer_(std::exchange(innermost_allowance, this)) {}

MemoryAllowance::~MemoryAllowance() { innermost_allowance = outer_; }

void MemoryAllowance::require(double bytes) const {
  constexpr double kMebibyte = 1 << 20;
  if (bytes <= static_cast<double>(limit_)) return;
  throw OverAllowance("it needs {:.0f} MiB, over the limit of {:.0f} MiB {}", bytes / kMebibyte,
                      static_cast<double>(limit_) / kMebibyte, rule_);
}

void MemoryAllowance::require_room(int64_t count, size_t bytes) {
  const double more = static_cast<double>(count) * static_cast<double>(bytes);
  for (const auto* each = innermost_allowance; each != nullptr; each = each->outer_) {
    each->require(static_cast<double>(each->used_) + more);
  }
}

void MemoryAllowance::require_within(int64_t bytes) {
  for (const auto* each = innermost_allowance; each != nullptr; each = each->outer_) {
    each->require(static_cast<double>(bytes));
  }
}

size_t MemoryAllowance::charge(size_t bytes) {
  require_room(1, bytes);
  for (auto* each = innermost_allowance; each != nullptr; each = each->outer_) {
    each->used_ += static_cast<int64_t>(bytes);
  }
  return bytes;
}

void MemoryAllowance::refund(size_t bytes) {
  for (auto* each = innermost_allowance; each != nullptr; each = each->outer_) {
    each->used_ -= static_cast<int64_t>(bytes);
  }
}

}  // namespace wring
