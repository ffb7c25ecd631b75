#pragma once

#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "core/graph/index.h"

namespace wring {

// Whether it is one of the nodes that exporters put between a constant and its layer.
bool only_rearranges(const Node& node);

// Makes the nodes that reach one constant through equal runs of those read one tensor, so that
// folding the runs leaves no copies of a shared weight.
void merge_shared_weights(Model& model);

// Equal for constants that are equal or each other's transpose, and seldom for others. It comes
// from a few elements, so it takes no time. `values` must have some.
using Likeness = std::tuple<DType, Shape, std::vector<uint64_t>>;
Likeness likeness_of(const Tensor& values);

// Whether their types, shapes and elements are.
bool have_equal_values(const Tensor& a, const Tensor& b);

// The weights of layers that seem to be copies of a table, or of another graph's weights. The file
// holds such copies once, unless one of them is rescaled or solved.
std::set<std::string> find_tied_weights(const Graph& graph, const GraphIndex& index);

}  // namespace wring
