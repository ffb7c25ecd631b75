#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace wring {

struct TranscriptRow {
  std::string name;  // of a sound, as written but with forward slashes
  std::optional<std::string> text;
  int64_t line = 0;
};

// Whether a name is that of a sound which exists.
using SoundTest = std::function<bool(const std::string& name)>;

// Reads `SOUND TEXT` lines, a table with a header, or JSON lines. A row is given even if its sound
// does not exist. Throws InputError.
std::vector<TranscriptRow> read_transcript_table(const std::filesystem::path& path,
                                                 const SoundTest& is_sound);

// All the text of a file that holds one transcript. Throws InputError.
std::string read_lone_transcript(const std::filesystem::path& path);

// Takes out what is noted and not spoken, such as "[noise]" or "<sil>". Gives whether there was
// any.
bool remove_marks(std::string& transcript);

}  // namespace wring
