#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace wring {

// A file in the temporary folder. It has no name, so nothing is left behind however the process
// ends. Threads may share it.
class ScratchFile {
 public:
  // A failure throws Error: "`failure` the temporary folder (the cause); set TMPDIR to a folder
  // with room, or `remedy`".
  ScratchFile(std::string failure, std::string remedy);
  ~ScratchFile();
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  // Returns where the bytes start.
  size_t append(std::string_view bytes);
  size_t size() const { return size_; }

  // At least one byte. Each may be read once it has been appended. They cost no private memory, and
  // may outlive this.
  std::shared_ptr<const char> map(size_t start, size_t count) const;

 private:
  [[noreturn]] void fail(int cause) const;

  std::string failure_;
  std::string remedy_;
  int descriptor_ = -1;
  std::atomic<size_t> size_ = 0;
};

}  // namespace wring
