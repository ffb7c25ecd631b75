#include "coordinator/checkpoint/checkpoint_migration.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "compression/encoding.h"
#include "coordinator/file_digest.h"
#include "coordinator/job/job.h"
#include "core/base/digest.h"
#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/data/image.h"
#include "core/runtime/cost.h"
#include "quant/target.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// Format 1 chained one digest through the files or, past 1 GiB, through their sizes and times.
std::string format_1_digest(const ForEachFile& files) {
  constexpr uintmax_t kMostBytesRead = uintmax_t{1} << 30U;
  uint64_t stamps = 0;
  uintmax_t bytes = 0;
  files([&](const fs::path& file, const std::string& role) {
    std::error_code absent;
    const uintmax_t size = fs::file_size(file, absent);
    bytes += absent ? 0 : size;
    const auto time = fs::last_write_time(file, absent).time_since_epoch().count();
    stamps = digest_of(fmt::format("{} {} {}", role, size, time), stamps);
  });
  if (bytes > kMostBytesRead) return digest_text(stamps);
  uint64_t content = 0;
  files([&](const fs::path& file, const std::string& role) {
    content = digest_of_file(file, digest_of(role, content));
  });
  return digest_text(content);
}

// A default of format 1's releases that is another now. A new key needs no entry.
struct FormerDefault {
  std::string was;   // its line of YAML, at any depth
  std::string is;    // today's; empty if the key is no longer filled in
  std::string with;  // lines of the same step, if it was the default only beside them
  bool is_for_symmetric_targets = false;
};

const std::vector<FormerDefault>& former_defaults() {
  static const std::vector<FormerDefault> kDefaults{
      {"calibrator: mse", "calibrator: auto"},
      {"weight_bits: 8"},
      {"activation_bits: 8"},
      {"activations: asymmetric"},
      {"activations: symmetric", "", "", true},
      {"rounding: nearest"},
      {"smooth: products"},
      {"learning_rate: 0.0001", "learning_rate: auto", "initialize: model\noptimizer: adamw"},
      {"learning_rate: 0.0001", "learning_rate: auto", "initialize: model\noptimizer: adam"},
      {"learning_rate: 0.001", "learning_rate: auto", "initialize: model\noptimizer: sgd"},
      {"learning_rate: 0.001", "learning_rate: auto", "initialize: random\noptimizer: adamw"},
      {"learning_rate: 0.001", "learning_rate: auto", "initialize: random\noptimizer: adam"},
      {"learning_rate: 0.01", "learning_rate: auto", "initialize: random\noptimizer: sgd"},
  };
  return kDefaults;
}

std::string key_of(const std::string& line) { return line.substr(0, line.find(':')); }

struct StoredLine {
  explicit StoredLine(const std::string& line)
      : depth(std::min(line.find_first_not_of(' '), line.size())), entry(line.substr(depth)) {}

  size_t depth;
  std::string entry;
};

// By key. Those are the step's own, and the others its overrides'.
std::map<std::string, StoredLine> outermost_lines(const std::string& stored) {
  std::map<std::string, StoredLine> outermost;
  std::istringstream lines(stored);
  for (std::string line; std::getline(lines, line);) {
    const StoredLine parts(line);
    StoredLine& own = outermost.try_emplace(key_of(parts.entry), parts).first->second;
    if (parts.depth < own.depth) own = parts;
  }
  return outermost;
}

// `stored`, with today's default for each former one that `now` lacks. A key that is no longer
// filled in also goes where an override only repeated the step's value.
std::string with_todays_defaults(const std::string& stored, const std::string& now,
                                 const Target& target) {
  std::string result;
  const std::map<std::string, StoredLine> of_step = outermost_lines(stored);
  std::istringstream lines(stored);
  for (std::string line; std::getline(lines, line);) {
    const StoredLine parts(line);
    const auto& [depth, entry] = parts;
    const StoredLine& own = of_step.at(key_of(entry));
    const auto former = std::ranges::find_if(former_defaults(), [&](const FormerDefault& each) {
      if (depth > own.depth && each.is.empty()) {
        return key_of(each.was) == key_of(entry) && entry == own.entry;
      }
      return entry == each.was && has_lines_of(stored, each.with) &&
             (!each.is_for_symmetric_targets || target.needs_symmetric_activations);
    });
    if (former == former_defaults().end() || has_lines_of(now, result + line)) {
      result += line + "\n";
    } else if (!former->is.empty()) {
      result += line.substr(0, depth) + former->is + "\n";
    }
  }
  return result;
}

// Format 1 has the filled-in YAML, and does not say which keys were defaults. It serves if it has
// what is given now, in that order, and nothing that is not so now but former defaults.
bool still_holds(const std::string& stored, const Dependency& now, const Target& target) {
  std::istringstream earlier(stored);
  std::istringstream given(now.given);
  for (std::string wanted, line; std::getline(given, wanted);) {
    if (wanted.ends_with("{}") || wanted == "~") continue;  // it may have been filled in
    while (std::getline(earlier, line) && line != wanted) continue;
    if (line != wanted) return false;
  }
  return has_lines_of(now.all, with_todays_defaults(stored, now.all, target));
}

bool has_turned_image(const Dataset& data) {
  bool found = false;
  data.for_each_file([&](const fs::path& path, const std::string& /*role*/) {
    if (found) return;
    const MappedFile file(path);
    found = is_readable_image(file.bytes()) &&
            !read_image_header(file.bytes()).orientation.is_upright();
  });
  return found;
}

bool has_stride(const Node& node) {
  return std::ranges::any_of(node.integers("strides"), [](int64_t stride) { return stride > 1; });
}

// The releases of format 1 left photos on their sides, used no mask that the recipe did not name,
// and lost the padded axis where its length was fixed, or a window strode along it.
bool was_misread(const Job& job, const Split& split) {
  const std::unique_ptr<Dataset> data = open_dataset(split.options, input_specs(job.model));
  if (split.options.preprocess.exif.value_or(true) && has_turned_image(*data)) return true;
  const Tensor mask = data->read(0).mask;
  if (!mask.defined()) return false;
  return split.options.mask.empty() || has_fixed_sample_shape(job.model) ||
         std::ranges::any_of(job.model.graph.nodes, has_stride);
}

using Format1Stages = std::vector<std::map<std::string, std::string>>;

// What still holds is restated in today's terms. The rest stays, and agrees with nothing.
std::vector<Dependencies> restate(const Format1Stages& stored, const Job& job,
                                  const std::vector<Dependencies>& current) {
  const std::vector<Dependencies> in_old_terms =
      find_dependencies(job, {[](const Paths& files) { return format_1_digest(each_of(files)); },
                              format_1_digest, SettingsDocument::as_yaml});
  std::vector<Dependencies> stages(stored.size());
  std::map<std::string, bool> misread;  // by subject
  for (size_t stage = 0; stage < std::min(stored.size(), current.size()); ++stage) {
    for (const auto& [subject, text] : stored[stage]) {
      const bool holds = current[stage].contains(subject) &&
                         still_holds(text, in_old_terms[stage].at(subject), *job.recipe.target);
      stages[stage][subject] = holds ? current[stage].at(subject) : Dependency{text, text};
      if (!holds || !subject.starts_with("data.")) continue;
      if (!misread.contains(subject)) {
        misread[subject] =
            was_misread(job, job.recipe.splits.at(subject.substr(subject.find('.') + 1)));
      }
      if (misread[subject]) stages[stage]["how " + subject + " is read, which was wrong"] = {};
    }
  }
  return stages;
}

// Format 1 had what the report draws only in its tables, under the names that they then had.
struct Format1Outcome {
  StepOutcome fields;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(fields.summary, fields.layers, fields.tensors, fields.training, fields.tables,
            fields.files, fields.missed, fields.settled);
  }
};

using Format1Row = std::map<std::string, OutcomeTable::Cell>;

// The rows of the table of that name which has `column`; none if there is no such table.
std::vector<Format1Row> format_1_rows(const StepOutcome& outcome, const std::string& name,
                                      const std::string& column) {
  std::vector<Format1Row> rows;
  for (const OutcomeTable& table : outcome.tables) {
    if (table.name != name || std::ranges::count(table.columns, column) == 0) continue;
    for (const std::vector<OutcomeTable::Cell>& cells : table.rows) {
      Format1Row& row = rows.emplace_back();
      for (size_t at = 0; at < cells.size(); ++at) row[table.columns.at(at)] = cells[at];
    }
  }
  return rows;
}

StepOutcome with_drawn_figures(StepOutcome outcome) {
  for (const Format1Row& row : format_1_rows(outcome, "sensitivity", "output_sqnr_db")) {
    outcome.output_noise[std::get<std::string>(row.at("layer"))] =
        std::pow(10, -std::get<double>(row.at("output_sqnr_db")) / 10);
  }
  for (const char* measure : {"keep_macs", "keep_params", "keep_size", "average_bits"}) {
    TradeOff trade_off{measure};
    for (const auto& [table, points] :
         {std::pair("trials", &trade_off.trials), {"pareto_front", &trade_off.pareto_front}}) {
      for (const Format1Row& row : format_1_rows(outcome, table, measure)) {
        const bool has_sqnr = std::holds_alternative<double>(row.at("sqnr_db"));
        if (!has_sqnr) trade_off.metric = std::get<std::string>(row.at("metric"));
        points->push_back({std::get<int64_t>(row.at("trial")), std::get<double>(row.at(measure)),
                           std::get<double>(row.at(has_sqnr ? "sqnr_db" : "score"))});
      }
    }
    if (!trade_off.trials.empty()) outcome.trade_offs.push_back(std::move(trade_off));
  }
  return outcome;
}

void migrate_format_1_results(std::string& bytes, size_t start) {
  std::vector<std::pair<Format1Outcome, double>> stored;
  decode(std::string_view(bytes).substr(start), stored);
  StepResults results;
  for (const auto& [outcome, seconds] : stored) {
    results.emplace_back(with_drawn_figures(outcome.fields), seconds);
  }
  bytes.replace(start, encode(stored).size(), encode(results));
}

void migrate_format_1(std::string& bytes, bool is_of_step, const Job& job,
                      const std::vector<Dependencies>& current) {
  Format1Stages stored;
  std::string log;
  decode(bytes, stored, log);
  const size_t header_size = encode(stored, log).size();
  if (is_of_step) migrate_format_1_results(bytes, header_size);
  const CheckpointHeader header{restate(stored, job, current), log};
  bytes.replace(0, header_size, encode(header));
}

// Training that began before rates were chosen goes on as it began: with no trials, on all samples.
// Layers that were solved as floats are of no use.
void update_journal(Blob& bytes) {
  std::pair<CheckpointHeader, uint64_t> beginning;
  std::vector<JournalEntry> journal;
  decode(bytes, beginning, journal);
  if (std::ranges::count(journal, "a round of solving", &JournalEntry::label) > 0) {
    log_info("the layers that an earlier release had begun to solve are solved again");
  }
  if (journal.empty() || !journal.front().label.starts_with("training, ")) return;
  journal.insert(journal.begin(), {kChoosingTheRate, /*is_finished=*/true, encode(RateChoice())});
  bytes = encode_large(beginning, journal);
}

}  // namespace

void migrate(CheckpointContent& content, bool is_of_step, const Job& job,
             const std::vector<Dependencies>& current) {
  if (content.format == 1) {
    std::string bytes(content.bytes.bytes());
    migrate_format_1(bytes, is_of_step, job, current);
    content.bytes = std::move(bytes);
  }
  if (!is_of_step) update_journal(content.bytes);
}

}  // namespace wring
