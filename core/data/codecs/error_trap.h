#pragma once

#include <csetjmp>
#include <string>

#include "core/data/codecs/codec.h"

namespace wring {

// libjpeg and libpng report an error through a callback that must not return.
class ErrorTrap {
 public:
  // `calls` may hold nothing that has a destructor, since an error jumps out of it.
  template <typename Calls>
  void run(const Calls& calls) {
    if (setjmp(target_) != 0) refuse_damaged_image(cause_);
    calls();
  }

  [[noreturn]] void spring(const char* cause) {
    cause_ = cause;
    std::longjmp(target_, 1);
  }

 private:
  std::jmp_buf target_{};
  std::string cause_;
};

}  // namespace wring
