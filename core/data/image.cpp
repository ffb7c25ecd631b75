#include "core/data/image.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/data/codecs/codec.h"

namespace wring {
namespace {

const Codec* find_codec(std::string_view bytes) {
  for (const Codec* codec : {&kJpegCodec, &kPngCodec, &kWebpCodec, &kBmpCodec, &kTiffCodec}) {
    if (codec->recognizes(bytes)) return codec;
  }
  return nullptr;
}

const Codec& require_codec(std::string_view bytes) {
  if (const Codec* codec = find_codec(bytes)) return *codec;
  if (bytes.empty()) throw InputError("the file is empty; replace it or leave it out");
  throw InputError("the content is not {}; convert the image or leave it out", kImageFormats);
}

template <typename Value>
std::vector<Value> turn_pixels(const std::vector<Value>& stored, ImageSize size, int64_t channels,
                               Orientation orientation) {
  const int64_t turned_width = orientation.turn(size).width;
  std::vector<Value> turned(stored.size());
  for (int64_t y = 0; y < size.height; ++y) {
    const int64_t down = orientation.reverses_y() ? size.height - 1 - y : y;
    for (int64_t x = 0; x < size.width; ++x) {
      const int64_t across = orientation.reverses_x() ? size.width - 1 - x : x;
      const int64_t pixel =
          orientation.swaps_axes() ? across * turned_width + down : down * turned_width + across;
      std::copy_n(&stored[(y * size.width + x) * channels], channels, &turned[pixel * channels]);
    }
  }
  return turned;
}

}  // namespace

std::string to_string(ImageSize size) {
  return fmt::format("{} wide and {} high", size.width, size.height);
}

bool is_readable_image(std::string_view bytes) { return find_codec(bytes) != nullptr; }

ImageHeader read_image_header(std::string_view bytes) {
  return require_codec(bytes).read_header(bytes);
}

Image decode_image(std::string_view bytes) { return require_codec(bytes).decode(bytes); }

ClassMap decode_class_map(std::string_view bytes) {
  if (kPngCodec.recognizes(bytes)) return decode_png_classes(bytes);
  throw InputError("the mask is not a PNG; save it as a palette or grey PNG");
}

Image turn(Image image, Orientation orientation) {
  if (orientation.is_upright()) return image;
  return {orientation.turn(image.size), image.channels,
          turn_pixels(image.pixels, image.size, image.channels, orientation)};
}

ClassMap turn(ClassMap map, Orientation orientation) {
  if (orientation.is_upright()) return map;
  return {orientation.turn(map.size), turn_pixels(map.classes, map.size, 1, orientation)};
}

Image to_gray(Image image) {
  if (image.channels == 1) return image;
  const size_t count = image.pixels.size() / 3;
  for (size_t pixel = 0; pixel < count; ++pixel) {
    const uint8_t* rgb = &image.pixels[pixel * 3];
    image.pixels[pixel] = (rgb[0] * 19595U + rgb[1] * 38470U + rgb[2] * 7471U + 0x8000U) >> 16U;
  }
  image.pixels.resize(count);
  image.channels = 1;
  return image;
}

}  // namespace wring
