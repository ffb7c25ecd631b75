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

bool is_jpeg_or_png(std::string_view bytes);

// These take a whole JPEG or PNG file, and tell which from its content. They throw InputError with
// the cause and the remedy; the caller adds the file's name.
//
// Reads only the header.
ImageSize measure_image(std::string_view bytes);
// Colours are as in Pillow's convert("RGB"), but that grey stays one channel, and 16-bit grey
// keeps its high byte.
Image decode_image(std::string_view bytes);
// The palette indices or grey values of a PNG.
ClassMap decode_class_map(std::string_view bytes);

// ITU-R 601 luma, rounded as in Pillow's convert("L").
Image to_gray(Image image);

}  // namespace wring
