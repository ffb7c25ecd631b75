#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/error.h"

namespace wring {

class OverAllowance : public InputError {
 public:
  using InputError::InputError;
};

// While it lives, bounds how far the memory of the tensors that this thread makes may grow. One
// that is made inside another does not lift the outer bound.
class MemoryAllowance {
 public:
  // `rule` ends the sentence "it needs 2 GiB, over the limit of 1 GiB ...", and must outlive this.
  MemoryAllowance(int64_t bytes, const char* rule);
  ~MemoryAllowance();
  MemoryAllowance(const MemoryAllowance&) = delete;
  MemoryAllowance& operator=(const MemoryAllowance&) = delete;

  // Throws OverAllowance unless `count` more things of `bytes` each would fit. For memory that is
  // not a tensor's.
  static void require_room(int64_t count, size_t bytes);
  // Throws OverAllowance if a view of `bytes`, which takes none until it is used, could never fit.
  static void require_within(int64_t bytes);

  // For Storage. `charge` throws as require_room does, and returns `bytes`.
  static size_t charge(size_t bytes);
  static void refund(size_t bytes);

 private:
  void require(double bytes) const;

  int64_t limit_;
  const char* rule_;
  int64_t used_ = 0;
  MemoryAllowance* outer_;
};

}  // namespace wring
