#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "core/base/error.h"
#include "core/data/codecs/codec.h"

namespace wring {
namespace {

// A strip of the largest image, with four 16-bit samples a pixel.
constexpr int64_t kMostTiffBufferBytes = kMaxPixels * 8;

class TiffReader {
 public:
  explicit TiffReader(std::string_view bytes) : bytes_(bytes) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    if (!options) throw std::bad_alloc();
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kMostTiffBufferBytes);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), note_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), screen_warning, this);
    file_.reset(TIFFClientOpenExt("TIFF", "r", this, supply, write_nothing, seek, close, size,
                                  nullptr, nullptr, options.get()));
    if (!file_) refuse_damaged_image(cause_);
    cause_.clear();  // of tags that the library could do without
  }
  TiffReader(const TiffReader&) = delete;
  TiffReader& operator=(const TiffReader&) = delete;

  ImageHeader read_header() const {
    std::array<char, 1024> objection{};
    if (field<uint16_t>(TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_UINT) {
      refuse_kind("its samples are signed or floating-point numbers");
    }
    if (TIFFRGBAImageOK(file_.get(), objection.data()) == 0) refuse_kind(objection.data());
    if (field<uint16_t>(TIFFTAG_PHOTOMETRIC) <= PHOTOMETRIC_MINISBLACK &&
        field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL) > 2) {
      refuse_kind("it has several bands, which are not colours");
    }
    return {checked_size(field<uint32_t>(TIFFTAG_IMAGEWIDTH), field<uint32_t>(TIFFTAG_IMAGELENGTH)),
            {field<uint16_t>(TIFFTAG_ORIENTATION)}};
  }

  Image decode() {
    const ImageHeader header = read_header();
    const auto [width, height] = header.size;
    const bool is_premultiplied = leave_colours_as_stored();
    std::vector<uint32_t> words(width * height);
    // Asked for the file's own orientation, the library leaves the pixels where they are.
    const int status = TIFFReadRGBAImageOriented(file_.get(), width, height, words.data(),
                                                 static_cast<int>(header.orientation.tag), 1);
    if (status == 0 || !cause_.empty()) refuse_damaged_image(cause_);

    Image image{header.size, 3};
    image.pixels.reserve(words.size() * 3);
    for (const uint32_t word : words) {
      const uint32_t alpha = is_premultiplied ? TIFFGetA(word) : 255;
      for (const uint32_t level : {TIFFGetR(word), TIFFGetG(word), TIFFGetB(word)}) {
        image.pixels.push_back(alpha == 0 ? 0 : std::min(level * 255 / alpha, 255U));
      }
    }
    return image;
  }

 private:
  [[noreturn]] static void refuse_kind(std::string_view cause) {
    throw InputError(
        "this kind of TIFF cannot be read ({}); save it as 8-bit grey or RGB, or save the model's "
        "input as .npy",
        cause);
  }

  template <typename Value>
  Value field(uint32_t tag) const {
    Value value = 0;
    TIFFGetFieldDefaulted(file_.get(), tag, &value);
    return value;
  }

  // The library multiplies colours by alpha unless it is told that they have been. Returns whether
  // they really have.
  bool leave_colours_as_stored() {
    uint16_t count = 0;
    uint16_t* kinds = nullptr;
    TIFFGetFieldDefaulted(file_.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds);
    if (count == 0) return false;
    if (kinds[0] == EXTRASAMPLE_ASSOCALPHA) return true;
    std::vector<uint16_t> claimed(count, EXTRASAMPLE_ASSOCALPHA);
    TIFFSetField(file_.get(), TIFFTAG_EXTRASAMPLES, count, claimed.data());
    return false;
  }

  static TiffReader& self(void* handle) { return *static_cast<TiffReader*>(handle); }

  static int note_error(TIFF* /*file*/, void* handle, const char* /*module*/, const char* format,
                        va_list values) {
    std::array<char, 256> text{};
    std::vsnprintf(text.data(), text.size(), format, values);
    if (self(handle).cause_.empty()) self(handle).cause_ = text.data();
    return 1;
  }

  // Warnings concern metadata, but for libjpeg's, which makes up pixels for data that it lacks.
  static int screen_warning(TIFF* file, void* handle, const char* module, const char* format,
                            va_list values) {
    const bool is_libjpegs = module != nullptr && std::string_view(module) == "JPEGLib";
    return is_libjpegs ? note_error(file, handle, module, format, values) : 1;
  }

  static tmsize_t supply(thandle_t handle, void* destination, tmsize_t count) {
    TiffReader& reader = self(handle);
    if (reader.position_ >= reader.bytes_.size()) return 0;
    const size_t copied =
        reader.bytes_.copy(static_cast<char*>(destination), count, reader.position_);
    reader.position_ += copied;
    return static_cast<tmsize_t>(copied);
  }

  static toff_t seek(thandle_t handle, toff_t offset, int origin) {
    TiffReader& reader = self(handle);
    if (origin == SEEK_CUR) offset += reader.position_;
    if (origin == SEEK_END) offset += reader.bytes_.size();
    return reader.position_ = offset;
  }

  static tmsize_t write_nothing(thandle_t /*handle*/, void* /*source*/, tmsize_t /*count*/) {
    return 0;
  }
  static int close(thandle_t /*handle*/) { return 0; }
  static toff_t size(thandle_t handle) { return self(handle).bytes_.size(); }

  std::string_view bytes_;
  toff_t position_ = 0;
  std::string cause_;
  std::unique_ptr<TIFF, void (*)(TIFF*)> file_{nullptr, TIFFClose};
};

// In either byte order, with offsets of 32 or 64 bits.
bool is_tiff(std::string_view bytes) {
  const auto starts_with = [&](const char* start) {
    return bytes.starts_with(std::string_view(start, 4));
  };
  return std::ranges::any_of(std::array{"II*\0", "MM\0*", "II+\0", "MM\0+"}, starts_with);
}

ImageHeader read_tiff_header(std::string_view bytes) { return TiffReader(bytes).read_header(); }
Image decode_tiff(std::string_view bytes) { return TiffReader(bytes).decode(); }

}  // namespace

const Codec kTiffCodec{is_tiff, read_tiff_header, decode_tiff};

}  // namespace wring
