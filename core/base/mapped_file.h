#pragma once

#include <cstddef>
#include <filesystem>
#include <string_view>

namespace wring {

// A whole file, mapped read-only. Threads may share it.
class MappedFile {
 public:
  // Throws InputError, naming the file, if it is missing, a folder or unreadable.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  // Valid while this object lives.
  std::string_view bytes() const { return {static_cast<const char*>(data_), size_}; }

 private:
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace wring
