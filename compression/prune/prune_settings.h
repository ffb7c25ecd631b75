#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compression/language/own_text.h"
#include "compression/prune/prune_repair.h"
#include "compression/prune/prune_sensitivity.h"
#include "core/settings/settings.h"
#include "prune/budget.h"
#include "prune/language_sizes.h"
#include "quant/options.h"

namespace wring {

inline constexpr double kDefaultKeep = 0.5;

enum class Allocation : uint8_t { kUniform, kGlobal, kSensitivity };
std::vector<std::string> allocation_names();  // in that order

// Which groups may be pruned, and by how much.
struct GroupSelection {
  struct Override {
    std::vector<Mention> patterns;
    double ratio = 0;
    std::optional<int64_t> align;
  };
  std::vector<Override> overrides;  // the last that matches a group decides
  std::vector<Mention> exclude;
  std::vector<Mention> exclude_after;
  std::optional<int64_t> align;
};

// One of a language model's `sizes`.
struct SizeKey {
  std::string name;
  int64_t LanguageSizes::* size;
  std::string meaning;
};
const std::vector<SizeKey>& size_keys();

// What is absent depends on whether there is calibration data.
struct PruneSettings {
  GroupSelection selection;
  std::string budget_key;  // "keep_macs", "keep_params", or empty for `ratio`
  double keep = 1;
  double max_ratio = 1;
  double ratio = 0;
  LanguageSizes sizes;  // 0 for one that is not named
  std::optional<Criterion> criterion;
  OwnTextAmount own_text;  // of a language model, with no criterion
  bool use_labels = true;
  std::optional<Allocation> allocation;
  SensitivityOptions sensitivity;
  std::optional<bool> repair;
  RepairOptions repair_options;
  bool masks_only = false;
  std::string where;
};

PruneSettings read_prune_settings(const Settings& keys);
// All but how much to prune and `mode`, for a step that decides those itself.
PruneSettings read_prune_method(const Settings& keys, bool masks_only = false);

// By group: why it stays whole whatever the amounts are, or "".
std::vector<std::string> find_exclusions(const Model& model, const ChannelGroups& groups,
                                         const GroupSelection& selection);

// What the recipe makes of one group.
struct GroupChoice {
  Leeway leeway;
  std::string whole_because;  // empty unless it must stay whole
};

// By group. Those that no override matches get `ratio`, or are left open if that is absent. Throws
// InputError for a pattern that would have no effect.
std::vector<GroupChoice> select_groups(const Model& model, const ChannelGroups& groups,
                                       const PruneSettings& settings, std::optional<double> ratio);

}  // namespace wring
