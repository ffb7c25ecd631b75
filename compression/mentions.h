#pragma once

#include <vector>

#include "core/graph/selection.h"
#include "core/settings/key_table.h"
#include "core/settings/settings.h"

// The keys by which any step names layers and tensors.
namespace wring {

Key mentions_key(std::string name, std::string meaning, Fallback fallback = {});

// `overrides`, whose entries have `match` and the keys of `table`.
Key overrides_key(KeyTable table, std::string meaning);

// One name or pattern, or a list of them.
std::vector<Mention> read_mentions(const Settings& list);

// The patterns of one entry of `overrides`, which must have some.
std::vector<Mention> read_match(const Settings& entry);

}  // namespace wring
