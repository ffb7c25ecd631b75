#include <fmt/format.h>

#include <cmath>

#include "coordinator/recipe/recipe.h"
#include "core/base/log.h"

namespace wring {
namespace {

// Splits at white space that is outside quotes.
std::vector<std::string> split_words(const Settings& command) {
  std::vector<std::string> words;
  bool in_word = false;
  char open_quote = 0;
  for (const char c : command.text()) {
    if (open_quote == 0 && (c == ' ' || c == '\t' || c == '\n')) {
      in_word = false;
      continue;
    }
    if (!in_word) words.emplace_back();
    in_word = true;
    if (open_quote == 0 && (c == '"' || c == '\'')) {
      open_quote = c;
    } else if (c == open_quote) {
      open_quote = 0;
    } else {
      words.back() += c;
    }
  }
  if (open_quote != 0) command.fail(fmt::format("a {} is never closed; close it", open_quote));
  return words;
}

// A folder needs a slash to count, since a bare word such as `eval` is more likely an argument.
bool is_path_from(const std::filesystem::path& folder, const std::string& word) {
  if (word.starts_with("./") || word.starts_with("../")) return true;
  std::error_code not_a_path;
  const std::filesystem::file_status status = std::filesystem::status(folder / word, not_a_path);
  return is_regular_file(status) || (exists(status) && word.find('/') != std::string::npos);
}

std::vector<std::string> read_command(const Settings& command) {
  std::vector<std::string> words = command.is_list() ? command.texts() : split_words(command);
  if (words.empty()) command.fail("the command is empty; give a program and its arguments");
  for (std::string& word : words) {
    if (is_path_from(command.folder(), word)) word = (command.folder() / word).string();
  }
  command.fill_in(words);
  return words;
}

// Only the keys that the metric uses are read, so any other is rejected.
MetricOptions read_options(const Settings& entry) {
  MetricOptions options;
  options.name = entry["metric"].choice(entry["command"].present() ? "command" : "top1");
  if (options.name == "command") {
    options.command = read_command(entry["command"]);
    options.higher_is_better = entry["higher_is_better"].flag();
    options.timeout = entry["timeout"].real();
    return options;
  }
  if (entry["command"].present()) entry["command"].fail("only `metric: command` runs a command");
  if (entry["output"].present()) options.output = entry["output"].text();
  if (options.name == "map") {
    options.box_format = entry["box_format"].choice();
  }
  if (metric_traits(options).needs_labels && options.name != "wer") {
    options.labels = entry["labels"].text();
    options.label_offset = entry["label_offset"].integer();
    if (entry["ignore_label"].present()) {
      options.ignore_label = entry["ignore_label"].integer();
    }
  }
  return options;
}

// A gate that allows a wrong word for each one spoken was meant as a percentage.
std::optional<double> as_share_of_words(const Settings& gate, const MetricOptions& options,
                                        std::optional<double> limit) {
  if (options.name == "wer" && limit >= 1) {
    gate.fail(fmt::format("wer is a share of the words; for {}%, write {}", *limit, *limit / 100));
  }
  return limit;
}

std::optional<double> read_gate(const Settings& gate, const MetricOptions& options) {
  if (!gate.present()) return std::nullopt;
  if (!std::isfinite(metric_traits(options).perfect.value_or(0))) {
    gate.fail(
        fmt::format("{} is infinite for the original model, so it has no drop; give the "
                    "least that it may be, as in `at_least: 20`",
                    options.name));
  }
  const double limit = gate.real();
  // These scores are shares, or a cosine.
  if (limit >= 1 && options.name != "command" && metric_traits(options).higher_is_better) {
    log_warning(
        fmt::format("{}: {} is at most 1, so this allows it to fall to 0; for {}%, write {}",
                    gate.where(), options.name, limit, limit / 100));
  }
  return limit;
}

std::optional<double> read_relative_gate(const Settings& gate, const MetricOptions& options) {
  if (gate.present() && metric_traits(options).perfect == 0.0) {
    gate.fail(fmt::format(
        "{} is 0 for the original model; give the most that it may be, as in `at_most: 0.05`",
        options.name));
  }
  return read_gate(gate, options);
}

std::optional<double> read_bound(const Settings& bound, const MetricOptions& options) {
  if (!bound.present()) return std::nullopt;
  const double limit = bound.real();
  if (limit > 1 && std::isfinite(metric_traits(options).span)) {
    bound.fail(fmt::format("{} is at most 1; for {}%, write {}", options.name, limit, limit / 100));
  }
  return as_share_of_words(bound, options, limit);
}

}  // namespace

std::vector<MetricEntry> read_metrics(const Settings& recipe) {
  const Settings evaluate = recipe["evaluate"];
  const Settings metrics = recipe["metrics"];
  if (evaluate.present() && metrics.present()) {
    metrics.fail("the recipe has `evaluate` too; list every metric under one of them");
  }
  std::vector<MetricEntry> entries;
  for (const Settings& item : (metrics.present() ? metrics : evaluate).items()) {
    if (item.is_mapping() && item.keys().empty()) continue;
    const Settings entry = item.expanded();
    const MetricOptions options = read_options(entry);
    entries.push_back(
        {options,
         as_share_of_words(entry["max_drop"], options, read_gate(entry["max_drop"], options)),
         read_relative_gate(entry["max_relative_drop"], options),
         read_bound(entry["at_least"], options), read_bound(entry["at_most"], options),
         entry.where()});
  }
  return entries;
}

}  // namespace wring
