#include "core/runtime/late_weights.h"

#include <algorithm>
#include <ranges>

#include "core/graph/edit.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/quantizer.h"
#include "core/runtime/registry.h"
#include "core/tensor/storage.h"

namespace wring {
namespace {

constexpr size_t kLeastLargeWeightBytes = size_t{64} << 10U;

// By name. A convolution's are left out: fusions fold other constants into its weights, which would
// otherwise round differently.
NameSet find_decoders(const Graph& graph) {
  NameSet of_convolutions;
  NameSet decoders;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (node.op == "Conv") {
      of_convolutions.insert(node.input(1));
    } else if (!node.outputs.empty() && of_convolutions.contains(node.outputs.front())) {
      of_convolutions.insert(node.input(0));
    } else if (node.op == "DequantizeLinear" || node.op == "Cast" || is_quantizer(node) ||
               is_unpacking(node)) {
      decoders.insert(node.name);
    }
  }
  return decoders;
}

}  // namespace

bool is_large_weight(const Tensor& constant) {
  return constant.defined() && constant.storage()->bytes() >= kLeastLargeWeightBytes;
}

NameSet evaluate_all_but_weights(Model& model, FoldingRules rules) {
  Graph& graph = model.graph;
  const NameSet decoders = find_decoders(graph);
  rules.may_fold = [&, allows = rules.may_fold](const Node& node) {
    const auto source = graph.constants.find(node.input(0));
    const bool decodes_weight = decoders.contains(node.name) && source != graph.constants.end() &&
                                is_large_weight(source->second);
    return !decodes_weight && (!allows || allows(node));
  };
  evaluate_constants(model, rules);

  NameSet late;
  const auto is_fixed = [&](const std::string& tensor) {
    return tensor.empty() || graph.constants.contains(tensor) || late.contains(tensor);
  };
  std::vector<Node> nodes;
  std::vector<Node> last;
  for (Node& node : graph.nodes) {
    const Operator* definition = find_operator(node);
    const bool is_late = definition != nullptr && !definition->is_random &&
                         std::ranges::all_of(node.inputs, is_fixed);
    if (is_late) late.insert(node.outputs.begin(), node.outputs.end());
    (is_late ? last : nodes).push_back(std::move(node));
  }
  std::ranges::move(last, std::back_inserter(nodes));
  graph.nodes = std::move(nodes);
  sort_nodes(graph);
  late.erase("");
  return late;
}

}  // namespace wring
