#include "quant/place/fragile.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "quant/layer.h"

namespace wring {
namespace {

using Reasons = std::unordered_map<std::string, std::string>;

// Everything between the scores' product and a Softmax, and the making of the mask.
void mark_scores(const Node& softmax, const GraphIndex& index, Reasons& reasons) {
  static const std::set<std::string> kOnTheWay{
      "Add",     "Cast",  "Concat", "Div",     "Expand",    "Max",       "Mul",
      "Reshape", "Slice", "Sub",    "Squeeze", "Transpose", "Unsqueeze", "Where"};
  std::vector<std::string> pending = softmax.inputs;
  while (!pending.empty()) {
    const Node* node = index.producer(pending.back());
    pending.pop_back();
    if (node == nullptr || !kOnTheWay.contains(node->op)) continue;
    if (reasons.try_emplace(node->name, "it makes a Softmax's input or mask").second) {
      pending.insert(pending.end(), node->inputs.begin(), node->inputs.end());
    }
  }
}

// The Add of epsilon before a Sqrt, and the division, scale and shift that follow it.
void mark_normalization(const Node& root, const GraphIndex& index, Reasons& reasons) {
  const std::string reason = "it is part of a normalization";
  if (const Node* before = index.producer(root.inputs[0]))
    reasons.try_emplace(before->name, reason);
  const Node* node = &root;
  for (const char* op : {"Reciprocal", "Div", "Mul", "Mul", "Add"}) {
    const Node* next = index.sole_consumer(node->outputs[0]);
    if (next == nullptr || next->op != op) continue;
    reasons.try_emplace(next->name, reason);
    node = next;
  }
}

// The nodes that a layer's values reach, if `nodes` is in execution order, or that reach a layer,
// if it is reversed. Values do not pass through a shape.
std::unordered_set<const Node*> connected_to_layers(const std::vector<const Node*>& nodes,
                                                    std::vector<std::string> Node::* from,
                                                    std::vector<std::string> Node::* to) {
  std::unordered_set<const Node*> connected;
  std::unordered_set<std::string> reached;
  for (const Node* node : nodes) {
    if (node->op == "Shape" || node->op == "Size") continue;
    if (is_product(*node) || !node->subgraphs.empty() ||
        std::ranges::any_of(node->*from, [&](const std::string& tensor) {
          return !tensor.empty() && reached.contains(tensor);
        })) {
      connected.insert(node);
      reached.insert((node->*to).begin(), (node->*to).end());
    }
  }
  return connected;
}

}  // namespace

Reasons find_fragile_nodes(const Graph& graph, const GraphIndex& index) {
  Reasons reasons;
  std::vector<const Node*> nodes;
  for_each_node(graph, [&](const Node& node) {
    nodes.push_back(&node);
    if (node.op == "Softmax" || node.op == "LogSoftmax") mark_scores(node, index, reasons);
    if (node.op == "Sqrt") mark_normalization(node, index, reasons);
    if (node.op == "AveragePool" && is_dilated(node)) {
      reasons.try_emplace(node.name, "integer pooling takes no dilations");
    }
  });

  const auto after_a_layer = connected_to_layers(nodes, &Node::inputs, &Node::outputs);
  std::ranges::reverse(nodes);
  const auto before_a_layer = connected_to_layers(nodes, &Node::outputs, &Node::inputs);
  for (const Node* node : nodes) {
    if (!after_a_layer.contains(node)) reasons.try_emplace(node->name, "no layer comes before it");
    if (!before_a_layer.contains(node)) reasons.try_emplace(node->name, "no layer comes after it");
  }
  return reasons;
}

}  // namespace wring
