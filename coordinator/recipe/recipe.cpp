#include "coordinator/recipe/recipe.h"

#include <algorithm>

#include "compression/model_key.h"
#include "coordinator/recipe/recipe_keys.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/decoder/decoder_graph.h"
#include "core/files/language/architecture.h"
#include "core/settings/settings_document.h"
#include "quant/target.h"

namespace wring {
namespace {

void lead_to_tokenizer(const ModelFile& model, const FileFormat& result, TextOptions& text) {
  text.model = model.path;
  if (&result == &decoder_format() && model.format->read_language_model != nullptr) {
    text.own_context = [model] {
      return language::decoder_context(model.format->read_language_model(model).architecture);
    };
  }
  if (model.format->read_tokenizer == nullptr) return;
  text.own_tokenizer = [model] { return model.format->read_tokenizer(model); };
  text.own_context = [model] {
    return model.format->read_language_model(model).architecture.context;
  };
}

// A step is a mapping with one key, its kind.
std::string read_step_kind(const Settings& item) {
  const std::vector<std::string> kinds = step_kinds();
  const std::vector<std::string> keys = item.expanded().keys();
  if (keys.empty()) item.fail("a step is empty; write its kind, one of " + join(kinds));

  const auto kind = std::ranges::find_first_of(keys, kinds);
  if (kind == keys.end()) {
    item.fail(fmt::format("unknown step '{}'; {}", keys.front(), suggest(keys.front(), kinds)));
  }
  for (const std::string& key : keys) {
    if (key == *kind) continue;
    if (std::ranges::find(kinds, key) != kinds.end()) {
      item[key].fail("two steps share one item of the list; start each with `- `");
    }
    item[key].fail(
        fmt::format("'{0}' stands beside '{1}'; indent it further, so that it is under "
                    "'{1}'",
                    key, *kind));
  }
  return *kind;
}

std::vector<NamedStep> read_steps(const Settings& list, const Target& target) {
  std::vector<NamedStep> steps;
  std::vector<std::string> given_names;
  for (const Settings& item : list.items()) {
    const std::string kind = read_step_kind(item);
    const Settings options = item[kind];
    std::string name = kind;
    if (options["name"].present()) {
      name = options["name"].text();
      if (std::ranges::find(given_names, name) != given_names.end()) {
        options["name"].fail(fmt::format("an earlier step is named '{}' too; rename one", name));
      }
      given_names.push_back(name);
    }
    steps.push_back({kind, name, make_step(kind, options, target), options});
  }
  return steps;
}

Recipe read_keys(const Settings& settings, const std::string& default_output) {
  settings.declare(recipe_key());
  Recipe recipe;
  check_version(settings["version"]);
  recipe.model = read_model_key(settings["model"]);
  recipe.output = settings["output"].path(default_output);
  recipe.output_files = read_output_files(settings, *recipe.model.format);
  recipe.target = &read_target(settings, *recipe.model.format, *recipe.output_files.format);
  if (recipe.target->file_format != nullptr)
    recipe.output_files.format = recipe.target->file_format;
  recipe.hardware = read_hardware_request(settings);
  recipe.checkpoint = read_checkpoint_options(settings["checkpoint"]);
  recipe.seed = settings["seed"].integer();
  if (settings["threads"].present()) recipe.threads = settings["threads"].integer();
  recipe.splits = read_splits(settings["data"], recipe.seed);
  for (auto& [name, split] : recipe.splits)
    lead_to_tokenizer(recipe.model, *recipe.output_files.format, split.options.text);
  recipe.steps = read_steps(settings["steps"], *recipe.target);
  if (const Settings compressed = settings["compressed"]; compressed.present()) {
    if (!recipe.steps.empty()) {
      compressed.fail("this model is scored as it is; remove `steps`, or make it the `model`");
    }
    recipe.compressed = read_model_key(compressed);
  }
  recipe.metrics = read_metrics(settings);
  recipe.has_default_gate = settings["default_gate"].flag();
  return recipe;
}

struct Edits {
  std::vector<std::string> erased_keys;
  // Lists of steps, by the index of the step whose place they take, last first.
  std::map<size_t, std::string, std::greater<>> replaced_steps;
};

Recipe read_edited(const RecipeSource& source, SettingsDocument& document, const Edits& edits) {
  for (const std::string& assignment : source.overrides) {
    document.set(assignment, source.working_folder);
  }
  for (const std::string& key : edits.erased_keys) document.erase(key);
  for (const auto& [index, steps] : edits.replaced_steps) document.replace_step(index, steps);
  if (!source.output.empty()) document.set_text("output", source.output, source.working_folder);

  Recipe recipe;
  document.read(
      [&](const Settings& settings) { recipe = read_keys(settings, source.default_output()); });
  recipe.file = source.file;
  recipe.filled_in = document.filled_in();
  return recipe;
}

}  // namespace

void check_version(const Settings& version) {
  const int64_t number = version.integer();
  if (number != kRecipeVersion) {
    version.fail(fmt::format("this wring reads recipes of version {}, not {}; upgrade wring",
                             kRecipeVersion, number));
  }
}

std::filesystem::path RecipeSource::folder() const {
  return std::filesystem::weakly_canonical((working_folder / file).parent_path());
}

std::string RecipeSource::default_output() const {
  return "out/" + std::filesystem::path(file).stem().string();
}

Recipe read_recipe(const RecipeSource& source) {
  SettingsDocument document(source.text, source.file, source.folder());
  return read_recipe(source, document);
}

Recipe read_recipe(const RecipeSource& source, SettingsDocument& document) {
  return read_edited(source, document, {});
}

std::string plain_recipe(const Recipe& recipe, const std::vector<StepRecord>& records) {
  RecipeSource source{.file = recipe.file,
                      .text = recipe.filled_in,
                      .working_folder = recipe.output,
                      .output = (recipe.output / "").parent_path().string() + "-plain"};
  Edits edits;
  for (size_t step = 0; step < records.size(); ++step) {
    for (const auto& [key, value] : records[step].outcome.settled) {
      if (key.empty()) {
        edits.replaced_steps[step] = value;
      } else if (value == "null") {
        edits.erased_keys.push_back(fmt::format("steps.{}.{}", step, key));
      } else {
        source.overrides.push_back(fmt::format("steps.{}.{}={}", step, key, value));
      }
    }
  }
  const auto has_settled = [](const StepRecord& record) { return !record.outcome.settled.empty(); };
  if (std::ranges::none_of(records, has_settled)) return "";
  SettingsDocument document(source.text, source.file, source.folder());
  return read_edited(source, document, edits).filled_in;
}

}  // namespace wring
