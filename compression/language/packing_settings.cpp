#include "compression/language/packing_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "compression/mentions.h"
#include "compression/quantize/quantize_settings.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/settings_checks.h"

namespace wring {
namespace {

const PackedFormat& read_named_type(const Settings& value, const Target& target) {
  std::string name = value.text();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (std::ranges::count(target.packed_types, name) > 0) return find_packed_format(name);
  // llama-quantize's names for its mixes of types.
  if (const std::string stem = name.substr(0, name.rfind('_'));
      std::ranges::count(target.packed_types, stem) > 0) {
    value.fail(fmt::format("{} is a mix of types, and not one; write {}", value.text(), stem));
  }
  value.fail(fmt::format("{} has no type '{}'; {}", target.name, value.text(),
                         suggest(name, target.packed_types)));
}

// The best that has what the keys ask.
const PackedFormat& read_described_type(const Settings& keys, const Target& target,
                                        int usual_bits) {
  const int64_t bits = keys["bits"].integer(usual_bits);
  const auto suits = [&](const std::string& name) {
    const BlockScheme& scheme = find_packed_format(name).scheme;
    return scheme.code_bits() == bits &&
           (!keys["block"].present() || keys["block"].integer() == scheme.block) &&
           (!keys["symmetric"].present() || keys["symmetric"].flag() != scheme.has_offsets());
  };
  for (const auto* names : {&target.best_packed_types, &target.packed_types}) {
    const auto found = std::ranges::find_if(*names, suits);
    if (found != names->end()) return find_packed_format(*found);
  }
  keys.fail(fmt::format("{} has no such type of {} bits; give one of these as `type`: {}",
                        target.name, bits, join(target.packed_types, target.packed_types.size())));
}

PackingSettings read_packing(const Settings& keys, const PackingSettings& base,
                             const Target& target, bool has_budget) {
  PackingSettings settings = base;
  const auto is_given = [&](const char* key) { return keys[key].present(); };
  if (is_given("type")) {
    refuse_keys(keys, {"bits", "block", "symmetric"}, "`type` says this too; remove one of them");
    settings.format = &read_named_type(keys["type"], target);
  } else if (is_given("bits") || is_given("block") || is_given("symmetric") ||
             (base.format == nullptr && !has_budget)) {
    const int usual_bits = base.format != nullptr ? base.format->scheme.code_bits() : 8;
    settings.format = &read_described_type(keys, target, usual_bits);
  }
  if (is_given("type") || is_given("bits")) settings.is_usual = false;
  refuse_keys(keys, {"clip_weights"},
              fmt::format("for {}, ranges are always searched; remove this", target.name));
  settings.rounding = read_rounding(keys["rounding"], base.rounding);
  if (settings.rounding == RoundingMethod::kAdaRound) {
    keys["rounding"].fail(fmt::format("for {}, write `gptq` or `nearest`", target.name));
  }
  return settings;
}

}  // namespace

PackingOptions read_weight_packing(const Settings& keys, const Target& target, bool has_budget) {
  PackingOptions options{.settings = read_packing(keys, {}, target, has_budget),
                         .exclude = read_mentions(keys["exclude"]),
                         .exclude_after = read_mentions(keys["exclude_after"])};
  options.settings.is_usual = !has_budget;
  for (const Settings& entry : keys["overrides"].items()) {
    options.overrides.push_back(
        {read_match(entry), read_packing(entry, options.settings, target, has_budget)});
  }
  refuse_keys(keys, {"ops", "smooth", "layers_per_round", "adaround_iterations"},
              fmt::format("this does not apply to {}'s types; remove it", target.name));
  if (methods_in(options).contains(RoundingMethod::kGptq)) {
    options.solver.damping = keys["damping"].real();
    options.solver.shrinkage = keys["shrinkage"].real();
  } else {
    const char* reason = "this serves only `rounding: gptq`; remove it";
    refuse_keys(keys, {"damping", "shrinkage"}, reason);
    if (!has_budget) refuse_keys(keys, {"own_text"}, reason);
  }
  return options;
}

PackingOptions read_table_packing(const Settings& keys, const Target& target) {
  refuse_keys(keys, {"method", "scale", "threshold", "tables", "share_tied", "storage"},
              fmt::format("this does not apply to {}'s types; remove it", target.name));
  const bool is_named = sole_key(keys, {"type", "bits"}, "the type") == "type";
  const PackedFormat* format =
      is_named ? &read_named_type(keys["type"], target) : &read_described_type(keys, target, 8);
  return {.settings = {format, RoundingMethod::kNearest},
          .exclude = read_mentions(keys["exclude"]),
          .takes_only_tables = true};
}

}  // namespace wring
