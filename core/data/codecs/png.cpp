#include <png.h>

#include <charconv>
#include <cstring>
#include <span>

#include "core/base/error.h"
#include "core/data/codecs/codec.h"
#include "core/data/codecs/error_trap.h"

namespace wring {
namespace {

constexpr std::string_view kPngSignature = "\x89PNG\r\n\x1A\n";

// The chunk may follow the pixels, which libpng would have to decode to reach it.
std::string_view find_exif_chunk(std::string_view bytes) {
  constexpr size_t kFraming = 12;  // a length and a type before the data, and a checksum after
  for (size_t at = kPngSignature.size(); at + kFraming <= bytes.size();) {
    const size_t length = png_get_uint_32(reinterpret_cast<png_const_bytep>(&bytes[at]));
    const std::string_view type = bytes.substr(at + 4, 4);
    if (type == "eXIf") return bytes.substr(at + 8, length);
    if (type == "IEND") break;
    at += kFraming + length;
  }
  return {};
}

// ImageMagick's older form: three lines of heading, and then lines of hexadecimal digits.
std::string decode_raw_profile(std::string_view text) {
  for (int line = 0; line < 3; ++line) text.remove_prefix(text.find('\n') + 1);
  std::string bytes;
  while (text.size() >= 2) {
    uint8_t byte = 0;
    const std::string_view pair = text.substr(0, 2);
    const bool is_byte =
        std::from_chars(pair.data(), pair.data() + pair.size(), byte, 16).ec == std::errc();
    if (is_byte) bytes += static_cast<char>(byte);
    text.remove_prefix(is_byte ? 2 : 1);
  }
  return bytes;
}

class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : bytes_(bytes), unread_(bytes) {}
  ~PngReader() { png_destroy_read_struct(&state_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  ImageSize read_header() {
    trap_.run([&] {
      state_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, &trap_, fail, ignore_warning);
      info_ = png_create_info_struct(state_);
      if (info_ == nullptr) trap_.spring("libpng could not start");
      png_set_read_fn(state_, &unread_, supply);
      png_read_info(state_, info_);
    });
    return checked_size(png_get_image_width(state_, info_), png_get_image_height(state_, info_));
  }

  // After read_header().
  Orientation orientation() const {
    std::string exif(find_exif_chunk(bytes_));
    std::string_view xmp;
    png_textp texts = nullptr;
    const int count = png_get_text(state_, info_, &texts, nullptr);
    for (const png_text& text : std::span(texts, count)) {
      const std::string_view key = text.key;
      if (key == "XML:com.adobe.xmp") xmp = text.text;
      if (key == "Raw profile type exif" && exif.empty()) exif = decode_raw_profile(text.text);
    }
    return find_orientation(exif, xmp);
  }

  Image decode() {
    Image image{.size = read_header()};
    png_set_expand(state_);
    png_set_strip_16(state_);
    image.pixels = read_rows(image.size.height);
    image.channels = png_get_channels(state_, info_);
    return image;
  }

  ClassMap decode_classes() {
    ClassMap map{.size = read_header()};
    const int type = png_get_color_type(state_, info_);
    if (type == PNG_COLOR_TYPE_RGB || type == PNG_COLOR_TYPE_RGB_ALPHA) {
      throw InputError("the mask is in colour; save class numbers as a palette or greyscale PNG");
    }
    png_set_packing(state_);
    const std::vector<uint8_t> bytes = read_rows(map.size.height);
    const bool wide = png_get_bit_depth(state_, info_) == 16;
    map.classes.resize(map.size.width * map.size.height);
    for (size_t pixel = 0; pixel < map.classes.size(); ++pixel) {
      map.classes[pixel] = wide ? bytes[2 * pixel] * 256 + bytes[2 * pixel + 1] : bytes[pixel];
    }
    return map;
  }

 private:
  static void fail(png_structp state, png_const_charp cause) {
    static_cast<ErrorTrap*>(png_get_error_ptr(state))->spring(cause);
  }

  // Warnings concern metadata, such as colour profiles, which go unused.
  static void ignore_warning(png_structp /*state*/, png_const_charp /*cause*/) {}

  static void supply(png_structp state, png_bytep destination, size_t count) {
    auto& unread = *static_cast<std::string_view*>(png_get_io_ptr(state));
    if (count > unread.size()) png_error(state, "the PNG file ends early");
    std::memcpy(destination, unread.data(), count);
    unread.remove_prefix(count);
  }

  std::vector<uint8_t> read_rows(int64_t height) {
    png_set_strip_alpha(state_);
    const int passes = png_set_interlace_handling(state_);
    trap_.run([&] { png_read_update_info(state_, info_); });
    const size_t row_bytes = png_get_rowbytes(state_, info_);
    std::vector<uint8_t> bytes(row_bytes * height);
    trap_.run([&] {
      for (int64_t row = 0; row < height * passes; ++row) {
        png_read_row(state_, &bytes[row % height * row_bytes], nullptr);
      }
      png_read_end(state_, nullptr);
    });
    return bytes;
  }

  std::string_view bytes_;
  std::string_view unread_;
  ErrorTrap trap_;
  png_structp state_ = nullptr;
  png_infop info_ = nullptr;
};

bool is_png(std::string_view bytes) { return bytes.starts_with(kPngSignature); }

ImageHeader read_png_header(std::string_view bytes) {
  PngReader reader(bytes);
  return {reader.read_header(), reader.orientation()};
}

Image decode_png(std::string_view bytes) { return PngReader(bytes).decode(); }

}  // namespace

const Codec kPngCodec{is_png, read_png_header, decode_png};

ClassMap decode_png_classes(std::string_view bytes) { return PngReader(bytes).decode_classes(); }

}  // namespace wring
