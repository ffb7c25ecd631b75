#include "coordinator/bench/matrix.h"

#include <algorithm>
#include <set>

#include "coordinator/job/classes.h"
#include "coordinator/recipe/recipe_keys.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/settings_document.h"

namespace wring {
namespace {

constexpr size_t kMostCases = 10'000;
constexpr size_t kLongestFolderName = 160;

void require_few_enough(size_t cases, const Settings& cause) {
  if (cases <= kMostCases) return;
  cause.fail(
      fmt::format("this makes {} cases, over the limit of {}; sweep less, or split the matrix",
                  cases, kMostCases));
}

std::vector<Settings> read_entries(const Settings& list, const char* example) {
  const std::vector<Settings> entries = list.items();
  if (entries.empty()) list.fail(fmt::format("a matrix needs at least one, as in `- {}`", example));
  std::set<std::string> names;
  for (const Settings& entry : entries) {
    if (!names.insert(entry["name"].text()).second) {
      entry["name"].fail("an earlier entry has this name too; rename one");
    }
    if (entry["output"].present()) {
      entry["output"].fail(
          "each case gets its own folder under the matrix's `output`; remove this");
    }
    SettingsDocument::pass_on(entry);
  }
  return entries;
}

// The last part of a key, unless another ends the same.
std::string short_key(const std::string& key, const std::vector<std::string>& keys) {
  const auto last_part = [](const std::string& dotted) {
    return dotted.substr(dotted.rfind('.') + 1);
  };
  return std::ranges::count(keys, last_part(key), last_part) == 1 ? last_part(key) : key;
}

std::vector<std::string> name_values(const Settings& list) {
  std::vector<std::string> names;
  for (const Settings& value : list.items()) {
    const bool is_scalar = !value.is_list() && !value.is_mapping();
    std::string name = is_scalar ? value.text("default") : fmt::format("#{}", names.size() + 1);
    if (std::ranges::count(names, name) > 0)
      value.fail(fmt::format("'{}' is swept twice; keep one", name));
    names.push_back(std::move(name));
  }
  if (names.empty()) list.fail("give the values to try, as in [kl, mse]");
  return names;
}

// The cases of one recipe, as yet with no model. The last key varies fastest.
std::vector<Case> expand_sweep(const Settings& recipe) {
  std::vector<Case> cases{{.recipe = recipe["name"].text(), .entries = {recipe}}};
  const std::vector<std::string> keys = recipe["sweep"].keys();
  for (const std::string& key : keys) {
    const Settings list = recipe["sweep"][key];
    if (key == "output") list.fail("each case gets its own folder already; remove this");
    const std::vector<Settings> values = list.items();
    require_few_enough(cases.size() * values.size(), list);
    const std::vector<std::string> names = name_values(list);
    std::vector<Case> longer;
    for (const Case& start : cases) {
      for (size_t at = 0; at < values.size(); ++at) {
        Case& next = longer.emplace_back(start);
        next.settings += fmt::format("{}{}={}", start.settings.empty() ? "" : ",",
                                     short_key(key, keys), names[at]);
        next.swept.emplace_back(key, values[at]);
      }
    }
    cases = std::move(longer);
  }
  return cases;
}

std::vector<Case> read_cases(const Settings& keys) {
  const std::vector<Settings> models =
      read_entries(keys["models"], "{name: small, model: small.onnx}");
  std::vector<Case> ways;
  for (const Settings& recipe : read_entries(keys["recipes"], "{name: int8, steps: [quantize]}")) {
    std::ranges::move(expand_sweep(recipe), std::back_inserter(ways));
    require_few_enough(models.size() * ways.size(), recipe);
  }
  std::vector<Case> cases;
  for (const Settings& model : models) {
    if (model["sweep"].present()) model["sweep"].fail("this belongs in an entry of `recipes`");
    for (const Case& way : ways) {
      Case& entry = cases.emplace_back(way);
      entry.model = model["name"].text();
      entry.entries.insert(entry.entries.begin(), model);
    }
  }
  return cases;
}

// Names are the user's text, so a folder takes only their harmless letters.
void name_folders(std::vector<Case>& cases) {
  std::set<std::string> taken;
  for (Case& entry : cases) {
    std::string wanted = entry.name().substr(0, kLongestFolderName);
    std::ranges::replace(wanted, '/', '-');
    const auto is_risky = [](unsigned char letter) {
      return std::isalnum(letter) == 0 &&
             std::string_view("-.,=").find(letter) == std::string::npos;
    };
    std::ranges::replace_if(wanted, is_risky, '_');
    if (wanted.starts_with('.')) wanted.front() = '_';
    std::string name = wanted;
    for (int number = 2; !taken.insert(name).second; ++number)
      name = fmt::format("{}-{}", wanted, number);
    entry.folder = "cases/" + name;
  }
}

void remove_skipped(std::vector<Case>& cases, const Settings& skip) {
  for (const Settings& pattern : skip.items()) {
    const auto matches = [&](const Case& entry) {
      return matches_glob(pattern.text(), entry.name());
    };
    if (std::ranges::any_of(cases, matches)) continue;
    pattern.fail(fmt::format("'{}' matches no case; their names are like '{}'", pattern.text(),
                             cases.front().name()));
  }
  const std::vector<std::string> patterns = skip.texts();
  std::erase_if(cases, [&](const Case& entry) {
    return std::ranges::any_of(patterns,
                               [&](const auto& each) { return matches_glob(each, entry.name()); });
  });
  if (cases.empty()) skip.fail("this skips every case; narrow the patterns");
}

// What decides the outputs of the original model on a split.
std::string key_of_split(const Settings& recipe, const char* split) {
  const Settings data = recipe["data"];
  const bool is_drawn = data[split]["limit"].present() || data[split]["skip"].present();
  std::string key = is_drawn ? recipe["seed"].text("0") : "";
  for (const Settings& part :
       {recipe["model"], recipe["device"], recipe["tf32"], data["preprocess"], data["inputs"],
        data["mask"], data["classes"], data[split]}) {
    key += SettingsDocument::filled_in(part) + "---\n";
  }
  return key;
}

}  // namespace

const Key& matrix_key() {
  static const Key kMatrix = [] {
    const KeyTable entry{"An entry of a matrix",
                         {{"name", takes::text(), Fallback::required(),
                           "Beside it stand any [keys of a recipe](#top-level) but `output`."}}};
    const KeyTable sweep{"A recipe of a matrix",
                         {{"sweep",
                           takes::by_name(takes::list_of(takes::text())),
                           {},
                           "Keys as `--set` writes them, each with a list of values. Every "
                           "combination is a case."}}};
    return Key{
        "",
        takes::mapping(
            {{"A matrix",
              {{"models", takes::list_of(takes::mapping({entry})), Fallback::required(),
                "The [matrix](results.md#comparing-many-recipes) runs each with each of "
                "`recipes`."},
               {"recipes", takes::list_of(takes::mapping({entry, sweep})), Fallback::required(),
                "The ways to compress them."},
               {"skip",
                takes::list_of(takes::text()),
                {},
                "Globs on the cases' names, such as `resnet18/int8/target=arm,calibrator=hist`. A "
                "swept list or mapping goes by its place: `#2`."},
               {"timing", takes::flag(), true,
                "Whether to [time the cases](results.md#comparing-many-recipes)."},
               {"output", takes::path(), Fallback::varies("`out/<matrix's name>`"),
                "The output folder."},
               version_key()}}})};
  }();
  return kMatrix;
}

std::string Case::name() const {
  return model + "/" + recipe + (settings.empty() ? "" : "/" + settings);
}

Matrix read_matrix(const RecipeSource& source) {
  SettingsDocument document(source.text, source.file, source.folder());
  if (!source.output.empty()) document.set_text("output", source.output, source.working_folder);
  Matrix matrix{source};
  document.read([&](const Settings& keys) {
    keys.declare(matrix_key());
    if (const std::vector<std::string> written = keys.keys();
        std::ranges::count(written, "model") > std::ranges::count(written, "models") &&
        !keys["recipes"].present()) {
      keys.fail("this is a recipe, for `wring run`; a matrix has `models` and `recipes`");
    }
    check_version(keys["version"]);
    matrix.output = keys["output"].path(source.default_output());
    matrix.is_timed = keys["timing"].flag();
    matrix.cases = read_cases(keys);
    name_folders(matrix.cases);
    remove_skipped(matrix.cases, keys["skip"]);
  });
  return matrix;
}

CaseRecipe read_case(const Matrix& matrix, const Case& entry) {
  SettingsDocument document("", matrix.source.file, matrix.source.folder());
  for (const Settings& keys : entry.entries) document.merge(keys, {"name", "sweep"});
  for (const auto& [key, value] : entry.swept) document.set(key, value);
  RecipeSource source = matrix.source;
  source.output = matrix.output / entry.folder;

  CaseRecipe result{read_recipe(source, document)};
  document.read([&](const Settings& keys) {
    result.calibration_key = key_of_split(keys, "calibration");
    result.evaluation_key = key_of_split(keys, "eval");
  });
  // The case's other splits may renumber the labels.
  for (const std::string& name : class_folders_around(result.recipe, "eval")) {
    result.evaluation_key += name + "/";
  }
  return result;
}

}  // namespace wring
