#include "core/data/image.h"

// jpeglib.h needs <cstdio> before it, and jerror.h needs jpeglib.h.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <png.h>

#include <csetjmp>
#include <cstring>

#include "core/base/error.h"

namespace wring {
namespace {

bool is_jpeg(std::string_view bytes) { return bytes.starts_with("\xFF\xD8\xFF"); }
bool is_png(std::string_view bytes) { return bytes.starts_with("\x89PNG\r\n\x1A\n"); }

void check_format(std::string_view bytes) {
  if (is_jpeg_or_png(bytes)) return;
  if (bytes.empty()) throw InputError("the file is empty; replace it or leave it out");
  throw InputError("the content is neither JPEG nor PNG; convert the image or leave it out");
}

ImageSize checked_size(int64_t width, int64_t height) {
  if (width * height <= kMaxPixels) return {width, height};
  throw InputError("the image is {}, which is over the limit of {} pixels; scale it down",
                   to_string(ImageSize{width, height}), kMaxPixels);
}

// Both libraries report an error through a callback that must not return.
class ErrorTrap {
 public:
  // `calls` may hold nothing that has a destructor, since an error jumps out of it.
  template <typename Calls>
  void run(const Calls& calls) {
    if (setjmp(target_) != 0) {
      throw InputError("the image is truncated or damaged ({}); replace it or leave it out",
                       cause_);
    }
    calls();
  }

  [[noreturn]] void spring(const char* cause) {
    cause_ = cause;
    std::longjmp(target_, 1);
  }

 private:
  std::jmp_buf target_{};
  std::string cause_;
};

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
      jpeg_read_header(&state_, TRUE);
    });
    return checked_size(state_.image_width, state_.image_height);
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

class PngReader {
 public:
  explicit PngReader(std::string_view bytes) : unread_(bytes) {}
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

  std::string_view unread_;
  ErrorTrap trap_;
  png_structp state_ = nullptr;
  png_infop info_ = nullptr;
};

}  // namespace

std::string to_string(ImageSize size) {
  return fmt::format("{} wide and {} high", size.width, size.height);
}

bool is_jpeg_or_png(std::string_view bytes) { return is_jpeg(bytes) || is_png(bytes); }

ImageSize measure_image(std::string_view bytes) {
  check_format(bytes);
  return is_jpeg(bytes) ? JpegReader(bytes).read_header() : PngReader(bytes).read_header();
}

Image decode_image(std::string_view bytes) {
  check_format(bytes);
  return is_jpeg(bytes) ? JpegReader(bytes).decode() : PngReader(bytes).decode();
}

ClassMap decode_class_map(std::string_view bytes) {
  if (!is_png(bytes)) throw InputError("the mask is not a PNG; save it as a palette or grey PNG");
  return PngReader(bytes).decode_classes();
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
