#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

// What this machine has room for, in bytes.
namespace wring {

// Its memory and swap, or less if a control group, as Slurm's or a container's, allows less.
int64_t memory_of_host();

// As `ulimit -d` sets it.
std::optional<int64_t> memory_of_process();

struct FreeSpace {
  int64_t bytes;
  uint64_t file_system;
};

// Where `folder` is, or would be made. Absent if that cannot be told.
std::optional<FreeSpace> free_space(std::filesystem::path folder);

}  // namespace wring
