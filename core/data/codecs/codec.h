#pragma once

#include <cstdint>
#include <string_view>

#include "core/data/image.h"

namespace wring {

// One format of image files. Its functions take a whole file, and keep the contracts of image.h.
// Of several pages or frames, they read the first.
struct Codec {
  bool (*recognizes)(std::string_view bytes);
  ImageHeader (*read_header)(std::string_view bytes);
  Image (*decode)(std::string_view bytes);
};

extern const Codec kJpegCodec;
extern const Codec kPngCodec;
extern const Codec kWebpCodec;
extern const Codec kBmpCodec;
extern const Codec kTiffCodec;

ClassMap decode_png_classes(std::string_view bytes);

// Throws InputError unless there are from 1 to kMaxPixels pixels.
ImageSize checked_size(int64_t width, int64_t height);
[[noreturn]] void refuse_damaged_image(std::string_view cause);

// EXIF's tag, or failing that its copy in XMP, as in Pillow. Either may be empty or damaged.
Orientation find_orientation(std::string_view exif, std::string_view xmp);

}  // namespace wring
