#include <algorithm>

#include "core/base/error.h"
#include "core/files/file_format.h"
#include "core/files/huggingface/folder.h"
#include "core/files/huggingface/folder_writer.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using huggingface::has_file;

// An exported model keeps its config.json, and sometimes its first weights too. GGUF files are
// often left beside the weights that they were made from.
bool is_hugging_face_folder(const fs::path& folder) {
  const auto holds = [&](const char* name) { return has_file(folder, name); };
  std::vector<std::string> others = models_in_folder(folder);
  if (holds(huggingface::kWeightsFile) || holds(huggingface::kIndexFile)) {
    return std::ranges::all_of(others, gguf_format().is_model_in_folder);
  }
  return (holds(huggingface::kConfigFile) || holds(huggingface::kAdapterFile)) && others.empty();
}

std::optional<ModelFile> locate_hugging_face(const fs::path& path, const fs::path& params) {
  std::error_code absent;
  const bool is_paddles = !params.empty() || fs::exists(path.string() + ".pdiparams", absent) ||
                          fs::exists(fs::path(path).replace_extension(".pdiparams"), absent);
  if (is_paddles) return std::nullopt;
  if (fs::is_directory(path, absent)) {
    if (!is_hugging_face_folder(path)) return std::nullopt;
    return ModelFile{&hugging_face_format(), path};
  }
  const fs::path name = path.filename();
  if (name == huggingface::kConfigFile || name == huggingface::kWeightsFile ||
      name == huggingface::kIndexFile) {
    return ModelFile{&hugging_face_format(), path.has_parent_path() ? path.parent_path() : "."};
  }
  if (path.extension() != ".safetensors") return std::nullopt;
  throw InputError("{}: this holds weights alone; give the model's folder, which has its {}",
                   path.string(), huggingface::kConfigFile);
}

std::vector<fs::path> find_companions(const ModelFile& file) {
  std::vector<fs::path> found;
  for (const char* name : huggingface::kCompanionFiles) {
    if (std::error_code absent; fs::exists(file.path / name, absent))
      found.push_back(file.path / name);
  }
  return found;
}

huggingface::FolderWriter folder_writer(const Model& model, const WriteOptions& options) {
  if (options.source.format != &hugging_face_format()) {
    throw InputError(
        "a Hugging Face folder takes its config and tokenizer from another; start from the model's "
        "own folder, or write GGUF or ONNX");
  }
  return {language::read_graph(model), options.source.path};
}

}  // namespace

const FileFormat& hugging_face_format() {
  static const FileFormat kFormat{
      .name = "safetensors",
      .title = "a Hugging Face folder",
      .locate = locate_hugging_face,
      .is_model_in_folder = [](const fs::path& /*file*/) { return false; },
      .load = [](const ModelFile& file,
                 InputSizes /*sizes*/) { return build_graph(huggingface::read_folder(file.path)); },
      .files = [](const ModelFile& file) { return huggingface::folder_files(file.path); },
      .companions = find_companions,
      .read_language_model =
          [](const ModelFile& file) { return huggingface::read_folder(file.path); },
      .usual_file = huggingface::kWeightsFile,
      .usual_target = "vllm",
      .files_in_folder =
          [](const Model& model, const WriteOptions& options) {
            return folder_writer(model, options).claimed_names();
          },
      .require_form = [](const Model& model,
                         const WriteOptions& options) { folder_writer(model, options); },
      .save =
          [](const Model& model, const ModelFile& file, const WriteOptions& options) {
            return folder_writer(model, options).write(file.path, options.tensors);
          },
      .pieces =
          [](const Model& model, const ModelFile& file, const WriteOptions& options) {
            return folder_writer(model, options).pieces(file.path);
          },
      .count_bytes =
          [](const Model& model, const WriteOptions& options) {
            return folder_writer(model, options).count_bytes();
          }};
  return kFormat;
}

}  // namespace wring
