#include "core/files/model_file.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/file_format.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

fs::path only_model_in(const fs::path& folder) {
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
  if (names.size() == 1) return folder / names[0];
  if (names.empty()) {
    throw InputError(
        "{}: this is a folder with no model (.onnx, .pdmodel, __model__, or .json beside "
        ".pdiparams); give the model's file, and for Paddle its `params` too",
        folder.string());
  }
  std::ranges::sort(names);
  throw InputError("{}: this is a folder with several models, {}; give one of them",
                   folder.string(), join(names));
}

}  // namespace

const std::vector<const FileFormat*>& file_formats() {
  static const std::vector<const FileFormat*> kFormats{&paddle_format(), &onnx_format()};
  return kFormats;
}

ModelFile locate_model(const fs::path& path, const fs::path& params) {
  for (const FileFormat* format : file_formats()) {
    if (std::optional<ModelFile> model = format->locate(path, params)) return *std::move(model);
  }
  return locate_model(only_model_in(path), params);
}

Model load_model(const ModelFile& file, InputSizes sizes) { return file.format->load(file, sizes); }

std::vector<fs::path> model_files(const ModelFile& file) { return file.format->files(file); }

int64_t model_size_bytes(const ModelFile& file) {
  uintmax_t bytes = 0;
  for (const fs::path& path : model_files(file)) bytes += fs::file_size(path);
  return static_cast<int64_t>(bytes);
}

}  // namespace wring
