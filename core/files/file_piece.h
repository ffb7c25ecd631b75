#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

namespace wring {

// A tensor's bytes, which any rank can make and write where they belong.
struct FilePiece {
  using Sink = std::function<void(std::string_view bytes)>;

  std::filesystem::path file;
  int64_t offset;
  int64_t bytes;
  std::function<void(const Sink&)> produce;  // gives them in order, in any number of parts
};

// Whether a writer writes its tensors, or leaves room for them to be written as pieces.
enum class TensorBytes : uint8_t { kWritten, kLeftOut };

// Goes past `bytes` of a file, which then read as zeros.
inline void leave_room(std::ostream& file, int64_t bytes) {
  if (bytes > 0) file.seekp(bytes - 1, std::ios::cur).put('\0');
}

}  // namespace wring
