#include "quant/place/language_layers.h"

#include <algorithm>
#include <set>

#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/runtime/preparation.h"

namespace wring {
namespace {

void pass_on(const Node& node, NameSet& tensors) {
  const auto is_among = [&](const std::string& name) { return tensors.contains(name); };
  if (std::ranges::any_of(node.inputs, is_among) ||
      std::ranges::any_of(captured_inputs(node), is_among)) {
    tensors.insert(node.outputs.begin(), node.outputs.end());
  }
}

// Rows are routed from where some are chosen until they are joined again.
void follow_routing(const Node& node, NameSet& routed) {
  if (node.op == "Compress" || node.op == "NonZero") routed.insert(node.outputs[0]);
  if (node.op != "Concat" && !node.op.starts_with("Scatter")) pass_on(node, routed);
}

bool chooses_experts(const Node& product, const GraphIndex& index) {
  const Node* next = index.sole_consumer(product.outputs[0]);
  if (next != nullptr && next->op == "Softmax") next = index.sole_consumer(next->outputs[0]);
  return next != nullptr && next->op == "TopK";
}

const Node* residual_sum(const Node& product, const GraphIndex& index) {
  const Node* next = index.sole_consumer(product.outputs[0]);
  const auto is_constant = [&](const std::string& name) { return index.constant(name) != nullptr; };
  const bool is_sum = next != nullptr && next->op == "Add";
  return is_sum && std::ranges::none_of(next->inputs, is_constant) ? next : nullptr;
}

int64_t outputs_of(const Node& product, const GraphIndex& index) {
  return weight_rows(product, index).dim(0);
}

}  // namespace

std::vector<LanguageLayer> find_language_layers(const Graph& graph, const GraphIndex& index) {
  std::vector<LanguageLayer> layers;
  NameSet of_values(graph.inputs.begin(), graph.inputs.end());
  NameSet routed;
  std::set<int64_t> vocabularies;
  for (const Node& node : graph.nodes) {
    if (node.op != "Shape" && node.op != "Size") pass_on(node, of_values);
    follow_routing(node, routed);

    const Tensor* matrix = index.constant(weight_constant(node, index));
    if (matrix == nullptr || matrix->rank() != 2 || node.integer("axis", 0) != 0) continue;
    if (node.op == "Gather") {
      const bool is_of_tokens = of_values.contains(node.inputs[1]);
      if (is_of_tokens) vocabularies.insert(matrix->dim(0));
      layers.push_back({&node, is_of_tokens ? LayerRole::kTable : LayerRole::kPositions});
    } else if (routed.contains(node.inputs[0])) {
      layers.push_back({&node, LayerRole::kExpert});
    } else if (chooses_experts(node, index)) {
      layers.push_back({&node, LayerRole::kRouter});
    } else {
      layers.push_back({&node, LayerRole::kBody, residual_sum(node, index)});
    }
  }
  if (!layers.empty() && is_product(*layers.back().node) &&
      vocabularies.contains(outputs_of(*layers.back().node, index))) {
    layers.back() = {layers.back().node, LayerRole::kHead};
  }
  return layers;
}

}  // namespace wring
