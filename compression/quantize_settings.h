#pragma once

#include <vector>

#include "compression/settings.h"
#include "quant/options.h"
#include "quant/target.h"

namespace wring {

// Reads the keys of post-training quantization. Throws InputError for what `target` cannot take.
QuantizeOptions read_quantize_options(const Settings& keys, const Target& target);

// One name or pattern, or a list of them.
std::vector<Mention> read_mentions(const Settings& list);

}  // namespace wring
