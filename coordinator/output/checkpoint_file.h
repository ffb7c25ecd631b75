#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "core/base/encoding.h"

// A checkpoint on disk: "wringckp", the format's version in 32 bits, the content, and the 64-bit
// XXH3 of all that. Numbers are little-endian.
namespace wring {

// One name serves all, so the next checkpoint replaces what a killed job left of one.
inline constexpr const char* kUnfinishedCheckpoint = ".unfinished";

// Replaces `path` once the whole is on disk, and returns the checksum. If it throws Error, `path`
// is as it was.
uint64_t write_checkpoint(const std::filesystem::path& path,
                          const std::function<void(Encoder&)>& write_content);

struct CheckpointContent {
  Blob bytes;
  uint64_t checksum = 0;
  uint32_t format = 0;
};

// Absent if there is no such file, or, with a warning, if it is damaged. Throws InputError for a
// later format.
std::optional<CheckpointContent> read_checkpoint(const std::filesystem::path& path);

// Whether the file begins as a checkpoint does, or is empty.
bool looks_like_checkpoint(const std::filesystem::path& path);

}  // namespace wring
