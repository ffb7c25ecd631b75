#include "core/data/upright.h"

#include <utility>

#include "core/base/error.h"

namespace wring {

Image Upright::image(std::string_view bytes) const {
  return turn(decode_image(bytes), applied(read_image_header(bytes)));
}

ClassMap Upright::mask(std::string_view bytes, const ImageHeader& image) const {
  constexpr std::string_view kWhat = "the mask";
  ClassMap stored = decode_class_map(bytes);
  Orientation orientation = applied(read_image_header(bytes));
  if (orientation.is_upright()) orientation = turn_of_labels(kWhat, stored.size, image);
  if (const ImageSize turned = orientation.turn(stored.size); turned != size(image)) {
    refuse_size(kWhat, turned, image);
  }
  return turn(std::move(stored), orientation);
}

std::vector<CocoBox> Upright::boxes(const AnnotatedImage& annotated,
                                    const ImageHeader& image) const {
  std::vector<CocoBox> boxes = annotated.boxes;
  if (boxes.empty()) return boxes;
  const Orientation orientation = turn_of_labels("the annotated picture", annotated.size, image);
  for (CocoBox& box : boxes) {
    if (orientation.reverses_x()) box.x = static_cast<double>(image.size.width) - box.x - box.width;
    if (orientation.reverses_y()) {
      box.y = static_cast<double>(image.size.height) - box.y - box.height;
    }
    if (orientation.swaps_axes()) {
      std::swap(box.x, box.y);
      std::swap(box.width, box.height);
    }
  }
  return boxes;
}

void Upright::refuse_size(std::string_view what, ImageSize drawn, const ImageHeader& image) const {
  const bool fits_if_turned = drawn == image.orientation.turn(image.size);
  throw InputError("{} is {}, but its image is {}; {}", what, to_string(drawn),
                   to_string(size(image)),
                   fits_if_turned ? "remove `exif: false`, so that the image is stood upright"
                                  : "give both one size");
}

// Labels were drawn either on the upright picture or on the stored pixels. Only a quarter turn of a
// picture that is not square shows which.
Orientation Upright::turn_of_labels(std::string_view what, std::optional<ImageSize> drawn,
                                    const ImageHeader& image) const {
  if (drawn && *drawn != size(image) && *drawn != image.size) refuse_size(what, *drawn, image);
  if (drawn && size(image) != image.size) {
    return *drawn == image.size ? image.orientation : Orientation();
  }
  if (applied(image).is_upright() || exif_.has_value()) return {};
  throw InputError(
      "the image has EXIF orientation {}, and nothing shows whether {} is turned likewise; under "
      "`preprocess`, write `exif: true` if the labels were drawn on upright images, as viewers "
      "show "
      "them, or `exif: false` if on the pixels as stored",
      image.orientation.tag, what);
}

}  // namespace wring
