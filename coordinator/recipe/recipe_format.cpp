#include <algorithm>

#include "coordinator/output/output_folder.h"
#include "coordinator/recipe/recipe.h"
#include "core/base/text.h"
#include "core/settings/settings_checks.h"
#include "quant/target.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

fs::path read_file_name(const Settings& value, const std::string& fallback) {
  if (!value.present()) return fallback;
  std::string name = value.text();
  if (name.empty() || name.front() == '.' || name.find('/') != std::string::npos) {
    value.fail(
        "give a file's name, with no dot at its start and no folder; `output` is the folder");
  }
  if (!may_hold_model(name)) {
    value.fail(fmt::format("{} is for the report and its like; choose another extension",
                           fs::path(name).extension().string()));
  }
  return name;
}

void refuse_quantizing_steps(const Settings& steps, const FileFormat& format) {
  for (const Settings& step : steps.items()) {
    for (const std::string& kind : step.expanded().keys()) {
      if (!kind.starts_with("quantize") || std::ranges::count(step_kinds(), kind) == 0) continue;
      step[kind].fail(
          fmt::format("wring cannot yet write a quantized model as {}; set `format: gguf` or "
                      "`format: onnx`",
                      format.name));
    }
  }
}

}  // namespace

ModelFile Recipe::model_in(const fs::path& folder) const {
  const fs::path& params = output_files.params;
  return {output_files.format, folder / output_files.path,
          params.empty() ? params : folder / params};
}

ModelFile read_output_files(const Settings& recipe, const FileFormat& input) {
  const FileFormat& format =
      **std::ranges::find(file_formats(), recipe["format"].choice(input.name), &FileFormat::name);
  if (format.holds_only_floats) refuse_quantizing_steps(recipe["steps"], format);
  if (format.files_in_folder != nullptr) {
    refuse_keys(recipe, {"output_files"},
                fmt::format("the files of {} have fixed names; remove this", format.title));
    return {&format};
  }

  const Settings names = recipe["output_files"].expanded();
  ModelFile file{&format, read_file_name(names["model"], format.usual_file)};
  for (const FileFormat* other : file_formats()) {
    if (other == &format || file.path.extension() != other->usual_file.extension()) continue;
    names["model"].fail(
        fmt::format("the model is written as {}; change this name, or `format`", format.title));
  }
  if (format.usual_params != nullptr) {
    file.params = read_file_name(names["params"], format.usual_params(file.path));
    if (file.params == file.path) names["model"].fail("the parameters have this name too");
  } else if (names["params"].present()) {
    names["params"].fail(fmt::format(
        "this {} file holds its own weights; remove this, or set `format: paddle`", format.title));
  }
  return file;
}

const Target& read_target(const Settings& value, const FileFormat& format) {
  const std::string chosen = value.choice(format.usual_target);
  const Target& target = find_target(chosen);
  if (target.file_format != find_target(format.usual_target).file_format) {
    value.fail(fmt::format(
        "{} does not load a model in the format {}; remove this key{}", chosen, format.name,
        target.file_format.empty() ? ""
                                   : fmt::format(", or set `format: {}`", target.file_format)));
  }
  if (!format.ignores_zero_points || target.loads_paddle_models) return target;
  std::vector<std::string> fitting = target_names();
  std::erase_if(fitting,
                [](const std::string& name) { return !find_target(name).loads_paddle_models; });
  value.fail(fmt::format(
      "{} is a target for ONNX files, and this run writes a Paddle model, which must be quantized "
      "symmetrically since Paddle ignores zero points; choose from {}, or set `format: onnx`",
      target.name, join(fitting)));
}

}  // namespace wring
