#pragma once

#include <string>
#include <vector>

#include "core/graph/index.h"

// What a language model's layers are for, as far as its graph shows that.
namespace wring {

enum class LayerRole : uint8_t {
  kBody,
  kExpert,  // it runs on only the rows that are routed to it
  kRouter,  // its output chooses among experts
  kHead,    // the last product, with an output for each row of a table of tokens
  kTable,
  kPositions,  // a table that the input's length indexes
};

inline constexpr const char* kWhyRoutersStayFloat = "it is small, and chooses the experts";

struct LanguageLayer {
  const Node* node;
  LayerRole role;
  const Node* sum = nullptr;  // the Add that takes its output into the residual stream, if one does
};

// The main graph's products and Gathers that have constant matrices, in execution order. They point
// into the graph.
std::vector<LanguageLayer> find_language_layers(const Graph& graph, const GraphIndex& index);

}  // namespace wring
