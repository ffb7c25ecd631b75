#include "core/base/error.h"
#include "core/files/decoder/genai_files.h"
#include "core/files/file_format.h"
#include "core/files/onnx.h"

namespace wring {
namespace {

// It takes any file that no other format has claimed.
std::optional<ModelFile> locate_onnx(const FileFormat::Path& path, const FileFormat::Path& params) {
  if (std::error_code absent; std::filesystem::is_directory(path, absent)) return std::nullopt;
  if (params.empty()) return ModelFile{&onnx_format(), path};
  throw InputError("{}: an ONNX model names its own weights; leave `params` out", path.string());
}

}  // namespace

const FileFormat& onnx_format() {
  static const FileFormat kFormat{
      .name = "onnx",
      .title = "ONNX",
      .locate = locate_onnx,
      .is_model_in_folder =
          [](const FileFormat::Path& file) { return file.extension() == ".onnx"; },
      .load = [](const ModelFile& file, InputSizes /*sizes*/) { return load_onnx(file.path); },
      .files = [](const ModelFile& file) { return onnx_files(file.path); },
      .companions = genai::files_beside,
      .usual_file = "model.onnx",
      .usual_target = "onnxruntime",
      .files_beside =
          [](const Model& /*model*/, const FileFormat::Path& file, const WriteOptions& options) {
            return genai::carry_files(options.source, file);
          },
      .external_data = external_data_path,
      .save =
          [](const Model& model, const ModelFile& file, const WriteOptions& options) {
            return save_onnx(model, file.path, kMostInlineModelBytes, options.reserved);
          },
      .count_bytes =
          [](const Model& model, const WriteOptions& options) {
            return count_onnx_bytes(model, options.file_name);
          }};
  return kFormat;
}

}  // namespace wring
