#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/data/dataset.h"
#include "core/data/file_bytes.h"

namespace wring {

enum class ListedLabel : uint8_t { kNone, kInteger, kReal, kMask };

struct ImageEntry {
  std::filesystem::path image;
  std::optional<double> label;
  std::filesystem::path mask;
};

// Image files in a fixed order, with whatever labels their list or folder gives them. Threads may
// share it.
class ImageFiles {
 public:
  virtual ~ImageFiles() = default;

  virtual int64_t count() const = 0;
  virtual ListedLabel label_kind() const = 0;  // the same for every entry
  virtual ImageEntry entry(int64_t index) const = 0;
  // The line that lists an image, "val.txt:17", or "" if none does. May be slow.
  virtual std::string locate(int64_t index) const = 0;
  // For each image, its place if numbers in names counted by value. Empty if that changes nothing,
  // or if the order was written down.
  virtual std::vector<int64_t> numeric_places() const { return {}; }
};

// These throw InputError. They do not check that the images exist.
//
// A text file of `image`, `image label` or `image mask.png` lines, or a table with a header.
std::unique_ptr<ImageFiles> open_image_list(const DatasetOptions& options, FileBytes bytes);
// Images in one folder, or in one sub-folder a class.
std::unique_ptr<ImageFiles> open_image_folder(const DatasetOptions& options);

// The names of the sub-folders that would be classes, in bytewise order. None if `path` is no such
// folder, or cannot be read.
std::vector<std::string> find_class_folders(const std::filesystem::path& path);

enum class ImageName : uint8_t { kNotImage, kSupported, kUnsupported };
// What a file's extension says of it.
ImageName classify_name(const std::filesystem::path& path);
bool has_image_extension(std::string_view name);  // supported or not

// The entries of a folder, sorted bytewise, without hidden ones and an archiver's leavings.
std::vector<std::filesystem::directory_entry> list_folder(const std::filesystem::path& folder);

}  // namespace wring
