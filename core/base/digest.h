#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace wring {

// The 64-bit XXH3 of `bytes`. It is the same in every build, so it may be stored.
uint64_t digest_of(std::string_view bytes, uint64_t seed = 0);

// Sixteen hexadecimal digits.
std::string digest_text(uint64_t digest);

}  // namespace wring
