#include <algorithm>
#include <unordered_map>

#include "core/base/error.h"
#include "core/files/language/architecture.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/tensor/layout.h"

namespace wring::language {
namespace {

[[noreturn]] void refuse_changed_graph(const std::string& node) {
  throw InputError(
      "a step leaves '{}' in a form that this format cannot hold; remove the step, or set `format: "
      "onnx` and `target: onnxruntime`",
      node);
}

class WeightReader {
 public:
  explicit WeightReader(const Graph& graph) : index_(graph) {
    for (const Node& node : graph.nodes) nodes_[node.name] = &node;
  }

  void read(const Weight& weight, LanguageModel& model) const {
    const std::string module = weight.module();
    const auto found = nodes_.find(module);
    if (found == nodes_.end()) refuse_changed_graph(module);
    const Node& node = *found->second;
    if (node.op == "Gemm") read_rounding(index_.producer(node.input(0)), module, model);
    if (weight.shape.size() == 1) {
      store(weight, vector_of(node, weight.is_bias ? 2 : 1, model.architecture), model);
    } else if (const auto packed = packed_weights(node, index_)) {
      model.weights[weight.name] = packed->bytes;
      model.packed[weight.name] = packed->format;
    } else {
      const Tensor* matrix = index_.constant(weight_constant(node, index_));
      if (matrix == nullptr) refuse_changed_graph(module);
      const bool is_turned = model.architecture.stores_inputs_first && is_in_blocks(weight.part);
      const bool differs = node.op == "Gemm" && transposes_operand(node) == is_turned;
      store(weight, differs ? row_major(swap_axes(*matrix, 0, 1)) : *matrix, model);
    }
  }

  void read_cache(int64_t block, LanguageModel& model) const {
    for (const std::string& name : cache_names(model.architecture, block)) {
      read_rounding(index_.producer(name + "/" + kRoundActivationsOp), name, model);
    }
  }

 private:
  static void read_rounding(const Node* node, const std::string& name, LanguageModel& model) {
    if (node == nullptr || !rounds_activations(*node)) return;
    model.roundings[name] = activation_rounding_of(*node);
  }

  const Tensor& vector_of(const Node& node, size_t input, const Architecture& model) const {
    std::string name = node.input(input);
    if (model.norm == Norm::kRmsPlusOne && node.op != "Gemm") {
      const Node* adding_one = index_.producer(name);
      name = adding_one != nullptr ? adding_one->input(0) : "";
    }
    const Tensor* values = index_.constant(name);
    if (values == nullptr) refuse_changed_graph(node.name);
    return *values;
  }

  static void store(const Weight& weight, const Tensor& values, LanguageModel& model) {
    if (values.shape() != weight.shape) {
      throw InputError(
          "a step resizes '{}' by itself, and this format gives all layers the same sizes; use "
          "`prune` with no keys for single groups, or set `format: onnx` and `target: onnxruntime`",
          weight.name);
    }
    model.weights[weight.name] = values;
  }

  GraphIndex index_;
  std::unordered_map<std::string, const Node*> nodes_;
};

// A step that adds arithmetic adds a node, and one that unties the head gives it another constant.
void require_same_nodes(const Model& model, const Model& expected) {
  const auto is_arithmetic = [](const Node& node) {
    return node.op != "Cast" && !is_unpacking(node);
  };
  const GraphIndex own_index(model.graph);
  const GraphIndex expected_index(expected.graph);
  std::unordered_map<std::string, const Node*> known;
  for (const Node& node : expected.graph.nodes) known[node.name] = &node;
  for (const Node& node : model.graph.nodes) {
    if (!is_arithmetic(node)) continue;
    const auto found = known.find(node.name);
    if (found == known.end() || found->second->op != node.op ||
        found->second->inputs.size() != node.inputs.size()) {
      refuse_changed_graph(node.name);
    }
  }
  const auto is_tied = [](const Graph& graph, const GraphIndex& index) {
    const auto head = std::ranges::find(graph.nodes, "lm_head", &Node::name);
    if (head == graph.nodes.end()) refuse_changed_graph("lm_head");
    return std::ranges::any_of(index.uses(weight_constant(*head, index)),
                               [](const GraphIndex::Use& use) { return use.node->op == "Gather"; });
  };
  if (is_tied(model.graph, own_index) != is_tied(expected.graph, expected_index)) {
    refuse_changed_graph("lm_head");
  }
}

}  // namespace

LanguageModel read_graph(const Model& model) {
  const std::optional<Architecture> architecture = architecture_of(model);
  if (!architecture) refuse_changed_graph(model.graph.name);
  LanguageModel result{*architecture};
  const WeightReader reader(model.graph);
  for_each_weight(result.architecture, [&](const Weight& weight) { reader.read(weight, result); });
  for (int64_t block = 0; block < std::ssize(architecture->blocks); ++block) {
    reader.read_cache(block, result);
  }
  require_same_nodes(model, build_graph(result));
  return result;
}

}  // namespace wring::language
