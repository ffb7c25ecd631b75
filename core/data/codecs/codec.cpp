#include "core/data/codecs/codec.h"

#include <libexif/exif-data.h>

#include <memory>
#include <optional>

#include "core/base/error.h"

namespace wring {
namespace {

std::optional<int64_t> orientation_in_exif(std::string_view exif) {
  if (exif.empty()) return std::nullopt;
  // libexif wants the heading that JPEG files have, and other formats mostly lack.
  constexpr std::string_view kHeading("Exif\0\0", 6);
  const std::string block = std::string(exif.starts_with(kHeading) ? "" : kHeading).append(exif);
  const std::unique_ptr<ExifData, void (*)(ExifData*)> data(exif_data_new(), exif_data_unref);
  if (!data) throw std::bad_alloc();
  exif_data_unset_option(data.get(), EXIF_DATA_OPTION_FOLLOW_SPECIFICATION);
  exif_data_load_data(data.get(), reinterpret_cast<const unsigned char*>(block.data()),
                      block.size());
  const ExifEntry* entry = exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION);
  if (entry == nullptr || entry->components != 1) return std::nullopt;
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  if (entry->format == EXIF_FORMAT_SHORT) return exif_get_short(entry->data, order);
  if (entry->format == EXIF_FORMAT_LONG) return exif_get_long(entry->data, order);
  return std::nullopt;
}

}  // namespace

ImageSize checked_size(int64_t width, int64_t height) {
  if (width < 1 || height < 1) refuse_damaged_image("it has no pixels");
  if (width <= kMaxPixels / height) return {width, height};
  throw InputError("the image is {}, which is over the limit of {} pixels; scale it down",
                   to_string(ImageSize{width, height}), kMaxPixels);
}

void refuse_damaged_image(std::string_view cause) {
  throw InputError("the image is truncated or damaged ({}); replace it or leave it out", cause);
}

Orientation find_orientation(std::string_view exif, std::string_view xmp) {
  if (const std::optional<int64_t> tag = orientation_in_exif(exif)) return {*tag};
  for (const std::string_view start : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    const size_t at = xmp.find(start);
    if (at < xmp.size() && at + start.size() < xmp.size()) return {xmp[at + start.size()] - '0'};
  }
  return {};
}

}  // namespace wring
