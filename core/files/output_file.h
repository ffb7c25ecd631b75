#pragma once

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>

#include "core/base/error.h"

namespace wring {

// Takes its name only once complete. The model may still be mapped from the file that it replaces.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path)
      : path_(path),
        partial_(path.parent_path() / fmt::format(".wring-{:08x}", std::random_device()())),
        stream_(partial_, std::ios::binary) {
    check();
  }
  ~OutputFile() {
    std::error_code ignored;
    std::filesystem::remove(partial_, ignored);
  }

  std::ofstream& stream() { return stream_; }

  void check() const {
    if (stream_) return;
    throw Error("cannot write {}: {}", path_.string(), std::generic_category().message(errno));
  }

  // Files that belong together are all closed before any is committed.
  void close() {
    if (stream_.is_open()) stream_.close();
    check();
  }

  void commit() {
    close();
    std::filesystem::rename(partial_, path_);
  }

 private:
  std::filesystem::path path_;
  std::filesystem::path partial_;
  std::ofstream stream_;
};

}  // namespace wring
