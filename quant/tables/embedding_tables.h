#pragma once

#include <string>
#include <vector>

#include "core/graph/row_rounding.h"

// Finds embedding tables, and makes their readers see them rounded.
namespace wring {

// An operand of a MatMul or Gemm that has a table's values, as the same constant or as a copy.
struct TiedProjection {
  std::string node;
  size_t input;
  bool is_transposed;
};

// A constant that Gather reads.
struct EmbeddingTable {
  std::string name;
  Tensor values;
  std::vector<std::string> lookups;  // the Gather nodes
  std::vector<std::string> aliases;  // its name, and those of its lookups and of what they read
  std::vector<TiedProjection> projections;
  std::string obstacle;  // why it cannot be quantized, or ""
};

// In the order of their first lookup. Small integer constants, such as shapes, are not tables.
std::vector<EmbeddingTable> find_tables(const Model& model);

struct RoundedTable {
  EmbeddingTable table;
  TableQuantizer rounding;
};

// Rounds what each table's lookups give, and has its projections read the rounded table in place of
// their own weights and quantizers.
void round_tables(Model& model, const std::vector<RoundedTable>& tables);

}  // namespace wring
