#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace wring {

// No image may have more pixels, before or after resizing.
constexpr int64_t kMaxPixels = int64_t{1} << 27;

struct ImageSize {
  int64_t width = 0;
  int64_t height = 0;
  bool operator==(const ImageSize&) const = default;
};

std::string to_string(ImageSize size);  // "640 wide and 480 high"

// Rows of grey or interleaved RGB pixels, with no gaps.
struct Image {
  ImageSize size;
  int64_t channels = 0;  // 1 or 3
  std::vector<uint8_t> pixels;
};

// A class for each pixel, row by row.
struct ClassMap {
  ImageSize size;
  std::vector<uint16_t> classes;
};

// EXIF's account of how to stand a stored picture upright: reverse some axes, then perhaps swap
// them.
struct Orientation {
  int64_t tag = 1;  // any value but 2 to 8 changes nothing

  bool is_upright() const { return tag < 2 || tag > 8; }
  bool reverses_x() const { return tag == 2 || tag == 3 || tag == 7 || tag == 8; }
  bool reverses_y() const { return tag == 3 || tag == 4 || tag == 6 || tag == 7; }
  bool swaps_axes() const { return tag >= 5 && tag <= 8; }
  ImageSize turn(ImageSize size) const {
    return swaps_axes() ? ImageSize{size.height, size.width} : size;
  }
};

struct ImageHeader {
  ImageSize size;  // as stored
  Orientation orientation;
};

inline constexpr std::string_view kImageFormats = "JPEG, PNG, WebP, BMP or TIFF";

// Whether a file starts as one of those formats does.
bool is_readable_image(std::string_view bytes);

// These take a whole file, tell its format from its content, and give its pixels as stored. They
// throw InputError with the cause and the remedy; the caller adds the file's name.
ImageHeader read_image_header(std::string_view bytes);
// Colours are as in Pillow's convert("RGB"), but that grey may stay one channel, and 16-bit grey
// keeps its high byte.
Image decode_image(std::string_view bytes);
// The palette indices or grey values of a PNG.
ClassMap decode_class_map(std::string_view bytes);

Image turn(Image image, Orientation orientation);
ClassMap turn(ClassMap map, Orientation orientation);

// ITU-R 601 luma, rounded as in Pillow's convert("L").
Image to_gray(Image image);

}  // namespace wring
