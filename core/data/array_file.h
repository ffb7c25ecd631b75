#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/data/array.h"
#include "core/data/array_headers.h"
#include "core/data/zip_archive.h"

namespace wring {

// Whether a file's content, or failing that its name, says .npy, .npz or IDX.
bool is_array_file(const std::filesystem::path& path, std::string_view bytes);

// The named arrays of an .npz file, or the one array of an .npy or IDX file. An array that nobody
// asks for is not parsed. One thread may use it at a time. Throws InputError.
class ArrayFile {
 public:
  ArrayFile(const std::filesystem::path& path, const FileBytes& bytes);
  explicit ArrayFile(const std::filesystem::path& path) : ArrayFile(path, load_file(path)) {}

  const std::string& path() const { return path_; }
  bool is_archive() const { return archive_ != nullptr; }
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;

  // The rest require one of names().
  std::string origin(const std::string& name) const;
  // Reads only the header.
  ArrayFormat format(const std::string& name) const;
  // The array outlives this object.
  Array open(const std::string& name) const;

 private:
  std::string path_;
  std::optional<Array> only_;
  std::unique_ptr<ZipArchive> archive_;
  std::map<std::string, ZipArchive::Member> members_;
};

}  // namespace wring
