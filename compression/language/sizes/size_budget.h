#pragma once

#include <optional>
#include <string>

#include "core/graph/graph.h"
#include "core/settings/settings.h"

// What `quantize_weights` may be given in place of a type.
namespace wring {

struct SizeBudget {
  enum class Kind : uint8_t { kBytes, kAverageBits, kDrop };

  Kind kind;
  double amount;
  std::string key;
  std::string where;

  // Of the whole file, unless it is a drop.
  int64_t bytes_for(const Model& model) const;
  // The least amount that allows a file of so many bytes, as a recipe would have it.
  std::string amount_for(int64_t bytes, const Model& model) const;
};

bool has_size_budget(const Settings& keys);

// Absent if the keys give none. Throws InputError.
std::optional<SizeBudget> read_size_budget(const Settings& keys);

}  // namespace wring
