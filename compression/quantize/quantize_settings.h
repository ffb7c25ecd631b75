#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/settings/settings.h"
#include "quant/options.h"
#include "quant/target.h"

namespace wring {

// Reads the keys of post-training quantization. Throws InputError for what `target` cannot take.
QuantizeOptions read_quantize_options(const Settings& keys, const Target& target);

// The keys that a search may change, with values in YAML that read back as `options`.
std::map<std::string, std::string> options_as_keys(const QuantizeOptions& options);

// Reads `layers_per_round` and `damping`.
SolverOptions read_solver_options(const Settings& keys);

// For a step in which no layer has that `rounding`: fails if those keys, or `others`, are given.
void refuse_solver_keys(const Settings& keys, const std::string& rounding,
                        std::vector<std::string> others = {});

}  // namespace wring
