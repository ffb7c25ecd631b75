#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

class GraphIndex;

// How the rows of an embedding table are rounded. Between steps the table stays float, and a node
// in wring's own domain rounds the rows that were looked up, so pruning and training still reach
// it. Only writing turns the table into integers. The node has one input and one output.
struct RowRounding {
  // Just short of the greatest float, which a scale times a code might overshoot.
  static constexpr float kNoThreshold = 3.4e38F;

  int64_t bits = 8;
  float threshold = kNoThreshold;  // magnitudes are clipped to it
  float scale = 0;                 // of the whole table; 0 if each row has its own
  // If not empty, the magnitudes that values take instead of multiples of a scale: ascending from
  // 0.
  std::vector<float> dictionary;
  int64_t row_rank = 1;      // how many of the last axes make up a row
  bool is_external = false;  // whether the codes go beside the model's file

  bool has_row_scales() const { return dictionary.empty() && scale == 0; }
};

inline constexpr const char* kRowRoundingOp = "RoundRows";

bool is_row_rounding(const Node& node);
Node row_rounding_node(const std::string& name, const std::string& input, const std::string& output,
                       const RowRounding& rounding);
RowRounding row_rounding_of(const Node& node);

// Whether an operand of the node is a whole rounded table, as an output projection's may be.
bool reads_rounded_table(const Node& node, const GraphIndex& index);

}  // namespace wring
