// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "core/base/error.h"
#include "core/data/codecs/codec.h"
#include "core/data/codecs/error_trap.h"

namespace wring {
namespace {

// Adobe's programs store ink inverted, so that 255 is none; like Pillow, this takes every file so.
Image cmyk_to_rgb(const Image& cmyk) {
  Image rgb{cmyk.size, 3, std::vector<uint8_t>(cmyk.pixels.size() / 4 * 3)};
  for (size_t pixel = 0; pixel < cmyk.pixels.size() / 4; ++pixel) {
    const uint8_t* inks = &cmyk.pixels[pixel * 4];
    for (size_t channel = 0; channel < 3; ++channel) {
      rgb.pixels[pixel * 3 + channel] = (inks[channel] * inks[3] + 127) / 255;
    }
  }
  return rgb;
}

class JpegReader {
 public:
  explicit JpegReader(std::string_view bytes) : bytes_(bytes) {
    state_.err = jpeg_std_error(&errors_);
    state_.client_data = &trap_;
    errors_.error_exit = fail;
    errors_.emit_message = screen_warning;
  }
  ~JpegReader() { jpeg_destroy_decompress(&state_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  ImageSize read_header() {
    trap_.run([&] {
      jpeg_create_decompress(&state_);
      jpeg_mem_src(&state_, reinterpret_cast<const unsigned char*>(bytes_.data()), bytes_.size());
      jpeg_save_markers(&state_, JPEG_APP0 + 1, 0xFFFF);
      jpeg_read_header(&state_, TRUE);
    });
    return checked_size(state_.image_width, state_.image_height);
  }

  // After read_header().
  Orientation orientation() const {
    std::string_view exif;
    std::string_view xmp;
    for (auto* marker = state_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view text(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (exif.empty() && text.starts_with("Exif")) exif = text;
      if (text.starts_with("http://ns.adobe.com/xap/1.0/")) xmp = text;
    }
    return find_orientation(exif, xmp);
  }

  // By default the library gives grey, RGB, or CMYK for both CMYK and YCCK.
  Image decode() {
    Image image{read_header(), state_.num_components};
    if (state_.out_color_space == JCS_UNKNOWN) {
      throw InputError("the JPEG has {} channels; save it as grey or RGB", image.channels);
    }
    const int64_t row_bytes = image.size.width * image.channels;
    image.pixels.resize(row_bytes * image.size.height);
    trap_.run([&] {
      jpeg_start_decompress(&state_);
      while (state_.output_scanline < state_.output_height) {
        JSAMPROW row = &image.pixels[state_.output_scanline * row_bytes];
        jpeg_read_scanlines(&state_, &row, 1);
      }
      jpeg_finish_decompress(&state_);
    });
    if (image.channels == 4) return cmyk_to_rgb(image);
    return image;
  }

 private:
  static void fail(j_common_ptr state) {
    char cause[JMSG_LENGTH_MAX];
    state->err->format_message(state, cause);
    static_cast<ErrorTrap*>(state->client_data)->spring(cause);
  }

  // The library only warns when it makes up pixels for data that it lacks.
  static void screen_warning(j_common_ptr state, int /*level*/) {
    const int code = state->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC) {
      fail(state);
    }
  }

  std::string_view bytes_;
  ErrorTrap trap_;
  jpeg_error_mgr errors_{};
  jpeg_decompress_struct state_{};
};

bool is_jpeg(std::string_view bytes) { return bytes.starts_with("\xFF\xD8\xFF"); }

ImageHeader read_jpeg_header(std::string_view bytes) {
  JpegReader reader(bytes);
  return {reader.read_header(), reader.orientation()};
}

Image decode_jpeg(std::string_view bytes) { return JpegReader(bytes).decode(); }

}  // namespace

const Codec kJpegCodec{is_jpeg, read_jpeg_header, decode_jpeg};

}  // namespace wring
