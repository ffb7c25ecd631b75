#include "quant/lower/single_copies.h"

#include <algorithm>

#include "core/graph/edit.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/layout.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"
#include "quant/place/shared_weights.h"

namespace wring {
namespace {

// Below this, the node that reaches a shared constant takes about what a copy does.
constexpr int64_t kFewestSharedBytes = 256;

// The constant that stands in for another.
struct StandIn {
  std::string name;
  bool is_transposed;
  bool is_in_other_graph;
};

// Tables come first, since a lookup should read the file's own rows.
std::vector<std::string> shareable_constants(const Graph& graph, const GraphIndex& index,
                                             const std::set<std::string>& settled) {
  std::vector<std::string> names;
  for_each_graph(graph, [&](const Graph& scope) {
    for (const auto& [name, values] : scope.constants) {
      if (values.byte_count() >= kFewestSharedBytes && !settled.contains(name) &&
          !index.is_output(name)) {
        names.push_back(name);
      }
    }
  });
  std::ranges::stable_partition(names,
                                [&](const std::string& name) { return is_looked_up(name, index); });
  return names;
}

// By the name of each copy.
std::map<std::string, StandIn> find_stand_ins(const Graph& graph,
                                              const std::set<std::string>& settled) {
  const GraphIndex index(graph);
  std::map<Likeness, std::string> firsts;
  std::map<std::string, StandIn> stand_ins;
  for (const std::string& name : shareable_constants(graph, index, settled)) {
    const Tensor& values = *index.constant(name);
    const auto [entry, is_new] = firsts.try_emplace(likeness_of(values), name);
    if (is_new) continue;
    const Tensor& first = *index.constant(entry->second);
    const bool is_equal = have_equal_values(first, values);
    if (is_equal || (values.rank() == 2 && have_equal_values(first, swap_axes(values, 0, 1)))) {
      stand_ins[name] = {entry->second, !is_equal, index.scope(name) != index.scope(entry->second)};
    }
  }
  return stand_ins;
}

}  // namespace

std::set<std::string> find_settled_constants(const Model& model) {
  const GraphIndex index(model.graph);
  std::set<std::string> settled;
  for_each_node(model.graph, [&](const Node& node) {
    if (node.op == "DequantizeLinear") settled.insert(node.inputs.begin(), node.inputs.end());
    if (!is_row_rounding(node)) return;
    const Node* lookup = index.producer(node.inputs[0]);
    settled.insert((lookup != nullptr ? *lookup : node).input(0));
  });
  return settled;
}

void keep_single_copies(Model& model, const std::set<std::string>& settled) {
  const std::map<std::string, StandIn> stand_ins = find_stand_ins(model.graph, settled);
  if (stand_ins.empty()) return;
  NameMaker names(model.graph);
  std::unordered_map<std::string, std::string> equals;
  NamedTensors outermost;
  for_each_graph(model.graph, [&](Graph& graph) {
    Writer writer(graph, names);
    for (const auto& [copy, stand_in] : stand_ins) {
      if (stand_in.is_in_other_graph) outermost.insert(graph.constants.extract(stand_in.name));
      if (graph.constants.erase(copy) == 0) continue;
      if (stand_in.is_transposed) {
        writer.node("Transpose", {stand_in.name}, copy);
      } else {
        equals[copy] = stand_in.name;
      }
    }
    writer.finish();
  });
  model.graph.constants.merge(outermost);
  redirect_inputs(model.graph, equals);
  sort_nodes(model.graph);
  remove_unused(model);
}

}  // namespace wring
