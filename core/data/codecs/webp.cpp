#include <webp/demux.h>

#include <algorithm>
#include <memory>

#include "core/data/codecs/codec.h"

namespace wring {
namespace {

WebPData as_webp_data(std::string_view bytes) {
  return {reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

std::string_view find_webp_chunk(const WebPDemuxer* file, const char* name) {
  WebPChunkIterator found;
  if (WebPDemuxGetChunk(file, name, 1, &found) == 0) return {};
  const std::string_view content(reinterpret_cast<const char*>(found.chunk.bytes),
                                 found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return content;
}

bool is_webp(std::string_view bytes) {
  return bytes.size() >= 12 && bytes.starts_with("RIFF") && bytes.substr(8, 4) == "WEBP";
}

ImageHeader read_webp_header(std::string_view bytes) {
  const WebPData data = as_webp_data(bytes);
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> file(WebPDemux(&data),
                                                                  WebPDemuxDelete);
  if (!file) refuse_damaged_image("its WebP chunks are not whole");
  return {
      checked_size(WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_WIDTH),
                   WebPDemuxGetI(file.get(), WEBP_FF_CANVAS_HEIGHT)),
      find_orientation(find_webp_chunk(file.get(), "EXIF"), find_webp_chunk(file.get(), "XMP "))};
}

// The decoder of animations reads still images too.
Image decode_webp(std::string_view bytes) {
  Image image{read_webp_header(bytes).size, 3};
  const WebPData data = as_webp_data(bytes);
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0) {
    refuse_damaged_image("its WebP pixels cannot be decoded");
  }
  const int64_t count = image.size.width * image.size.height;
  image.pixels.resize(count * 3);
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    std::copy_n(&rgba[pixel * 4], 3, &image.pixels[pixel * 3]);
  }
  return image;
}

}  // namespace

const Codec kWebpCodec{is_webp, read_webp_header, decode_webp};

}  // namespace wring
