#include "core/files/model_file.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/file_format.h"
#include "core/files/huggingface/cache.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

fs::path only_model_in(const fs::path& folder) {
  const std::vector<std::string> names = models_in_folder(folder);
  if (names.size() == 1) return folder / names[0];
  if (names.empty()) {
    throw InputError(
        "{}: this is a folder with no model (.onnx, .gguf, config.json with .safetensors, "
        ".pdmodel, "
        "__model__, or .json beside .pdiparams); give the model's file, and for Paddle its "
        "`params` too",
        folder.string());
  }
  throw InputError("{}: this is a folder with several models, {}; give one of them",
                   folder.string(), join(names));
}

}  // namespace

const std::vector<const FileFormat*>& file_formats() {
  static const std::vector<const FileFormat*> kFormats{&hugging_face_format(), &gguf_format(),
                                                       &paddle_format(), &onnx_format()};
  return kFormats;
}

void require_source_for(const FileFormat& format, const ModelFile& source) {
  if (format.read_language_model == nullptr || source.format->read_language_model != nullptr)
    return;
  throw InputError(
      "{}: a {} model is made from a language model's Hugging Face folder; give that, or its "
      "config.json",
      source.path.string(), format.name);
}

std::vector<std::string> models_in_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    const auto claims = [&](const FileFormat* format) { return format->is_model_in_folder(entry); };
    if (!name.starts_with('.') && entry.is_regular_file(unreadable) &&
        std::ranges::any_of(file_formats(), claims)) {
      names.push_back(name);
    }
  }
  std::ranges::sort(names);
  return names;
}

ModelFile locate_model(const fs::path& path, const fs::path& params) {
  for (const FileFormat* format : file_formats()) {
    if (std::optional<ModelFile> model = format->locate(path, params)) return *std::move(model);
  }
  return locate_model(only_model_in(path), params);
}

ModelFile locate_named_model(const std::string& name, const fs::path& path,
                             const fs::path& params) {
  ModelFile file = locate_model(path, params);
  std::error_code absent;
  if (fs::exists(fs::symlink_status(file.path, absent)) || !params.empty()) return file;
  if (const auto cached = huggingface::find_in_cache(name)) return locate_model(*cached);
  const auto claims = [&](const FileFormat* format) { return format->is_model_in_folder(path); };
  if (!huggingface::is_hub_name(name) || std::ranges::any_of(file_formats(), claims)) return file;
  throw InputError(
      "{}: there is no such file or folder, and no such model in the Hugging Face cache; check the "
      "path, or fetch the model with `hf download`",
      path.string());
}

Model load_model(const ModelFile& file, InputSizes sizes) { return file.format->load(file, sizes); }

std::vector<fs::path> model_files(const ModelFile& file) { return file.format->files(file); }

int64_t model_size_bytes(const ModelFile& file) {
  uintmax_t bytes = 0;
  for (const fs::path& path : model_files(file)) bytes += fs::file_size(path);
  return static_cast<int64_t>(bytes);
}

}  // namespace wring
