#pragma once

#include <string>
#include <vector>

#include "core/graph/row_rounding.h"
#include "quant/target.h"

namespace wring {

// A table, and the names of the constants of the main graph that stand for it.
struct StoredTable {
  Tensor values;
  TableQuantizer rounding;
  std::string codes;
  std::string scales;      // "" unless each row has its own
  std::string dictionary;  // "" unless it has one
};

bool has_external_tables(const Model& model);

// Stores every rounded table as integers, and writes standard operators that look codes up and
// turn only those into floats; or, where the target demands it, the whole table first. If
// `unfilled` is given, it gets the external tables, whose constants then have a shape and a type
// but hold nothing, for the caller to fill in the written file.
void lower_tables(Model& model, const Target& target, std::vector<StoredTable>* unfilled = nullptr);

}  // namespace wring
