#pragma once

#include "core/graph/packed/block_scheme.h"

namespace wring {

// What round_strip() does, for a scheme with a codebook and multiples. It rounds a group with each
// multiple, and keeps the one of least error. It works on the host, and moves the strip there.
void round_strip_to_codebook(const GridRules& rules, const BlockScheme& scheme, Strip& strip);

}  // namespace wring
