#pragma once

#include "core/settings/settings.h"
#include "quant/pack/packing_plan.h"

// The keys of the steps that pack weights. These throw InputError for what `target` cannot take.
namespace wring {

// With a budget, the types that no override gives are left open.
PackingOptions read_weight_packing(const Settings& keys, const Target& target, bool has_budget);
PackingOptions read_table_packing(const Settings& keys, const Target& target);

}  // namespace wring
