#pragma once

#include <optional>

#include "compression/language/own_text.h"
#include "compression/language/serving/serving.h"
#include "compression/language/sizes/size_budget.h"
#include "core/settings/settings.h"
#include "quant/pack/packing_plan.h"

// The keys of the steps that pack weights. These throw InputError for what `target` cannot take.

namespace wring {

struct PackingRequest {
  PackingOptions options;  // with a budget, the types that no override gives are left open
  OwnTextAmount own_text;
  std::optional<SizeBudget> budget;
  ServingOptions serving;
  std::string where;
};

PackingRequest read_weight_packing(const Settings& keys, const Target& target);
PackingRequest read_table_packing(const Settings& keys, const Target& target);
PackingRequest read_activation_packing(const Settings& keys, const Target& target);

// Whether `quantize_weights` has a budget or a type that only packing serves.
bool asks_for_packing(const Settings& keys, const Target& target);

}  // namespace wring
