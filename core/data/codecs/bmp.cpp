#include <allheaders.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <mutex>

#include "core/base/error.h"
#include "core/data/codecs/codec.h"

namespace wring {
namespace {

// Where the fields of the headers are. They are little-endian, as is every CPU that wring runs on.
constexpr size_t kPixelsOffsetAt = 10;
constexpr size_t kInfoSizeAt = 14;
constexpr size_t kWidthAt = 18;
constexpr size_t kHeightAt = 22;
constexpr size_t kDepthAt = 28;
constexpr size_t kCompressionAt = 30;
constexpr size_t kMasksAt = 54;

constexpr uint32_t kPlainInfoSize = 40;
constexpr uint32_t kBitFields = 3;  // a value of the compression

template <typename Value>
Value bmp_field(std::string_view bytes, size_t at) {
  if (at + sizeof(Value) > bytes.size()) refuse_damaged_image("the BMP header ends early");
  Value value{};
  std::memcpy(&value, &bytes[at], sizeof(Value));
  return value;
}

// Text may start with "BM" too, but has no zero bytes in the place of the header's size.
bool is_bmp(std::string_view bytes) {
  return bytes.starts_with("BM") && bytes.size() >= kWidthAt &&
         bmp_field<uint32_t>(bytes, kInfoSizeAt) < 256;
}

// Programs that keep alpha spell out the usual places of red, green and blue.
bool has_plain_pixels(std::string_view bytes) {
  const auto depth = bmp_field<uint16_t>(bytes, kDepthAt);
  const auto compression = bmp_field<uint32_t>(bytes, kCompressionAt);
  if (compression != kBitFields) return compression == 0 && depth != 16;
  using Masks = std::array<uint32_t, 3>;
  return depth == 32 && bmp_field<Masks>(bytes, kMasksAt) == Masks{0xFF0000, 0xFF00, 0xFF};
}

ImageHeader read_bmp_header(std::string_view bytes) {
  if (bmp_field<uint32_t>(bytes, kInfoSizeAt) < kPlainInfoSize || !has_plain_pixels(bytes)) {
    throw InputError(
        "the BMP is compressed, has 16-bit or reordered colours, or is OS/2's; save it as a 24-bit "
        "BMP or as PNG");
  }
  // Rows that go from the top down have a negative height.
  return {checked_size(bmp_field<int32_t>(bytes, kWidthAt),
                       std::abs(int64_t{bmp_field<int32_t>(bytes, kHeightAt)}))};
}

// Leptonica takes only the oldest header, with nothing but a palette between it and the pixels, and
// nothing after them. The later ones add only what goes unused here.
std::string with_plain_header(std::string_view bytes, ImageSize size) {
  const int64_t depth = bmp_field<uint16_t>(bytes, kDepthAt);
  const size_t palette_at = kInfoSizeAt + bmp_field<uint32_t>(bytes, kInfoSizeAt);
  const size_t pixels_at = bmp_field<uint32_t>(bytes, kPixelsOffsetAt);
  const size_t pixel_bytes = (size.width * depth + 31) / 32 * 4 * size.height;
  if (pixels_at < palette_at || pixels_at + pixel_bytes > bytes.size()) {
    refuse_damaged_image("the BMP file ends early");
  }
  std::string plain(bytes.substr(0, kCompressionAt));
  plain.resize(kInfoSizeAt + kPlainInfoSize);
  if (depth <= 8) {
    const size_t full_palette = size_t{4} << static_cast<size_t>(depth);
    plain += bytes.substr(palette_at, pixels_at - palette_at);
    plain.resize(kInfoSizeAt + kPlainInfoSize + full_palette);
  }
  const auto offset = static_cast<uint32_t>(plain.size());
  std::memcpy(&plain[kPixelsOffsetAt], &offset, sizeof(offset));
  std::memcpy(&plain[kInfoSizeAt], &kPlainInfoSize, sizeof(kPlainInfoSize));
  return plain.append(bytes.substr(pixels_at, pixel_bytes));
}

struct PixDeleter {
  void operator()(PIX* pix) const { pixDestroy(&pix); }
};

Image decode_bmp(std::string_view bytes) {
  static std::once_flag silenced;
  std::call_once(silenced, [] { setMsgSeverity(L_SEVERITY_NONE); });

  Image image{read_bmp_header(bytes).size, 3};
  const std::string plain = with_plain_header(bytes, image.size);
  const std::unique_ptr<PIX, PixDeleter> stored(
      pixReadMemBmp(reinterpret_cast<const l_uint8*>(plain.data()), plain.size()));
  const std::unique_ptr<PIX, PixDeleter> rgb(stored ? pixConvertTo32(stored.get()) : nullptr);
  if (!rgb) refuse_damaged_image("its BMP pixels cannot be decoded");

  const int64_t count = image.size.width * image.size.height;
  const l_uint32* words = pixGetData(rgb.get());
  image.pixels.resize(count * 3);
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    image.pixels[pixel * 3] = words[pixel] >> L_RED_SHIFT;
    image.pixels[pixel * 3 + 1] = words[pixel] >> L_GREEN_SHIFT;
    image.pixels[pixel * 3 + 2] = words[pixel] >> L_BLUE_SHIFT;
  }
  return image;
}

}  // namespace

const Codec kBmpCodec{is_bmp, read_bmp_header, decode_bmp};

}  // namespace wring
