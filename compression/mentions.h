#pragma once

#include <vector>

#include "core/graph/selection.h"
#include "core/settings/settings.h"

// The keys by which any step names layers and tensors.
namespace wring {

// One name or pattern, or a list of them.
std::vector<Mention> read_mentions(const Settings& list);

// The patterns of one entry of `overrides`, which must have some.
std::vector<Mention> read_match(const Settings& entry);

}  // namespace wring
