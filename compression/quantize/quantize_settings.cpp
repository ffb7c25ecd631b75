#include "compression/quantize/quantize_settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

#include "compression/mentions.h"
#include "compression/quantize/quantize_keys.h"
#include "core/base/text.h"
#include "core/settings/settings_checks.h"
#include "core/settings/settings_enum.h"
#include "quant/layer.h"

namespace wring {
namespace {

// Below this many bits, a weight's few large values are worth clipping to round the rest finer.
constexpr int kFewestBitsWithoutClipping = 7;

// A key that a repair may settle is read only if it is given, so that a filled-in recipe leaves it
// open too.
int read_bits(const Settings& bits, int fallback, const Target& target) {
  if (!bits.present()) return fallback;
  if (!bits.is_number() && bits.text() == kWideBitsName && !bits.choices().empty())
    return kWideWeightBits;
  const auto value = static_cast<int>(bits.integer());
  if (value < target.fewest_bits) {
    bits.fail(fmt::format("{} takes no fewer than {} bits", target.name, target.fewest_bits));
  }
  return value;
}

void refuse_with_dynamic(const Settings& keys, const std::vector<std::string>& names) {
  refuse_keys(keys, names,
              "this does not go with `activations: dynamic`, which calibrates nothing, and "
              "quantizes only the inputs of layers with weights, to 8 bits; remove one of them");
}

// "asymmetric", "symmetric", "dynamic" or "float"; "" if the key is not given.
std::string read_activations(const Settings& value, const Target& target) {
  if (!value.present()) return "";
  std::string kind = value.choice();
  if (kind == "static") kind = target.needs_symmetric_activations ? "symmetric" : "asymmetric";
  if (kind == "dynamic" && !target.has_dynamic_activations) {
    value.fail(fmt::format(
        "{} cannot range activations at inference time; calibrate them, or set `target` to "
        "onnxruntime or onnxruntime-vnni",
        target.name));
  }
  if (target.needs_symmetric_activations && kind == "asymmetric") {
    value.fail(fmt::format(
        "{} takes only symmetric activations, since it has no use for zero points; remove this key",
        target.name));
  }
  return kind;
}

void read_activation_settings(const Settings& keys, const Target& target, LayerSettings& settings) {
  settings.calibrator = keys["calibrator"].choice(settings.calibrator);
  settings.percentile = keys["percentile"].real(settings.percentile);
  if (settings.percentile < 50) {
    keys["percentile"].fail("this is a percentage, from 50 to 100, such as 99.99");
  }
  settings.activation_bits = read_bits(keys["activation_bits"], settings.activation_bits, target);
  const std::string kind = read_activations(keys["activations"], target);
  settings.given.activations |= !kind.empty() || keys["activation_bits"].present() ||
                                settings.calibrator != kMeasuredCalibrator;
  if (!kind.empty()) {
    settings.symmetric = kind == "symmetric";
    settings.ranges = kind == "float"     ? Ranges::kNone
                      : kind == "dynamic" ? Ranges::kDynamic
                                          : Ranges::kCalibrated;
  }
  if (settings.ranges == Ranges::kDynamic && settings.activation_bits != 8) {
    keys["activations"].fail("dynamic ranges have 8 bits; give `activation_bits: 8` beside this");
  }
}

void check_weight_bits(const Settings& keys, const LayerSettings& settings) {
  const bool is_wide = settings.weight_bits == kWideWeightBits;
  if (settings.ranges == Ranges::kNone && !is_wide && settings.weight_bits != 8) {
    keys["activations"].fail(
        "float activations go with `weight_bits` of 8 or int16; for fewer, use `quantize_weights`");
  }
  if (is_wide && settings.ranges != Ranges::kNone) {
    keys["weight_bits"].fail("int16 is only for an override that has `activations: float`");
  }
}

NumberType read_number_type(const Settings& value, const Target& target) {
  const std::string name = read_type_name(value);
  if (name != name_of(NumberType::kInt8) && !target.number_types.contains(name)) {
    std::vector<std::string> known{name_of(NumberType::kInt8)};
    known.insert(known.end(), target.number_types.begin(), target.number_types.end());
    value.fail(
        fmt::format("{} has no type '{}'; {}", target.name, value.text(), suggest(name, known)));
  }
  const auto* const found = std::ranges::find(kNumberTypeNames, name);
  return static_cast<NumberType>(found - kNumberTypeNames.begin());
}

// By value, since a filled-in recipe restates the defaults.
void check_number_type(const Settings& keys, const LayerSettings& settings) {
  if (settings.type == NumberType::kInt8 || settings.ranges == Ranges::kNone) return;
  const auto refuse_if = [&](bool is_set, const char* key) {
    if (!is_set) return;
    keys.fail(fmt::format("this `{}` does not go with `type: {}`; remove one of them", key,
                          name_of(settings.type)));
  };
  refuse_if(settings.ranges == Ranges::kDynamic, "activations");
  refuse_if(settings.activation_bits != 8, "activation_bits");
  refuse_if(settings.calibrator != kMeasuredCalibrator, "calibrator");
  if (!settings.has_small_floats()) return;
  refuse_if(settings.weight_bits != 8, "weight_bits");
  refuse_if(settings.clip_weights, "clip_weights");
  refuse_if(settings.rounding == RoundingMethod::kAdaRound ||
                (settings.rounding == RoundingMethod::kGptq && settings.type == NumberType::kNvfp4),
            "rounding");
}

// An override inherits nothing that its type cannot take.
LayerSettings with_type(LayerSettings settings, NumberType type) {
  settings.type = type;
  if (type == NumberType::kInt8) return settings;
  const LayerSettings usual;
  settings.calibrator = usual.calibrator;
  settings.activation_bits = usual.activation_bits;
  if (!settings.has_small_floats()) return settings;
  settings.weight_bits = usual.weight_bits;
  settings.clip_weights = usual.clip_weights;
  if (type == NumberType::kNvfp4 || settings.rounding == RoundingMethod::kAdaRound)
    settings.rounding = usual.rounding;
  return settings;
}

LayerSettings read_layer_settings(const Settings& keys, LayerSettings base, bool dynamic,
                                  const Target& target) {
  if (keys["type"].present()) base = with_type(base, read_number_type(keys["type"], target));
  LayerSettings settings = base;
  settings.weight_bits = read_bits(keys["weight_bits"], base.weight_bits, target);
  settings.per_channel = keys["per_channel"].flag(base.per_channel);
  settings.clip_weights = keys["clip_weights"].flag(
      settings.weight_bits == base.weight_bits ? base.clip_weights
                                               : settings.weight_bits < kFewestBitsWithoutClipping);
  settings.given.weight_bits |= keys["weight_bits"].present();
  if (keys["rounding"].present()) {
    settings.rounding = read_rounding(keys["rounding"], base.rounding);
    settings.given.rounding = true;
  }
  if (dynamic) {
    if (settings.rounding != RoundingMethod::kNearest) refuse_with_dynamic(keys, {"rounding"});
    refuse_with_dynamic(keys, {"calibrator", "percentile", "activation_bits"});
    if (read_activations(keys["activations"], target) == "float") settings.ranges = Ranges::kNone;
  } else {
    read_activation_settings(keys, target, settings);
  }
  check_weight_bits(keys, settings);
  check_number_type(keys, settings);
  return settings;
}

std::vector<std::string> read_ops(const Settings& list, bool dynamic, const Target& target) {
  std::vector<std::string> known = layer_ops();
  if (!dynamic) known.insert(known.end(), target.integer_ops.begin(), target.integer_ops.end());
  for (const Settings& item : list.items()) item.choice_among(known);
  return list.texts();
}

// A scale or a list of them, {scale, zero_point}, or {min, max}.
GivenScale read_given_scale(const std::string& tensor, const Settings& value) {
  GivenScale given{.tensor = {tensor, value.where()}};
  if (value.is_mapping() && (value["min"].present() || value["max"].present())) {
    const double low = value["min"].real();
    given.range = {low, value["max"].real_within(low, kLargestGivenValue)};
    return given;
  }
  for (const Settings& item : (value.is_mapping() ? value["scale"] : value).items()) {
    given.scales.push_back(static_cast<float>(item.real()));
  }
  if (given.scales.empty()) value.fail("give a scale, {scale, zero_point} or {min, max}");
  if (value.is_mapping() && value["zero_point"].present()) {
    given.zero_point = value["zero_point"].integer();
  }
  return given;
}

// A list of groups, or one group by itself.
std::vector<std::vector<Mention>> read_ties(const Settings& list) {
  std::vector<Settings> groups = list.items();
  if (!groups.empty() && std::ranges::none_of(groups, &Settings::is_list)) groups = {list};
  std::vector<std::vector<Mention>> ties;
  for (const Settings& group : groups) {
    ties.push_back(read_mentions(group));
    if (ties.back().size() < 2) group.fail("a tie needs at least two tensors");
  }
  return ties;
}

Equalization read_equalization(const Settings& value, bool dynamic) {
  if (!value.present() || value.is_flag()) {
    return value.flag() ? Equalization::kExact : Equalization::kNone;
  }
  if (value.text() != "calibrated") {
    value.fail(fmt::format("expected true, false or calibrated, with no quotes, but got '{}'",
                           value.text()));
  }
  if (dynamic) value.fail("`activations: dynamic` calibrates nothing; use `equalize: true`");
  return Equalization::kCalibrated;
}

using Keys = std::map<std::string, std::string>;

std::string as_list(const std::vector<Mention>& patterns) {
  std::vector<std::string> quoted;
  quoted.reserve(patterns.size());
  for (const Mention& pattern : patterns) quoted.push_back(fmt::format("{:?}", pattern.text));
  return fmt::format("[{}]", fmt::join(quoted, ", "));
}

// The reverse of read_layer_settings.
Keys layer_keys(const LayerSettings& settings, bool dynamic) {
  Keys keys{{"weight_bits", settings.weight_bits == kWideWeightBits
                                ? kWideBitsName
                                : fmt::to_string(settings.weight_bits)},
            {"per_channel", fmt::to_string(settings.per_channel)},
            {"clip_weights", fmt::to_string(settings.clip_weights)},
            {"rounding", rounding_names()[static_cast<size_t>(settings.rounding)]}};
  if (dynamic && settings.ranges == Ranges::kNone) keys["activations"] = "float";
  if (dynamic) return keys;
  const char* calibrated = settings.symmetric ? "symmetric" : "asymmetric";
  const char* otherwise = settings.ranges == Ranges::kDynamic ? "dynamic" : "float";
  keys.insert({{"calibrator", settings.calibrator},
               {"percentile", fmt::to_string(settings.percentile)},
               {"activation_bits", fmt::to_string(settings.activation_bits)},
               {"activations", settings.ranges == Ranges::kCalibrated ? calibrated : otherwise}});
  return keys;
}

std::string as_mapping(const Override& entry, bool dynamic) {
  std::string text = "{match: " + as_list(entry.patterns);
  for (const auto& [key, value] : layer_keys(entry.settings, dynamic)) {
    text += fmt::format(", {}: {}", key, value);
  }
  return text + "}";
}

}  // namespace

std::string read_type_name(const Settings& value) {
  std::string name = value.text();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return name;
}

RoundingMethod read_rounding(const Settings& value, RoundingMethod fallback) {
  return read_enum<RoundingMethod>(value, fallback);
}

SmoothingOptions read_smoothing(const Settings& value) {
  SmoothingOptions options{Smoothing::kProducts};
  if (value.is_number()) {
    options.scope = Smoothing::kLayers;
    options.alpha = value.real();
    if (options.alpha == 0) {
      value.fail(
          "an alpha of 0 would burden the activations and not ease them; write `false` to turn "
          "smoothing off, or an alpha such as 0.5");
    }
  } else if (value.is_flag()) {
    options.scope = value.flag() ? Smoothing::kLayers : Smoothing::kNone;
  } else if (value.is_mapping() || value.is_list() || value.text() != "products") {
    value.fail("write true, false, products, or an alpha from 0 to 1, with no quotes");
  }
  return options;
}

SolverOptions read_solver_options(const Settings& keys, const std::set<RoundingMethod>& methods) {
  SolverOptions options;
  if (methods == std::set{RoundingMethod::kNearest}) {
    refuse_keys(keys, {"layers_per_round", "damping"},
                "this serves only `rounding: gptq` or `adaround`; add one, or remove this");
  } else {
    options.layers_per_round = keys["layers_per_round"].integer();
    options.damping = keys["damping"].real();
  }
  if (methods.contains(RoundingMethod::kAdaRound)) {
    options.adaround_iterations = keys["adaround_iterations"].integer();
  } else {
    refuse_keys(keys, {"adaround_iterations"},
                "this serves only `rounding: adaround`; add that, or remove this");
  }
  return options;
}

QuantizeOptions read_quantize_options(const Settings& keys, const Target& target) {
  QuantizeOptions options;
  const std::string kind = read_activations(keys["activations"], target);
  if (kind == "float") {
    keys["activations"].fail(
        "only an override can have float activations; for a whole model, use `quantize_weights`");
  }
  refuse_keys(keys, {"kv_cache", "own_text", "shrinkage"}, kOnlyForServers);
  options.dynamic = kind == "dynamic";
  const LayerSettings usual{.symmetric = target.needs_symmetric_activations,
                            .ranges = options.dynamic ? Ranges::kDynamic : Ranges::kCalibrated};
  options.settings = read_layer_settings(keys, usual, options.dynamic, target);
  // For a whole step, 8 bits only restate the default, which the filled-in recipe shows.
  options.settings.given.weight_bits = keys["weight_bits"].integer() != usual.weight_bits;
  options.ops = read_ops(keys["ops"], options.dynamic, target);
  if (options.dynamic) {
    refuse_with_dynamic(keys, {"bias_correction", "full", "attention", "tie", "smooth"});
    options.smooth = {};
  } else {
    options.bias_correction = keys["bias_correction"].flag();
    if (keys["smooth"].present()) {
      options.smooth = read_smoothing(keys["smooth"]);
      options.smooth.is_given = true;
    } else if (options.settings.type != NumberType::kInt8) {
      options.smooth = {.is_given = true};  // its small channels are rounded finely enough
    }
    options.full = keys["full"].flag();
    options.attention = keys["attention"].flag();
    options.ties = read_ties(keys["tie"]);
  }
  options.equalize = read_equalization(keys["equalize"], options.dynamic);
  options.exclude = read_mentions(keys["exclude"]);
  options.exclude_after = read_mentions(keys["exclude_after"]);
  for (const Settings& entry : keys["overrides"].items()) {
    const std::vector<Mention> patterns = read_match(entry);
    if (options.dynamic && read_activations(entry["activations"], target) != "float") {
      refuse_with_dynamic(entry, {"activations"});
    }
    options.overrides.push_back(
        {patterns, read_layer_settings(entry, options.settings, options.dynamic, target)});
  }
  options.solver = read_solver_options(keys, methods_in(options));
  for (const std::string& tensor : keys["scales"].keys()) {
    options.scales.push_back(read_given_scale(tensor, keys["scales"][tensor]));
  }
  return options;
}

void refuse_other_types(const Settings& value, const QuantizeOptions& options) {
  NumberType type = options.settings.type;
  for (const Override& entry : options.overrides) type = std::max(type, entry.settings.type);
  if (type == NumberType::kInt8) return;
  value.fail(
      fmt::format("this chooses among 8-bit integers and floats, and does not go with `type: {}`; "
                  "remove one of them",
                  name_of(type)));
}

Keys options_as_keys(const QuantizeOptions& options) {
  Keys keys = layer_keys(options.settings, options.dynamic);
  std::vector<std::string> overrides;
  overrides.reserve(options.overrides.size());
  for (const Override& entry : options.overrides)
    overrides.push_back(as_mapping(entry, options.dynamic));
  keys["overrides"] = fmt::format("[{}]", fmt::join(overrides, ", "));
  keys["exclude"] = as_list(options.exclude);
  keys["equalize"] = options.equalize == Equalization::kCalibrated
                         ? "calibrated"
                         : fmt::to_string(options.equalize == Equalization::kExact);
  if (options.dynamic) return keys;
  keys["bias_correction"] = fmt::to_string(options.bias_correction);
  if (options.smooth.scope == Smoothing::kLayers && !options.smooth.alpha) keys["smooth"] = "true";
  return keys;
}

}  // namespace wring
