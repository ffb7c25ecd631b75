#pragma once

#include <cstdint>
#include <filesystem>

namespace wring {

// Of up to `count` bytes of a file, from `first`. They are read in blocks, each of which seeds the
// next one's digest, so memory stays flat. A file that cannot be read gives `seed`.
uint64_t digest_of_file(const std::filesystem::path& file, uint64_t seed = 0, uintmax_t first = 0,
                        uintmax_t count = UINTMAX_MAX);

// Changes whenever a file is written or replaced, even if its size and its time are then put back.
// Zero for anything but a regular file.
uint64_t stamp_of(const std::filesystem::path& file);

}  // namespace wring
