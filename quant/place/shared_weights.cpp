#include "quant/place/shared_weights.h"

#include <tuple>

#include "core/graph/edit.h"
#include "core/graph/index.h"

namespace wring {

bool only_rearranges(const Node& node) {
  return node.domain.empty() &&
         (node.op == "Identity" || node.op == "Transpose" || node.op == "Cast");
}

void merge_shared_weights(Model& model) {
  const GraphIndex index(model.graph);
  using Making = std::tuple<const Graph*, std::string, std::string, Shape, int64_t>;
  std::map<Making, std::string> first_made;
  std::unordered_map<std::string, std::string> standing_for;  // of each tensor on such a run
  for_each_node(model.graph, [&](const Node& node) {
    if (!only_rearranges(node)) return;
    const auto earlier = standing_for.find(node.input(0));
    if (earlier == standing_for.end() && index.constant(node.input(0)) == nullptr) return;
    std::string same = earlier == standing_for.end() ? node.input(0) : earlier->second;
    const std::string& output = node.outputs[0];
    if (node.op != "Identity") {
      const Making making{index.scope(output), same, node.op, node.integers("perm"),
                          node.integer("to", 0)};
      same = first_made.try_emplace(making, output).first->second;
    }
    standing_for[output] = same;
  });
  std::erase_if(standing_for, [](const auto& entry) { return entry.first == entry.second; });
  if (standing_for.empty()) return;
  redirect_inputs(model.graph, standing_for);
  remove_unused(model);
}

}  // namespace wring
