#include "compression/search/search_choices.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "compression/prune/prune_step.h"
#include "compression/quantize/quantization.h"
#include "core/graph/selection.h"
#include "core/runtime/cost.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"

namespace wring {
namespace {

constexpr size_t kMostCounts = 32;  // to choose from, in one group
constexpr int kFloatBits = 32;

std::vector<int64_t> counts_to_try(const Group& group, const Leeway& leeway) {
  std::vector<int64_t> counts =
      allowed_counts(group, leeway.align.value_or(default_alignment(group)));
  std::erase_if(counts, [&](int64_t count) {
    return share(group.units - count, group.units) > leeway.max_ratio;
  });
  if (counts.size() <= kMostCounts) return counts;
  std::vector<int64_t> fewer(kMostCounts);
  for (size_t i = 0; i < kMostCounts; ++i)
    fewer[i] = counts[i * (counts.size() - 1) / (kMostCounts - 1)];
  return fewer;
}

// The step's keys, with `entries` before the user's own overrides, since the last match decides.
YAML::Node plain_step(const char* kind, const std::string& own_keys, YAML::Node entries) {
  YAML::Node keys = YAML::Load(own_keys);
  for (YAML::Node entry : entries) entry.SetStyle(YAML::EmitterStyle::Flow);
  for (const YAML::Node& entry : keys["overrides"]) entries.push_back(entry);
  keys["overrides"] = entries;
  YAML::Node step;
  step[kind] = keys;
  return step;
}

}  // namespace

SearchChoices::SearchChoices(Model& model, const SearchSettings& settings, const Target& target,
                             const Dataset* data)
    : settings_(settings),
      target_(target),
      groups_(find_groups(model)),
      cost_(model, groups_, multiply_adds_on(model, data)) {
  for (const Group& group : groups_.groups) whole_.push_back(group.units);
  fixed_ = whole_;
  if (settings.prune) add_groups(model);
  if (settings.quantize) add_layers(model);
  for (const Limit& limit : settings.limits) {
    const double least = measure(limit.measure, Tokens(choices_.size()));
    // Without data, the sizes of free axes are only assumed.
    const bool is_unknown = limit.measure == Measure::kMultiplyAdds && data == nullptr &&
                            !has_fixed_sample_shape(model);
    if (least <= limit.most || is_unknown) continue;
    const bool packs = !settings.quantize || stored_bits(4) == 4;
    throw InputError("{}: the least that any candidate reaches is {:.4f}{}; raise this limit{}",
                     limit.where, least,
                     packs ? "" : fmt::format(", as {} stores each weight in a byte", target.name),
                     settings.prune ? " or `max_ratio`" : "");
  }
  start_ = uniform_start();
}

void SearchChoices::add_groups(const Model& model) {
  const PruneSettings& prune = *settings_.prune;
  const std::vector<GroupChoice> chosen = select_groups(model, groups_, prune, {});
  for (size_t index = 0; index < chosen.size(); ++index) {
    const Group& group = groups_.groups[index];
    const Leeway& leeway = chosen[index].leeway;
    fixed_[index] = leeway.fixed.value_or(group.units);
    if (leeway.fixed) continue;
    std::vector<int64_t> counts = counts_to_try(group, leeway);
    if (counts.size() > 1) choices_.push_back({group.name, index, std::move(counts)});
  }
  open_groups_ = choices_.size();
  if (open_groups_ > 0) return;
  throw InputError(
      "{}: no group of channels is open to choose for; `wring inspect` lists the groups, and why "
      "they stay whole",
      settings_.where);
}

void SearchChoices::add_layers(const Model& model) {
  const QuantizeOptions& options = *settings_.quantize;
  Model sketch = model;
  std::set<std::string> quantized;
  for (const LayerOutcome& layer :
       plan_quantization(sketch, options, target_, settings_.where).layers) {
    if (layer.compressed) quantized.insert(layer.name);
  }
  const Selection<LayerSettings> settled(model, options);
  const GraphIndex index(sketch.graph);
  for_each_node(sketch.graph, [&](const Node& node) {
    const auto layer = find_layer(node, index);
    if (!layer || !quantized.contains(node.name)) return;
    if (!settled.is_overridden(node)) {
      choices_.push_back({node.name,
                          layers_.size(),
                          {settings_.weight_bits.begin(), settings_.weight_bits.end()}});
    }
    layers_.push_back({node.name, settled.settings(node).weight_bits,
                       CutCost(model, groups_, {{node.name, layer->weight.size()}})});
  });
  if (choices_.size() > open_groups_) return;
  throw InputError("{}: no layer is open to choose bits for; remove an override or an exclusion",
                   settings_.where);
}

// Channels are raised first, with the fewest bits, since a missing channel usually costs more.
Tokens SearchChoices::uniform_start() const {
  // A group moves to a count once the common share is nearer to it than to the count below.
  std::vector<std::pair<double, size_t>> moves;
  for (size_t at = 0; at < open_groups_; ++at) {
    const std::vector<int64_t>& counts = choices_[at].values;
    for (size_t next = 1; next < counts.size(); ++next) {
      moves.emplace_back(share(counts[next - 1] + counts[next], 2 * counts.back()), at);
    }
  }
  std::ranges::sort(moves);
  Tokens tokens(choices_.size());
  for (const auto& [level, at] : moves) {
    ++tokens[at];
    if (fits(tokens)) continue;
    --tokens[at];
    break;
  }
  for (int64_t width = 1; width < std::ssize(settings_.weight_bits); ++width) {
    Tokens wider = tokens;
    std::ranges::fill(wider | std::views::drop(open_groups_), width);
    if (fits(wider)) tokens = wider;
  }
  return tokens;
}

bool SearchChoices::fits(const Tokens& tokens) const {
  return std::ranges::all_of(settings_.limits, [&](const Limit& limit) {
    return measure(limit.measure, tokens) <= limit.most;
  });
}

SearchSpace SearchChoices::space() const {
  SearchSpace space{.start = start_, .fits = [this](const Tokens& tokens) { return fits(tokens); }};
  for (const Choice& choice : choices_) space.ranges.push_back(std::ssize(choice.values));
  return space;
}

std::vector<int64_t> SearchChoices::values(const Tokens& tokens) const {
  std::vector<int64_t> values(tokens.size());
  for (size_t at = 0; at < tokens.size(); ++at) values[at] = choices_[at].values[tokens[at]];
  return values;
}

OutcomeTable SearchChoices::describe(const Tokens& winner) const {
  OutcomeTable table{"choices", {"name", "of", "options", "start", "chosen"}};
  for (size_t at = 0; at < choices_.size(); ++at) {
    const Choice& choice = choices_[at];
    table.rows.push_back({choice.name, std::string(at < open_groups_ ? "units" : "bits"),
                          choice.values, choice.values[start_[at]], choice.values[winner[at]]});
  }
  return table;
}

UnitCounts SearchChoices::unit_counts(const Tokens& tokens) const {
  UnitCounts counts = fixed_;
  for (size_t at = 0; at < open_groups_; ++at)
    counts[choices_[at].owner] = choices_[at].values[tokens[at]];
  return counts;
}

std::vector<int> SearchChoices::bits_in_order(const Tokens& tokens) const {
  std::vector<int> bits(layers_.size());
  std::ranges::transform(layers_, bits.begin(), &Layer::bits);
  for (size_t at = open_groups_; at < choices_.size(); ++at) {
    bits[choices_[at].owner] = settings_.weight_bits[tokens[at]];
  }
  return bits;
}

std::set<std::string> SearchChoices::quantized_layers() const {
  std::set<std::string> names;
  for (const Layer& layer : layers_) names.insert(layer.name);
  return names;
}

int SearchChoices::stored_bits(int bits) const {
  const int64_t limit = (int64_t{1} << (bits - 1)) - 1;
  return is_packed({.codes = {-limit, limit}}, target_) ? 4 : 8;
}

double SearchChoices::measure(Measure measure, const Tokens& tokens) const {
  const UnitCounts counts = unit_counts(tokens);
  if (measure == Measure::kMultiplyAdds) {
    return share(cost_.multiply_adds(counts), cost_.multiply_adds(whole_));
  }
  if (measure == Measure::kParameters)
    return share(cost_.parameters(counts), cost_.parameters(whole_));
  // The average is over the weights as they were, so that keeping a channel cannot lower it.
  const bool is_size = measure == Measure::kSize;
  const std::vector<int> bits = bits_in_order(tokens);
  int64_t weights = 0;
  int64_t total = 0;
  for (size_t at = 0; at < bits.size(); ++at) {
    const int64_t elements = layers_[at].elements.multiply_adds(is_size ? counts : whole_);
    weights += elements;
    total += elements * (is_size ? stored_bits(bits[at]) : bits[at]);
  }
  if (!is_size) return share(total, weights);
  const int64_t floats = std::max<int64_t>(cost_.parameters(counts) - weights, 0);
  return share(total + floats * kFloatBits, cost_.parameters(whole_) * kFloatBits);
}

std::string SearchChoices::plain_steps(const Tokens& tokens) const {
  YAML::Node steps(YAML::NodeType::Sequence);
  const UnitCounts counts = unit_counts(tokens);
  if (counts != whole_) {
    // Last first, since a group's name also matches the earlier groups that its layer adds to.
    YAML::Node entries;
    for (size_t index = counts.size(); index-- > 0;) {
      if (!groups_.groups[index].is_prunable()) continue;
      YAML::Node entry;
      entry["match"] = groups_.groups[index].name;
      entry["ratio"] = fmt::format("{:g}", 1 - share(counts[index], whole_[index]));
      entry["align"] = 1;
      entries.push_back(entry);
    }
    steps.push_back(plain_step("prune", settings_.prune_keys, entries));
  }
  if (settings_.quantize) {
    YAML::Node entries;
    for (size_t at = open_groups_; at < choices_.size(); ++at) {
      YAML::Node entry;
      entry["match"] = choices_[at].name;
      entry["weight_bits"] = choices_[at].values[tokens[at]];
      entries.push_back(entry);
    }
    YAML::Node step = plain_step("quantize", settings_.quantize_keys, entries);
    // A repair would make another model than the one that was scored and measured.
    if (!settings_.quantize->dynamic) step["quantize"]["repair"] = false;
    steps.push_back(step);
  }
  // With no steps at all, a recipe would write no model.
  if (steps.size() == 0)
    steps.push_back(YAML::Load("prune: {ratio: 0, criterion: l2, repair: false}"));
  return YAML::Dump(steps) + "\n";
}

}  // namespace wring
