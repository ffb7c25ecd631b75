#pragma once

#include <memory>
#include <optional>
#include <streambuf>
#include <string>
#include <string_view>

#include "core/base/scratch_file.h"

namespace wring {

// Bytes that never change, in memory or in a mapped file. Copies share them.
class Blob {
 public:
  Blob() = default;
  Blob(std::string bytes);
  // `owner` keeps `bytes` valid.
  Blob(std::shared_ptr<const void> owner, std::string_view bytes)
      : owner_(std::move(owner)), bytes_(bytes) {}

  operator std::string_view() const { return bytes_; }
  std::string_view bytes() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  bool empty() const { return bytes_.empty(); }
  Blob from(size_t start) const { return {owner_, bytes_.substr(start)}; }

 private:
  std::shared_ptr<const void> owner_;
  std::string_view bytes_;
};

// Makes a Blob, which goes to the temporary folder if it is large and that folder takes files.
// Writing throws Error if the folder is full.
class BlobWriter : public std::streambuf {
 public:
  // Of memory that a blob takes on its way.
  static constexpr size_t kPieceBytes = size_t{1} << 20U;

  void append(std::string_view bytes);
  Blob finish() &&;

 private:
  std::streamsize xsputn(const char* bytes, std::streamsize count) override;

  std::string pending_;
  std::optional<ScratchFile> file_;
  bool has_no_file_ = false;
};

}  // namespace wring
