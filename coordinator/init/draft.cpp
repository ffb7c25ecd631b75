#include "coordinator/init/draft.h"

#include <fmt/ranges.h>
#include <yaml-cpp/emitter.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "core/base/error.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

constexpr size_t kCommentWidth = 96;

// No line break in it survives, so a file's name cannot end the comment.
std::string as_comment(const std::string& comment, const std::string& indent) {
  std::string text;
  std::string line;
  std::istringstream words(comment);
  for (std::string word; words >> word; line += " " + word) {
    if (line.empty() || line.size() + word.size() < kCommentWidth) continue;
    text += indent + "#" + std::exchange(line, "") + "\n";
  }
  return line.empty() ? text : text + indent + "#" + line + "\n";
}

std::string as_lines(const Draft::Line& line, const std::string& indent = "") {
  return as_comment(line.comment, indent) + (line.text.empty() ? "" : indent + line.text + "\n");
}

}  // namespace

std::string Draft::text() const {
  const bool has_data = !calibration.text.empty() || !eval.text.empty();
  std::string data = has_data ? "data:\n" : "";
  for (const Line* line : {&preprocess, &classes, &inputs, &calibration, &eval}) {
    data += as_lines(*line, has_data ? "  " : "");
  }
  return fmt::format(
      "# Save this as recipe.yaml. Then `wring run recipe.yaml` writes its result to out/recipe/.\n"
      "model: {}\n{}\n{}\n{}\n{}",
      yaml_text(model), as_lines(format), data,
      step.text.empty() ? "" : "steps:\n" + as_lines(step, "  "), as_lines(evaluate));
}

std::string yaml_text(const std::string& text) {
  if (valid_utf8_length(text) < text.size()) {
    throw InputError("{}: a recipe is UTF-8, and this name is not; rename it", text);
  }
  const auto is_harmless = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  };
  // A word alone may be a number, a flag or null.
  if (text.find('/') != std::string::npos && std::ranges::all_of(text, is_harmless)) return text;
  YAML::Emitter quoted;
  quoted << YAML::DoubleQuoted << text;
  return quoted.c_str();
}

std::string yaml_of(const Preprocess& preprocess) {
  constexpr std::array kInterpolations{"bilinear", "bicubic", "lanczos", "nearest"};
  std::vector<std::string> keys;
  if (const auto* side = std::get_if<int64_t>(&preprocess.resize)) {
    keys.push_back(fmt::format("resize: {}", *side));
  }
  if (const auto* size = std::get_if<std::array<int64_t, 2>>(&preprocess.resize)) {
    keys.push_back(fmt::format("resize: {}", *size));
  }
  if (preprocess.interpolation != Preprocess().interpolation) {
    keys.push_back(fmt::format("interpolation: {}",
                               kInterpolations.at(static_cast<size_t>(preprocess.interpolation))));
  }
  if (const auto& crop = preprocess.crop) {
    keys.push_back(crop->at(0) == crop->at(1) ? fmt::format("crop: {}", crop->at(0))
                                              : fmt::format("crop: {}", *crop));
  }
  if (preprocess.channels == Channels::kBgr) keys.emplace_back("channels: bgr");
  if (preprocess.scale) keys.push_back(fmt::format("scale: {}", *preprocess.scale));
  if (!preprocess.mean.empty()) keys.push_back(fmt::format("mean: {}", preprocess.mean));
  if (!preprocess.std.empty()) keys.push_back(fmt::format("std: {}", preprocess.std));
  return fmt::format("preprocess: {{{}}}", fmt::join(keys, ", "));
}

}  // namespace wring
