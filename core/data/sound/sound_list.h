#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

struct SoundEntry {
  std::filesystem::path file;
  std::optional<std::string> transcript;  // all entries have one, or none has
  std::string where;                      // it is written: "list.txt:17"; or else the file
};

// The sounds in a folder, at any depth and in bytewise order, or those that a file lists. They have
// transcripts only if something reads labels. Throws InputError, also if there are none.
std::vector<SoundEntry> list_sounds(const DatasetOptions& options);

// Whether a folder's first sound comes before any image, or the start of a file names a sound.
bool seems_to_hold_sounds(const std::filesystem::path& path);

}  // namespace wring
