#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/data/file_bytes.h"

struct zip;

namespace wring {

bool is_zip(std::string_view bytes);

// Reads the members of a mapped zip file. One thread may use it at a time. Throws InputError.
class ZipArchive {
 public:
  struct Member {
    std::string name;
    uint64_t index;
    uint64_t size;  // unpacked
    bool stored;    // as opposed to compressed
  };

  ZipArchive(std::string origin, FileBytes bytes);
  ~ZipArchive();
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;

  std::vector<Member> members() const;

  // Up to `count` bytes from the start of a member.
  std::string head(const Member& member, size_t count) const;

  // A view of a stored member, whose checksum goes unchecked, or an unpacked copy of a compressed
  // one. It outlives the archive.
  FileBytes load(const Member& member) const;

 private:
  struct Cursor;
  class MemberReader;

  std::string origin_;
  std::unique_ptr<Cursor> cursor_;
  zip* archive_ = nullptr;
};

struct NewZipMember {
  std::string name;
  std::vector<std::string_view> pieces;
};

// Stores the members uncompressed. An earlier file is replaced only once the new one is whole.
void write_zip(const std::filesystem::path& path, const std::vector<NewZipMember>& members);

}  // namespace wring
