#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/settings/settings.h"
#include "quant/options.h"
#include "quant/target.h"

namespace wring {

// Reads the keys of post-training quantization. Throws InputError for what `target` cannot take.
QuantizeOptions read_quantize_options(const Settings& keys, const Target& target);

// Fails at `value` unless every layer's type is int8.
void refuse_other_types(const Settings& value, const QuantizeOptions& options);

// The keys that a search may change, with values in YAML that read back as `options`.
std::map<std::string, std::string> options_as_keys(const QuantizeOptions& options);

// The keys that both steps which quantize layers have.
std::string read_type_name(const Settings& value);  // in lower case
RoundingMethod read_rounding(const Settings& value, RoundingMethod fallback);
SmoothingOptions read_smoothing(const Settings& value);  // by default, of products
// For layers that are rounded in these ways. Fails for a key that serves none of them.
SolverOptions read_solver_options(const Settings& keys, const std::set<RoundingMethod>& methods);

// Those that a step's settings and overrides name.
std::set<RoundingMethod> methods_in(const auto& options) {
  std::set<RoundingMethod> methods{options.settings.rounding};
  for (const auto& entry : options.overrides) methods.insert(entry.settings.rounding);
  return methods;
}

}  // namespace wring
