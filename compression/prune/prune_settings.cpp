#include "compression/prune/prune_settings.h"

#include <algorithm>

#include "compression/mentions.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/graph/selection.h"
#include "core/settings/settings_checks.h"
#include "core/settings/settings_enum.h"

namespace wring {
namespace {

std::optional<int64_t> read_align(const Settings& value, std::optional<int64_t> fallback) {
  if (!value.present() && fallback) return fallback;
  const std::string text = value.text("auto");
  if (text == "auto") return std::nullopt;
  if (text.find_first_of("0123456789") == std::string::npos)
    value.fail("give a number of channels, or auto");
  return value.integer();
}

// Absent for "auto", which is the last choice.
template <typename Enum>
std::optional<Enum> read_or_auto(const Settings& value, std::optional<Enum> fallback = {}) {
  const auto automatic = static_cast<Enum>(value.choices().size() - 1);
  const Enum chosen = read_enum(value, fallback);
  return chosen == automatic ? std::nullopt : std::optional(chosen);
}

GroupSelection read_selection(const Settings& keys) {
  GroupSelection selection{.exclude = read_mentions(keys["exclude"]),
                           .exclude_after = read_mentions(keys["exclude_after"]),
                           .align = read_align(keys["align"], {})};
  for (const Settings& entry : keys["overrides"].items()) {
    const std::vector<Mention> patterns = read_match(entry);
    const std::optional<int64_t> align = read_align(entry["align"], selection.align);
    selection.overrides.push_back({patterns, read_removed_share(entry["ratio"]), align});
  }
  return selection;
}

void read_amount(const Settings& keys, PruneSettings& settings) {
  std::string given = sole_key(keys, {"ratio", "keep_macs", "keep_params"}, "how much to prune");
  for (const auto& [name, size, meaning] : size_keys()) {
    if (keys["sizes"].present() && keys["sizes"][name].present()) {
      settings.sizes.*size = keys["sizes"][name].integer();
    }
  }
  const bool has_amounts =
      !settings.selection.overrides.empty() || settings.sizes != LanguageSizes();
  if (given.empty()) given = has_amounts ? "ratio" : "keep_macs";
  if (given == "ratio") {
    settings.ratio = read_removed_share(keys["ratio"], 0);
    if (settings.ratio > 0 && settings.sizes.feed_forward > 0) {
      keys["ratio"].fail("`feed_forward` says how wide the layers stay; remove one of them");
    }
    refuse_keys(
        keys, {"allocation", "sensitivity", "max_ratio"},
        "this is for sharing out a budget; give `keep_macs` or `keep_params` in place of `ratio`");
    return;
  }
  settings.budget_key = given;
  settings.keep = read_share(keys[given], kDefaultKeep);
  if (settings.keep == 0) keys[given].fail("this is the share that stays, so it must be above 0");
  settings.max_ratio = read_share(keys["max_ratio"]);

  const Settings sensitivity = keys["sensitivity"];
  settings.allocation =
      read_or_auto(keys["allocation"],
                   sensitivity.present() ? std::optional(Allocation::kSensitivity) : std::nullopt);
  if (settings.allocation != Allocation::kSensitivity) {
    refuse_keys(keys, {"sensitivity"},
                "this goes with `allocation: sensitivity`; remove one of them");
    return;
  }
  if (sensitivity.is_flag()) sensitivity.fail("to measure it, write `allocation: sensitivity`");
  const Settings own = sensitivity.expanded();
  if (own["file"].present()) settings.sensitivity.earlier = read_sensitivity(own["file"]);
  if (!own["ratios"].present()) settings.sensitivity.ratios = own["ratios"].reals();
  for (const Settings& item : own["ratios"].items()) {
    settings.sensitivity.ratios.push_back(read_removed_share(item));
    if (settings.sensitivity.ratios.back() == 0) item.fail("a ratio of 0 would measure nothing");
  }
  if (settings.sensitivity.ratios.empty()) own["ratios"].fail("give at least one ratio");
}

void read_repair(const Settings& keys, PruneSettings& settings) {
  const Settings repair = keys["repair"];
  if (repair.is_flag() || (!repair.present() && settings.masks_only)) {
    settings.repair = repair.flag(false);
  } else if (const std::string word = repair.choice(); word != "auto") {
    settings.repair = word == "true";
  }
  if (settings.repair == false) {
    refuse_keys(keys, {"repair_passes", "repair_memory"},
                "repair is off; set `repair: true`, or remove this");
    return;
  }
  constexpr unsigned kMegabyteBits = 20;
  RepairOptions& options = settings.repair_options;
  options.passes = static_cast<int>(keys["repair_passes"].integer());
  options.most_bytes = keys["repair_memory"].integer() << kMegabyteBits;
}

// The group's own name, and those of the nodes whose outputs it would cut.
std::vector<std::string> names_of(const Group& group) {
  std::vector<std::string> names{group.name};
  for (const Member& member : group.members) {
    if (member.role != MemberRole::kInput && !member.node.empty()) names.push_back(member.node);
  }
  return names;
}

std::vector<size_t> matching_groups(const Mention& pattern, const Model& model,
                                    const std::vector<Group>& groups) {
  std::vector<size_t> matches;
  for (size_t group = 0; group < groups.size(); ++group) {
    const auto fits = [&](const std::string& name) { return matches_glob(pattern.text, name); };
    if (std::ranges::any_of(names_of(groups[group]), fits)) matches.push_back(group);
  }
  if (!matches.empty()) return matches;
  matching_nodes(model.graph, pattern);  // throws if it matches none at all
  throw InputError(
      "{}: '{}' matches no layer that makes channels; name the layer whose outputs you mean. "
      "`wring inspect` lists the groups",
      pattern.where, pattern.text);
}

GroupChoice by_ratio(const Group& group, double ratio, std::optional<int64_t> align) {
  const int64_t multiple = align.value_or(default_alignment(group));
  const int64_t count = count_for_ratio(group, ratio, multiple);
  if (count < group.units) return {{.fixed = count}};
  return {{.fixed = count},
          ratio == 0 ? "its ratio is 0"
                     : fmt::format("a ratio of {:g} rounds to none of its {} units, at `align: {}`",
                                   ratio, group.units, multiple)};
}

GroupChoice whole(const Group& group, std::string reason) {
  return {{.fixed = group.units}, std::move(reason)};
}

void keep_unnormalized_whole(const std::vector<Group>& groups, const std::string& where,
                             std::vector<GroupChoice>& choices) {
  bool scores_any = false;
  bool lacks_any = false;
  for (size_t at = 0; at < choices.size(); ++at) {
    const Group& group = groups[at];
    if (!choices[at].whole_because.empty()) continue;
    const bool is_normalized = can_score(group, Criterion::kBnScale);
    (is_normalized ? scores_any : lacks_any) = true;
    if (!is_normalized) choices[at] = whole(group, "it has no batch norm for bn_scale to read");
  }
  if (scores_any || !lacks_any) return;
  throw InputError(
      "{}: `criterion: bn_scale` needs batch norms, and these channels have none. Exporters and "
      "`quantize` fold them away; export with constant folding off, or use another criterion",
      where);
}

}  // namespace

std::vector<std::string> allocation_names() { return {"uniform", "global", "sensitivity"}; }

const std::vector<SizeKey>& size_keys() {
  static const std::vector<SizeKey> kKeys{
      {"layers", &LanguageSizes::layers, "The layers that stay."},
      {"heads", &LanguageSizes::heads, "The heads of queries that stay in each layer."},
      {"key_heads", &LanguageSizes::key_heads, "The heads of keys and values, likewise."},
      {"feed_forward", &LanguageSizes::feed_forward,
       "The channels that stay in each feed-forward half; or in each expert, if there are any."},
      {"experts", &LanguageSizes::experts, "The experts that stay in each layer."}};
  return kKeys;
}

PruneSettings read_prune_settings(const Settings& keys) {
  PruneSettings settings = read_prune_method(keys, keys["mode"].choice() == "mask");
  read_amount(keys, settings);
  if (settings.criterion) {
    refuse_keys(keys, {"own_text"}, "this serves only `criterion: auto`; remove one of them");
  }
  settings.own_text = OwnTextAmount::read(keys["own_text"]);
  return settings;
}

PruneSettings read_prune_method(const Settings& keys, bool masks_only) {
  PruneSettings settings{
      .selection = read_selection(keys), .masks_only = masks_only, .where = keys.where()};
  settings.criterion = read_or_auto<Criterion>(keys["criterion"]);
  if (settings.criterion.value_or(Criterion::kTaylor) == Criterion::kTaylor) {
    settings.use_labels = keys["use_labels"].flag();
  } else {
    refuse_keys(keys, {"use_labels"}, "only `criterion: taylor` reads labels; remove this");
  }
  read_repair(keys, settings);
  return settings;
}

std::vector<std::string> find_exclusions(const Model& model, const ChannelGroups& groups,
                                         const GroupSelection& selection) {
  const std::vector<Group>& all = groups.groups;
  std::vector<std::string> reasons(all.size());
  const auto keep_whole = [&](size_t group, const std::string& reason) {
    if (!reason.empty()) reasons[group] = reason;
  };
  for (const Mention& pattern : selection.exclude) {
    for (const size_t group : matching_groups(pattern, model, all)) {
      keep_whole(group, fmt::format("excluded by '{}'", pattern.text));
    }
  }
  const Exclusions tail(model.graph, {}, selection.exclude_after);
  for (size_t group = 0; group < all.size(); ++group) {
    for (const std::string& name : names_of(all[group])) keep_whole(group, tail.exclusion({name}));
    keep_whole(group, all[group].whole_because);
  }
  return reasons;
}

std::vector<GroupChoice> select_groups(const Model& model, const ChannelGroups& groups,
                                       const PruneSettings& settings, std::optional<double> ratio) {
  const GroupSelection& selection = settings.selection;
  const std::vector<Group>& all = groups.groups;
  std::vector<GroupChoice> choices;
  choices.reserve(all.size());
  for (const Group& group : all) {
    choices.push_back(ratio ? by_ratio(group, *ratio, selection.align)
                            : GroupChoice{{.align = selection.align}});
  }
  for (const GroupSelection::Override& entry : selection.overrides) {
    for (const Mention& pattern : entry.patterns) {
      const std::vector<size_t> matches = matching_groups(pattern, model, all);
      const auto is_prunable = [&](size_t group) { return all[group].is_prunable(); };
      if (entry.ratio > 0 && std::ranges::none_of(matches, is_prunable)) {
        throw InputError(
            "{}: '{}' matches only groups that must stay whole. For '{}', the reason is: {}",
            pattern.where, pattern.text, all[matches[0]].name, all[matches[0]].whole_because);
      }
      for (const size_t group : matches)
        choices[group] = by_ratio(all[group], entry.ratio, entry.align);
    }
  }
  const std::vector<std::string> exclusions = find_exclusions(model, groups, selection);
  for (size_t group = 0; group < all.size(); ++group) {
    if (!exclusions[group].empty()) choices[group] = whole(all[group], exclusions[group]);
    choices[group].leeway.max_ratio = settings.max_ratio;
  }
  if (settings.criterion == Criterion::kBnScale) {
    keep_unnormalized_whole(all, settings.where, choices);
  }
  return choices;
}

}  // namespace wring
