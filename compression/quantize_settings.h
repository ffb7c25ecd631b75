#pragma once

#include <map>
#include <string>
#include <vector>

#include "compression/settings.h"
#include "quant/options.h"
#include "quant/target.h"

namespace wring {

// Reads the keys of post-training quantization. Throws InputError for what `target` cannot take.
QuantizeOptions read_quantize_options(const Settings& keys, const Target& target);

// The keys that a search may change, with values in YAML that read back as `options`.
std::map<std::string, std::string> options_as_keys(const QuantizeOptions& options);

// One name or pattern, or a list of them.
std::vector<Mention> read_mentions(const Settings& list);

}  // namespace wring
