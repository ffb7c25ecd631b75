#pragma once

#include <vector>

#include "core/settings/key_table.h"

// The keys of the steps that train.
namespace wring {

inline constexpr int64_t kDistillationSteps = 500;

std::vector<KeyTable> train_keys();  // which every step that trains has
std::vector<KeyTable> distill_keys();

}  // namespace wring
