#pragma once

#include <cstdint>
#include <string_view>

#include "core/base/error.h"
#include "core/base/log.h"

// What every fuzz target shares. Each is one source, which defines read_input(); launch/fuzz builds
// and runs it.

// It may throw InputError. Any other exception is a fault.
void read_input(std::string_view bytes);

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    read_input({reinterpret_cast<const char*>(data), size});
  } catch (const wring::InputError&) {
    return 0;
  }
  return 0;
}

// These keep the library's definitions from being linked.
void wring::log_info(std::string_view /*message*/) {}
void wring::log_warning(std::string_view /*message*/) {}
void wring::log_debug(std::string_view /*message*/) {}
