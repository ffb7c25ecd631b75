#pragma once

#include <string>

#include "core/graph/graph.h"
#include "core/graph/number_format.h"

namespace wring {

class GraphIndex;

// A number format, laid over the rows of an embedding table. Between steps the table stays float,
// and a node in wring's own domain rounds the rows that were looked up, so pruning and training
// still reach it. Only writing turns the table into codes. The node has one input and one output.
struct TableQuantizer {
  NumberFormat format;       // balanced or logarithmic
  float scale = 0;           // of the whole table, if the format has one
  int64_t row_rank = 1;      // how many of the last axes make up a row
  bool is_external = false;  // whether the codes go beside the model's file

  bool has_row_scales() const { return !format.is_per_tensor(); }
  bool has_codebook() const { return !format.codebook.empty(); }

  // For float32 `rows`. A row's grid depends on no other row.
  Grids grids(const Tensor& rows) const;
};

NumberFormat table_format(int64_t bits);

inline constexpr const char* kRowRoundingOp = "RoundRows";

bool is_row_rounding(const Node& node);
Node row_rounding_node(const std::string& name, const std::string& input, const std::string& output,
                       const TableQuantizer& rounding);
TableQuantizer row_rounding_of(const Node& node);

// Whether an operand of the node is a whole rounded table, as an output projection's may be.
bool reads_rounded_table(const Node& node, const GraphIndex& index);

}  // namespace wring
