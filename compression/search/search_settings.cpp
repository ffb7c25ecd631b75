#include "compression/search/search_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "compression/quantize/quantize_settings.h"
#include "core/settings/settings_checks.h"
#include "core/settings/settings_document.h"
#include "core/settings/settings_enum.h"

namespace wring {
namespace {

using enum Measure;

SearchOptions read_controller(const Settings& keys) {
  SearchOptions options;
  options.controller = read_enum<ControllerKind>(keys["controller"]);
  options.trials = keys["trials"].integer();
  options.round = keys["round"].integer();
  const auto read_own = [&](const char* key, ControllerKind owner, double& value) {
    if (options.controller == owner) {
      value = keys[key].real();
    } else if (keys[key].present()) {
      keys[key].fail(fmt::format("this applies only with `controller: {}`",
                                 controller_names()[static_cast<size_t>(owner)]));
    }
  };
  read_own("temperature", ControllerKind::kAnnealing, options.temperature);
  read_own("learning_rate", ControllerKind::kLstm, options.learning_rate);
  return options;
}

std::vector<Limit> read_limits(const Settings& keys) {
  std::vector<Limit> limits;
  for (const Measure measure : {kMultiplyAdds, kParameters, kSize, kAverageBits}) {
    const Settings value = keys[measure_keys()[static_cast<size_t>(measure)]];
    if (!value.present()) continue;
    const double most = measure == kAverageBits ? value.real() : read_share(value);
    limits.push_back({measure, most, value.where()});
  }
  if (!limits.empty()) return limits;
  return {{kMultiplyAdds, keys["keep_macs"].real(kDefaultKeep), keys["keep_macs"].where()}};
}

std::vector<int> read_weight_bits(const Settings& list, bool is_nominal, const Target& target) {
  if (target.fewest_bits == 8) {
    list.fail(
        fmt::format("{} takes only 8 bits, so there are none to choose; limit `keep_macs` or "
                    "`keep_params`, or set another `target`",
                    target.name));
  }
  std::set<int> bits;
  for (const Settings& item : list.items()) {
    bits.insert(static_cast<int>(item.integer_within(target.fewest_bits, 8)));
  }
  std::vector<std::string> defaults;
  for (int width = std::max(4, target.fewest_bits); width <= 8; ++width) {
    if (!is_nominal && width != 4 && width != 8) continue;  // the others are stored as 8
    defaults.push_back(std::to_string(width));
    if (!list.present()) bits.insert(width);
  }
  if (!list.present()) list.fill_in(defaults);
  if (bits.size() < 2) list.fail("give at least two widths to choose from, such as [4, 8]");
  return {bits.begin(), bits.end()};
}

QuantizeOptions read_quantize_method(const Settings& keys, const Target& target) {
  refuse_keys(keys,
              {"repair", "max_drop", "max_float", "remedies", "sensitivity", "sensitivity_samples"},
              "this serves only a `quantize` step of its own; remove it");
  QuantizeOptions options = read_quantize_options(keys, target);
  refuse_other_types(keys, options);
  // Only the layers of an override would inherit it. A filled-in recipe has the default.
  if (options.overrides.empty() && options.settings.weight_bits != LayerSettings().weight_bits) {
    keys["weight_bits"].fail(
        "the search chooses each layer's bits; list the widths in `weight_bits`, a level up");
  }
  return options;
}

}  // namespace

std::vector<std::string> measure_keys() {
  return {"keep_macs", "keep_params", "keep_size", "average_bits"};
}

SearchSettings read_search_settings(const Settings& keys, const Target& target) {
  SearchSettings settings{.search = read_controller(keys),
                          .by_metric = keys["objective"].choice() == "metric",
                          .limits = read_limits(keys),
                          .where = keys.where()};
  const auto limits = [&](Measure measure) {
    return std::ranges::count(settings.limits, measure, &Limit::measure) > 0;
  };
  const Settings prune = keys["prune"];
  const Settings quantize = keys["quantize"];
  const Settings bits = keys["weight_bits"];
  if (limits(kSize) || limits(kAverageBits)) {
    settings.quantize = read_quantize_method(quantize, target);
    settings.quantize_keys = SettingsDocument::filled_in(quantize);
    settings.weight_bits = read_weight_bits(bits, limits(kAverageBits), target);
  } else if (quantize.present() || bits.present()) {
    (bits.present() ? bits : quantize)
        .fail(
            "nothing limits the bits; add `keep_size` or `average_bits`, or make `quantize` a "
            "step of its own");
  }
  if (prune.present() && !limits(kMultiplyAdds) && !limits(kParameters) && !limits(kSize)) {
    prune.fail("nothing limits the channels; add `keep_macs`, `keep_params` or `keep_size`");
  }
  if (prune.present() || limits(kMultiplyAdds) || limits(kParameters)) {
    refuse_keys(prune, {"keep_macs", "keep_params", "max_ratio"},
                "this is a key of the search itself; move it up a level");
    refuse_keys(prune, {"ratio", "allocation", "sensitivity", "mode", "masks"},
                "a search cuts channels, and chooses how many itself; remove this");
    settings.prune = read_prune_method(prune);
    settings.prune_keys = SettingsDocument::filled_in(prune);
    settings.prune->max_ratio = read_share(keys["max_ratio"]);
  } else if (keys["max_ratio"].present()) {
    keys["max_ratio"].fail("this search prunes nothing; add `keep_macs`, or `prune: {}`");
  }
  return settings;
}

}  // namespace wring
