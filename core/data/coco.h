#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/data/image.h"

namespace wring {

struct CocoBox {
  double x, y, width, height;  // in the original image's pixels
  int64_t class_index;         // the position of its category, in ascending order of id
  bool is_crowd;
  double area;
};

struct AnnotatedImage {
  std::string file_name;
  std::optional<ImageSize> size;  // if the annotations state one
  std::vector<CocoBox> boxes;
};

// The boxes of a COCO annotation file. Threads may share it. Throws InputError.
class CocoAnnotations {
 public:
  explicit CocoAnnotations(const std::filesystem::path& path);

  // Matches by file name, and by folder too where that name repeats.
  const AnnotatedImage& find(const std::filesystem::path& image) const;

 private:
  std::string path_;
  std::multimap<std::string, AnnotatedImage> images_;  // by the last part of the name
};

}  // namespace wring
