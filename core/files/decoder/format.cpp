#include <fmt/format.h>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/decoder/decoder_graph.h"
#include "core/files/decoder/genai_files.h"
#include "core/files/file_format.h"
#include "core/files/onnx.h"

namespace wring {
namespace {

language::Architecture architecture_to_decode(const Model& model, const WriteOptions& options) {
  const std::optional<language::Architecture> architecture = language::architecture_of(model);
  if (architecture && options.source.format == &hugging_face_format()) return *architecture;
  throw InputError(
      "wring builds a decoder for onnxruntime-genai from a Hugging Face folder; give that, or set "
      "`target: onnxruntime`, which keeps a decoder's own form and files");
}

Model lowered_decoder(const Model& model, const WriteOptions& options) {
  architecture_to_decode(model, options);
  Model decoder = language::build_decoder(language::read_graph(model));
  lower_packed_weights(decoder, /*fuses=*/true);
  return decoder;
}

std::vector<FileFormat::Path> save_decoder(const Model& model, const ModelFile& file,
                                           const WriteOptions& options) {
  const language::Architecture architecture = architecture_to_decode(model, options);
  if (const int64_t context = decoder_context(architecture); context < architecture.context) {
    log_warning(fmt::format(
        "the decoder's context is {} tokens, since the model's RoPE changes beyond that", context));
  }
  return save_onnx(lowered_decoder(model, options), file.path);
}

}  // namespace

const FileFormat& decoder_format() {
  static const FileFormat kFormat = [] {
    FileFormat format = onnx_format();
    format.files_beside = [](const Model& model, const FileFormat::Path& file,
                             const WriteOptions& options) {
      return genai::make_files(architecture_to_decode(model, options), options.source.path, file);
    };
    format.require_form = [](const Model& model, const WriteOptions& options) {
      lowered_decoder(model, options);
    };
    format.save = save_decoder;
    format.count_bytes = [](const Model& model, const WriteOptions& options) {
      return count_onnx_bytes(lowered_decoder(model, options), options.file_name);
    };
    return format;
  }();
  return kFormat;
}

}  // namespace wring
