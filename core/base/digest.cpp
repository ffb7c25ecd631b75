#include "core/base/digest.h"

#include <fmt/format.h>
#include <xxhash.h>

namespace wring {

uint64_t digest_of(std::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string digest_text(uint64_t digest) { return fmt::format("{:016x}", digest); }

}  // namespace wring
