#include "core/data/beside_model.h"

#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/data/file_bytes.h"

namespace wring {

namespace fs = std::filesystem;

fs::path file_beside(const fs::path& model, std::string_view name) {
  std::error_code ignored;
  const fs::path folder = fs::is_directory(model, ignored) ? model : model.parent_path();
  const fs::path own = folder / name;
  const fs::path above = folder.parent_path() / name;
  const bool is_above =
      folder.filename() == "onnx" && !fs::exists(own, ignored) && fs::exists(above, ignored);
  return is_above ? above : own;
}

nlohmann::json read_json_object(const fs::path& file) {
  try {
    nlohmann::json value = nlohmann::json::parse(load_file(file).view);
    if (value.is_object()) return value;
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{}: this is not JSON ({}); copy the model's own file", file.string(),
                     error.what());
  }
  throw InputError("{}: this is not a JSON object; copy the model's own file", file.string());
}

nlohmann::json read_preprocessor_config(const fs::path& file, const char* part) {
  nlohmann::json config = read_json_object(file);
  return config.contains(part) && config[part].is_object() ? config[part] : config;
}

fs::path find_preprocessor_config(const fs::path& model) {
  for (const char* name : {"preprocessor_config.json", "processor_config.json"}) {
    fs::path file = file_beside(model, name);
    if (std::error_code ignored; !model.empty() && fs::exists(file, ignored)) return file;
  }
  return {};
}

}  // namespace wring
