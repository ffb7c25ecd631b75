#include "compression/language/packing_settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "compression/mentions.h"
#include "compression/quantize/quantize_keys.h"
#include "compression/quantize/quantize_settings.h"
#include "core/base/error.h"
#include "core/base/text.h"
#include "core/settings/settings_checks.h"

namespace wring {
namespace {

constexpr const char* kOnlyForGptq = "this serves only `rounding: gptq`; remove it";

std::string not_for_types_of(const Target& target) {
  return fmt::format("this does not apply to {}'s types; remove it", target.name);
}

const PackedFormat& read_named_type(const Settings& value, const Target& target) {
  const std::string name = read_type_name(value);
  if (std::ranges::count(target.packing.types, name) > 0) return find_packed_format(name);
  // llama-quantize's names for its mixes of types.
  if (const std::string stem = name.substr(0, name.rfind('_'));
      std::ranges::count(target.packing.types, stem) > 0 && stem.starts_with('q')) {
    value.fail(fmt::format("{} is a mix of types, and not one; write {}", value.text(), stem));
  }
  value.fail(fmt::format("{} has no packed type '{}'; {}", target.name, value.text(),
                         suggest(name, target.packing.types)));
}

// The best that has what the keys ask.
const PackedFormat& read_described_type(const Settings& keys, const Target& target,
                                        int usual_bits) {
  const int64_t bits = keys["bits"].integer(usual_bits);
  const auto suits = [&](const std::string& name) {
    const BlockScheme& scheme = find_packed_format(name).scheme;
    return scheme.code_bits() == bits && !is_small_float(scheme.element.value_or(DType::kInt8)) &&
           (!keys["block"].present() || keys["block"].integer() == scheme.columns_of_scale()) &&
           (!keys["symmetric"].present() || keys["symmetric"].flag() != scheme.has_offsets());
  };
  for (const auto* names : {&target.packing.best, &target.packing.types}) {
    const auto found = std::ranges::find_if(*names, suits);
    if (found != names->end()) return find_packed_format(*found);
  }
  keys.fail(fmt::format("{} has no such type of {} bits; give one of these as `type`: {}",
                        target.name, bits,
                        join(target.packing.types, target.packing.types.size())));
}

RoundingMethod read_packed_rounding(const Settings& keys, const PackingSettings& base,
                                    const Target& target) {
  refuse_keys(keys, {"clip_weights"},
              fmt::format("for {}, ranges are always searched; remove this", target.name));
  const RoundingMethod rounding = read_rounding(keys["rounding"], base.rounding);
  if (rounding != RoundingMethod::kAdaRound) return rounding;
  keys["rounding"].fail(fmt::format("for {}, write `gptq` or `nearest`", target.name));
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
  settings.rounding = read_packed_rounding(keys, base, target);
  return settings;
}

PackingSettings read_rounded_layer(const Settings& keys, const PackingSettings& base,
                                   const Target& target) {
  refuse_keys(
      keys, {"calibrator", "percentile", "weight_bits", "activation_bits", "per_channel"},
      fmt::format("for {}, `type` and `activations` say how a layer is quantized; remove this",
                  target.name));
  PackingSettings settings = base;
  if (keys["type"].present()) settings.format = &read_named_type(keys["type"], target);
  settings.rounding = read_packed_rounding(keys, base, target);
  const Settings kind = keys["activations"];
  if (kind.present()) {
    const std::string word = kind.choice();
    if (word == "asymmetric")
      kind.fail(fmt::format("for {}, write `dynamic` or `static`", target.name));
    settings.activations = word == "dynamic" ? Ranges::kDynamic
                           : word == "float" ? Ranges::kNone
                                             : Ranges::kCalibrated;
  }
  if (settings.activations == Ranges::kNone ||
      rounding_beside(*settings.format, settings.activations)) {
    return settings;
  }
  if (rounding_beside(*settings.format, Ranges::kDynamic)) {
    keys.fail(
        fmt::format("{} has no static form; write `activations: dynamic`", settings.format->name));
  }
  keys["type"].fail(
      "with activations, choose from int8, fp8, fp8_tensor, fp8_block, nvfp4 and mxfp4; for "
      "weights "
      "alone, use `quantize_weights`");
}

// What both steps that pack layers have. `read_layer` reads one layer's keys over those of a base.
PackingRequest read_request(const Settings& keys, const PackingSettings& usual,
                            const Target& target, const auto& read_layer) {
  PackingOptions options{.settings = usual,
                         .exclude = read_mentions(keys["exclude"]),
                         .exclude_after = read_mentions(keys["exclude_after"])};
  for (const Settings& entry : keys["overrides"].items()) {
    options.overrides.push_back({read_match(entry), read_layer(entry, usual)});
  }
  refuse_keys(keys, {"ops", "layers_per_round", "adaround_iterations"}, not_for_types_of(target));
  if (methods_in(options).contains(RoundingMethod::kGptq)) {
    options.solver.damping = keys["damping"].real();
    options.solver.shrinkage = keys["shrinkage"].real();
  } else {
    refuse_keys(keys, {"damping", "shrinkage"}, kOnlyForGptq);
  }
  if (!target.packing.rounds_activations) refuse_keys(keys, {"kv_cache"}, kOnlyForServers);
  const bool rounds_cache = keys["kv_cache"].present() && keys["kv_cache"].choice() == "fp8";
  return {.options = std::move(options),
          .own_text = OwnTextAmount::read(keys["own_text"]),
          .serving = {.rounds_cache = rounds_cache},
          .where = keys.where()};
}

}  // namespace

PackingRequest read_weight_packing(const Settings& keys, const Target& target) {
  const std::optional<SizeBudget> budget = read_size_budget(keys);
  const auto read_layer = [&](const Settings& own, const PackingSettings& base) {
    return read_packing(own, base, target, budget.has_value());
  };
  PackingSettings usual = read_layer(keys, {});
  usual.is_usual = !budget;
  PackingRequest request = read_request(keys, usual, target, read_layer);
  request.budget = budget;
  refuse_keys(keys, {"smooth"}, not_for_types_of(target));
  if (!budget && !request.serving.rounds_cache &&
      !methods_in(request.options).contains(RoundingMethod::kGptq)) {
    refuse_keys(keys, {"own_text"}, kOnlyForGptq);
  }
  return request;
}

PackingRequest read_table_packing(const Settings& keys, const Target& target) {
  if (!target.packing.takes_tables) {
    keys.fail(fmt::format("{} keeps the table in floats; remove this step, or set `format: gguf`",
                          target.name));
  }
  refuse_keys(keys, {"method", "scale", "threshold", "tables", "share_tied", "storage"},
              not_for_types_of(target));
  const bool is_named = sole_key(keys, {"type", "bits"}, "the type") == "type";
  const PackedFormat* format =
      is_named ? &read_named_type(keys["type"], target) : &read_described_type(keys, target, 8);
  return {.options = {.settings = {format, RoundingMethod::kNearest},
                      .exclude = read_mentions(keys["exclude"]),
                      .takes_only_tables = true},
          .where = keys.where()};
}

PackingRequest read_activation_packing(const Settings& keys, const Target& target) {
  if (!target.packing.rounds_activations) {
    keys.fail(fmt::format(
        "{} rounds activations by itself, and takes no grids for them; use `quantize_weights`, or "
        "set `format: onnx` and `target: onnxruntime`",
        target.name));
  }
  const auto read_layer = [&](const Settings& own, const PackingSettings& base) {
    return read_rounded_layer(own, base, target);
  };
  const PackingSettings usual =
      read_layer(keys, {.format = &find_packed_format("int8"), .activations = Ranges::kDynamic});
  if (usual.activations == Ranges::kNone) {
    keys["activations"].fail(
        "only an override can have float activations; for a whole model, use `quantize_weights`");
  }
  PackingRequest request = read_request(keys, usual, target, read_layer);
  refuse_keys(keys,
              {"full", "attention", "scales", "tie", "bias_correction", "equalize", "repair",
               "max_drop", "remedies", "max_float", "sensitivity", "sensitivity_samples"},
              not_for_types_of(target));
  request.serving.smooth = keys["smooth"].present() ? read_smoothing(keys["smooth"])
                                                    : SmoothingOptions{Smoothing::kProducts};
  return request;
}

bool asks_for_packing(const Settings& keys, const Target& target) {
  const auto names_packed_type = [&](const Settings& own) {
    return own["type"].present() &&
           std::ranges::count(target.packing.types, read_type_name(own["type"])) > 0;
  };
  return !target.packing.types.empty() &&
         (has_size_budget(keys) || names_packed_type(keys) ||
          std::ranges::any_of(keys["overrides"].items(), names_packed_type));
}

}  // namespace wring
