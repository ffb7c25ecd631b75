#pragma once

#include <functional>
#include <string>

#include "core/base/error.h"

namespace wring {

// Says which file or key an InputError of `work` is about.
inline void in_context(const std::string& where, const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    throw InputError("{}: {}", where, error.what());
  }
}

}  // namespace wring
