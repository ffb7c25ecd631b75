#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/data/coco.h"
#include "core/data/image.h"

namespace wring {

// Stands images upright as Preprocess::exif says, and keeps their masks and boxes upon them. Throws
// InputError with the cause and the remedy; the caller adds the file's name.
class Upright {
 public:
  explicit Upright(std::optional<bool> exif) : exif_(exif) {}

  ImageSize size(const ImageHeader& image) const { return applied(image).turn(image.size); }
  Image image(std::string_view bytes) const;
  // The result has the size of its image.
  ClassMap mask(std::string_view bytes, const ImageHeader& image) const;
  std::vector<CocoBox> boxes(const AnnotatedImage& annotated, const ImageHeader& image) const;

 private:
  Orientation applied(const ImageHeader& image) const {
    return exif_.value_or(true) ? image.orientation : Orientation();
  }
  [[noreturn]] void refuse_size(std::string_view what, ImageSize drawn,
                                const ImageHeader& image) const;
  Orientation turn_of_labels(std::string_view what, std::optional<ImageSize> drawn,
                             const ImageHeader& image) const;

  std::optional<bool> exif_;
};

}  // namespace wring
