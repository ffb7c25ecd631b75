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

// A language model becomes a decoder, unless a step rounds its activations, which none does.
std::string usual_target(const Settings& recipe, const FileFormat& input,
                         const FileFormat& output) {
  const auto rounds_activations = [](const Settings& step) {
    return std::ranges::count(step.expanded().keys(), "quantize") > 0;
  };
  const bool generates = &input == &hugging_face_format() && &output == &onnx_format() &&
                         std::ranges::none_of(recipe["steps"].items(), rounds_activations);
  return generates ? "onnxruntime-genai" : output.usual_target;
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

const Target& read_target(const Settings& recipe, const FileFormat& input,
                          const FileFormat& format) {
  const Settings value = recipe["target"];
  const std::string chosen = value.choice(usual_target(recipe, input, format));
  const Target& target = find_target(chosen);
  const FileFormat* own = target.file_format;
  if (own != nullptr ? own->name != format.name
                     : find_target(format.usual_target).takes_packed_weights()) {
    value.fail(fmt::format("{} does not load a model in the format {}; remove this key{}",
                           target.name, format.name,
                           own == nullptr ? "" : fmt::format(", or set `format: {}`", own->name)));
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
