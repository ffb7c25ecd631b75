#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compression/pipeline.h"
#include "coordinator/hardware.h"
#include "core/data/training_data.h"
#include "core/files/file_format.h"
#include "core/stats/metric.h"

namespace wring {

class SettingsDocument;

// All that a recipe's meaning depends on, so that every rank can read it without the file.
struct RecipeSource {
  std::string file;  // as the user typed it
  std::string text;
  std::filesystem::path working_folder;
  std::vector<std::string> overrides;  // KEY=VALUE
  std::string output;                  // of --output; empty if not given

  std::filesystem::path folder() const;  // the file's, absolute
  std::string default_output() const;
};

struct Split {
  DatasetOptions options;
  std::string where;               // in the recipe, for messages
  std::vector<Settings> settings;  // its own keys, and those under `data` that it may inherit
  // Of `train` only.
  bool shuffle = true;
  Augmentation augment;
};

struct MetricEntry {
  MetricOptions options;
  std::optional<double> max_drop;
  std::optional<double> max_relative_drop;
  std::optional<double> at_least;  // of the compressed model's own score
  std::optional<double> at_most;
  std::string where;  // empty if the recipe does not name the metric
  // Its limits, if it has any, are wring's own, and it also misses by not being a number.
  bool has_default_gate = false;
  std::optional<double> chance;  // the best score that counts as guessing

  bool has_gate() const { return max_drop || max_relative_drop || at_least || at_most; }
  bool needs_data() const { return options.name != "command"; }
};

struct CheckpointOptions {
  bool is_enabled = true;
  double every_seconds = 600;
  int64_t keep = 2;  // of those within a step
};

struct Recipe {
  std::string file;  // for messages
  ModelFile model;
  std::optional<ModelFile> compressed;  // made elsewhere, and scored in the place of any steps
  std::filesystem::path output;
  ModelFile output_files;  // by their names within `output`
  const Target* target = nullptr;
  HardwareRequest hardware;
  CheckpointOptions checkpoint;
  uint64_t seed = 0;
  std::optional<int> threads;           // of each rank
  std::map<std::string, Split> splits;  // those that the recipe gives, by their keys under `data`
  std::vector<NamedStep> steps;
  std::vector<MetricEntry> metrics;  // those that the recipe names
  bool has_default_gate = true;
  std::string filled_in;  // YAML, with every default and absolute paths

  // Whether there is a second model to compare with the original.
  bool has_result() const { return compressed || !steps.empty(); }
  // `output_files`, as they lie in `folder`.
  ModelFile model_in(const std::filesystem::path& folder) const;
};

// Finds every mistake that shows without the model or the data, and throws InputError.
Recipe read_recipe(const RecipeSource& source);
// The same, with `document` in the place of the source's text.
Recipe read_recipe(const RecipeSource& source, SettingsDocument& document);

// The filled-in recipe with what its steps' searches settled on in their place, which writes the
// same model to a folder beside the recipe's own. Empty if no step searched.
std::string plain_recipe(const Recipe& recipe, const std::vector<StepRecord>& records);

// Parts of read_recipe: the values of `version`, `checkpoint` and `data`, and `evaluate` or
// `metrics` from the top level.
void check_version(const Settings& version);
CheckpointOptions read_checkpoint_options(const Settings& value);
std::map<std::string, Split> read_splits(const Settings& data, uint64_t seed);
std::vector<MetricEntry> read_metrics(const Settings& recipe);
// `format`, `output_files` and `target` from the top level.
ModelFile read_output_files(const Settings& recipe, const FileFormat& input);
const Target& read_target(const Settings& recipe, const FileFormat& input,
                          const FileFormat& format);

}  // namespace wring
