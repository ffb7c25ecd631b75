#include "compression/quantize/quantize_embeddings_step.h"

#include <algorithm>

#include "compression/mentions.h"
#include "compression/quantize/quantization.h"
#include "compression/quantize/quantize_keys.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/number_formats/logarithmic.h"
#include "core/settings/settings_checks.h"
#include "core/settings/settings_enum.h"
#include "quant/layer.h"
#include "quant/tables/embedding_codes.h"
#include "quant/tables/embedding_tables.h"
#include "quant/target.h"
#include "worker/worker.h"

namespace wring {
namespace {

constexpr int64_t kMostInlineBytes = int64_t{256} << 20U;

enum class Scales : uint8_t { kAuto, kRow, kTable };
enum class Placing : uint8_t { kAuto, kInline, kExternal };

struct Options {
  bool is_log = false;
  int64_t bits = 8;
  Scales scales = Scales::kAuto;
  float threshold = NumberFormat::kNoThreshold;
  std::vector<Mention> tables;
  std::vector<Mention> exclude;
  bool share_tied = true;
  Placing placing = Placing::kAuto;
};

NumberFormat format_at(int64_t bits, const Options& options) {
  NumberFormat format = options.is_log ? find_number_format("log8") : table_format(bits);
  format.threshold = options.threshold;
  return format;
}

void require_table_type(const Settings& keys, const Options& options, const Target& target) {
  const DType type = format_at(options.bits, options).packed_type();
  if (target.table_types.contains(type)) return;
  keys[options.is_log ? "method" : "bits"].fail(fmt::format(
      "{} takes no table of {}, which this needs; remove this key, or set another `target`",
      target.name, name_of(type)));
}

Options read_table_options(const Settings& keys, const Target& target) {
  Options options;
  options.is_log = keys["method"].choice() == "log";
  options.bits = keys["bits"].integer();
  if (options.bits != 8 && (options.is_log || (options.bits != 4 && options.bits != 16))) {
    keys["bits"].fail(options.is_log ? "`method: log` always takes 8 bits; remove one of them"
                                     : "a table takes 4, 8 or 16 bits");
  }
  require_table_type(keys, options, target);
  if (!options.is_log) {
    options.scales = read_enum<Scales>(keys["scale"]);
  } else if (keys["scale"].present()) {
    keys["scale"].fail("`method: log` has a dictionary in place of scales; remove one of them");
  }
  if (keys["threshold"].present()) {
    options.threshold = static_cast<float>(keys["threshold"].real());
  }
  options.tables = read_mentions(keys["tables"]);
  options.exclude = read_mentions(keys["exclude"]);
  options.share_tied = keys["share_tied"].flag();
  options.placing = read_enum<Placing>(keys["storage"]);
  return options;
}

const Mention* find_mention(const std::vector<Mention>& patterns, const EmbeddingTable& table) {
  const auto found = std::ranges::find_if(patterns, [&](const Mention& pattern) {
    return std::ranges::any_of(
        table.aliases, [&](const std::string& name) { return matches_glob(pattern.text, name); });
  });
  return found == patterns.end() ? nullptr : &*found;
}

void require_matches(const std::vector<Mention>& patterns,
                     const std::vector<EmbeddingTable>& tables) {
  for (const Mention& pattern : patterns) {
    const auto matches = [&](const EmbeddingTable& table) {
      return find_mention({pattern}, table) != nullptr;
    };
    if (std::ranges::any_of(tables, matches)) continue;
    std::vector<std::string> names;
    for (const EmbeddingTable& table : tables) {
      names.insert(names.end(), table.aliases.begin(), table.aliases.end());
    }
    throw InputError("{}: '{}' matches no table, and no Gather that reads one; {}", pattern.where,
                     pattern.text, suggest(pattern.text, names));
  }
}

// A table of the model, and what becomes of it.
struct Choice : RoundedTable {
  std::string left_alone;  // the reason; "" if it is quantized

  int64_t coded_bytes() const { return rounding.format.stored_bytes(table.values.shape()); }
};

std::vector<TableSurvey> survey_tables(const std::vector<Choice>& choices, bool for_dictionary,
                                       Worker& worker) {
  std::vector<std::pair<size_t, RowRange>> pieces;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (!choices[i].left_alone.empty()) continue;
    for (const RowRange rows : pieces_of(choices[i].table.values)) pieces.emplace_back(i, rows);
  }
  const std::vector<Tensors> parts =
      worker.map("reading tables", std::ssize(pieces), [&](int64_t piece, Worker& /*alone*/) {
        const auto& [table, rows] = pieces[piece];
        return TableSurvey::of_rows(choices[table].table.values, rows, for_dictionary);
      });
  std::vector<TableSurvey> surveys(choices.size());
  for (size_t i = 0; i < pieces.size(); ++i) surveys[pieces[i].first].add(parts[i]);
  return surveys;
}

void fit(Choice& choice, const TableSurvey& survey) {
  TableQuantizer& rounding = choice.rounding;
  if (const std::optional<int64_t> row = survey.first_non_finite_row()) {
    choice.left_alone = fmt::format("row {} holds NaN or infinity, which no code stands for", *row);
    log_warning(
        fmt::format("the table '{}' stays float: {}", choice.table.name, choice.left_alone));
  } else if (rounding.has_codebook()) {
    // The dictionary ends at the threshold, so nothing needs clipping.
    rounding.format = logarithmic_format(survey.dictionary(rounding.format.threshold));
  } else if (!rounding.has_row_scales()) {
    const Tensor greatest = Tensor::of(std::vector{survey.greatest_magnitude()});
    rounding.scale = rounding.format.fit(greatest, {0}).scale.item<float>();
  }
}

std::string describe_format(const TableQuantizer& rounding) {
  if (rounding.has_codebook()) return "8 bits, by a logarithmic dictionary";
  return fmt::format("{} bits, one scale a {}", rounding.format.bits,
                     rounding.has_row_scales() ? "row" : "table");
}

// Returns what it did to each table and projection.
std::vector<LayerOutcome> carry_out(const std::vector<Choice>& choices, Model& model) {
  std::map<std::string, std::string> ops;
  for_each_node(model.graph, [&](const Node& node) { ops[node.name] = node.op; });
  std::vector<RoundedTable> rounded;
  std::vector<LayerOutcome> layers;
  for (const Choice& choice : choices) {
    const bool is_quantized = choice.left_alone.empty();
    layers.push_back({choice.table.name, "Gather", is_quantized,
                      is_quantized ? describe_format(choice.rounding) : choice.left_alone});
    if (!is_quantized) continue;
    rounded.push_back(choice);
    for (const TiedProjection& tie : choice.table.projections) {
      layers.push_back({tie.node, ops.at(tie.node), true,
                        fmt::format("tied to '{}', whose codes it reads", choice.table.name)});
    }
  }
  round_tables(model, rounded);
  return layers;
}

std::string summarize(const std::vector<Choice>& choices) {
  int64_t tables = 0;
  double before = 0;
  double after = 0;
  for (const Choice& choice : choices) {
    if (!choice.left_alone.empty()) continue;
    ++tables;
    before += static_cast<double>(choice.table.values.byte_count());
    after += static_cast<double>(choice.coded_bytes());
  }
  const std::string count = fmt::format("{} of {} tables quantized", tables, choices.size());
  return tables == 0 ? count : fmt::format("{}, {:.2f}x smaller", count, before / after);
}

OutcomeTable tabulate(const std::vector<Choice>& choices) {
  OutcomeTable outcome{
      "embeddings", {"name", "shape", "lookups", "bits", "bytes", "compressed_bytes", "external"}};
  for (const Choice& choice : choices) {
    if (!choice.left_alone.empty()) continue;
    const EmbeddingTable& table = choice.table;
    outcome.rows.push_back({table.name, table.values.shape(), std::ssize(table.lookups),
                            int64_t{choice.rounding.format.bits}, table.values.byte_count(),
                            choice.coded_bytes(), choice.rounding.is_external});
  }
  return outcome;
}

class QuantizeEmbeddingsStep : public Step {
 public:
  QuantizeEmbeddingsStep(const Settings& settings, const Target& target)
      : options_(read_table_options(settings, target)), where_(settings.where()) {}

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    const std::vector<Choice> choices = choose(model);
    StepPlan plan{.summary = summarize(choices), .layers = carry_out(choices, model)};
    if (std::ranges::none_of(plan.layers, &LayerOutcome::compressed)) {
      refuse_idle_step(plan.layers, where_);
    }
    return plan;
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    std::vector<Choice> choices = choose(model);
    const std::vector<TableSurvey> surveys =
        survey_tables(choices, options_.is_log, context.worker);
    for (size_t i = 0; i < choices.size(); ++i) {
      if (choices[i].left_alone.empty()) fit(choices[i], surveys[i]);
    }
    return {.summary = summarize(choices),
            .layers = carry_out(choices, model),
            .tables = {tabulate(choices)}};
  }

 private:
  // A table's scale or dictionary only holds its place.
  std::vector<Choice> choose(const Model& model) const {
    const std::vector<EmbeddingTable> tables = find_tables(model);
    if (tables.empty()) {
      throw InputError("{}: the model has no table: no Gather reads a constant of floats", where_);
    }
    require_matches(options_.tables, tables);
    require_matches(options_.exclude, tables);
    std::vector<Choice> choices;
    int64_t bytes = 0;
    for (const EmbeddingTable& table : tables) {
      Choice& choice = choices.emplace_back(Choice{{table, rounding_for(table.values)}});
      choice.left_alone = objection(choice);
      if (!options_.share_tied) choice.table.projections.clear();
      if (choice.left_alone.empty()) bytes += table.values.byte_count();
    }
    for (Choice& choice : choices) {
      choice.rounding.is_external = options_.placing == Placing::kAuto
                                        ? bytes > kMostInlineBytes
                                        : options_.placing == Placing::kExternal;
    }
    return choices;
  }

  TableQuantizer rounding_for(const Tensor& table) const {
    // A lone value takes a byte whatever its bits.
    const bool is_lone = options_.bits == 4 && (table.rank() == 1 || table.dim(-1) == 1);
    TableQuantizer rounding{.format = format_at(is_lone ? 8 : options_.bits, options_),
                            .row_rank = table.rank() - 1};
    const bool has_short_rows = table.size() < kFewestValuesForScale * table.dim(0);
    const bool has_one_scale =
        options_.scales == Scales::kAuto ? has_short_rows : options_.scales == Scales::kTable;
    if (rounding.format.has_scales && has_one_scale) {
      rounding.format.block = NumberFormat::kWholeTensor;
      rounding.scale = 1;
    }
    return rounding;
  }

  std::string objection(const Choice& choice) const {
    const EmbeddingTable& table = choice.table;
    if (const Mention* pattern = find_mention(options_.exclude, table)) {
      return fmt::format("excluded by '{}'", pattern->text);
    }
    const Mention* name = find_mention(options_.tables, table);
    if (name == nullptr && !options_.tables.empty()) return "`tables` does not name it";
    std::string obstacle = table.obstacle;
    if (obstacle.empty() && choice.coded_bytes() >= table.values.byte_count()) {
      obstacle = fmt::format("at {}, it would be no smaller than in {}",
                             describe_format(choice.rounding), name_of(table.values.dtype()));
    }
    // A pattern may well match more than was meant, but a name is meant.
    if (name != nullptr && !obstacle.empty() && std::ranges::count(table.aliases, name->text) > 0) {
      throw InputError("{}: '{}' cannot be quantized: {}", name->where, name->text, obstacle);
    }
    if (name != nullptr || !obstacle.empty()) return obstacle;
    if (table.values.size() < kFewestStoredValues) {
      return fmt::format("it has only {} values; `tables` can name it", table.values.size());
    }
    return table.values.rank() == 1
               ? "a vector may be a schedule or a function's values; `tables` can name it"
               : "";
  }

  Options options_;
  std::string where_;
};

}  // namespace

std::unique_ptr<Step> make_quantize_embeddings_step(const Settings& settings,
                                                    const Target& target) {
  refuse_keys(settings, {"type"}, kOnlyForPackedTypes);
  return std::make_unique<QuantizeEmbeddingsStep>(settings, target);
}

}  // namespace wring
