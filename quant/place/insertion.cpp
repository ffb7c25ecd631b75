#include "quant/place/insertion.h"

#include <algorithm>
#include <set>

#include "core/graph/edit.h"

namespace wring {
namespace {

std::set<std::string> defined_tensors(const Graph& graph) {
  std::set<std::string> names(graph.inputs.begin(), graph.inputs.end());
  for (const auto& [name, value] : graph.constants) names.insert(name);
  for (const Node& node : graph.nodes) names.insert(node.outputs.begin(), node.outputs.end());
  return names;
}

class Inserter {
 public:
  Inserter(const Model& model, const GraphIndex& index, const Placement& placement,
           const Decisions& decisions)
      : index_(index), placement_(placement), decisions_(decisions), names_(model.graph) {
    for (const PlacedNode& placed : placement.nodes) {
      if (placed.layer) weight_inputs_[placed.node->name] = placed.layer->weight_input;
    }
  }

  // Enclosing graphs come first, so that their tensors have been renamed by then.
  void edit(Graph& graph) {
    std::vector<Pending> pending;
    for (const std::string& tensor : defined_tensors(graph)) {
      if (placement_.tensors.contains(tensor)) name_activation(tensor, pending);
    }
    const size_t activations = pending.size();
    std::map<std::pair<std::string, const Storage*>, std::string> weights;
    for (Node& node : graph.nodes) {
      redirect(node);
      replace_bias(node, graph);
      const auto input = weight_inputs_.find(node.name);
      if (input == weight_inputs_.end()) continue;
      std::string& weight = node.inputs[input->second];
      const Quantizer& quantizer = decisions_.weights.at(node.name);
      std::string& quantized = weights[{weight, quantizer.scale.storage().get()}];
      if (quantized.empty()) {
        quantized = names_.make(weight + "/quantized");
        pending.push_back({weight, quantized, quantizer});
      }
      weight = quantized;
    }
    for (size_t i = 0; i < pending.size(); ++i) {
      const auto& [input, output, quantizer] = pending[i];
      add_quantizer(graph, names_, input, output, quantizer);
      if (i < activations) share_constants(graph.nodes.back(), graph);
    }
  }

  // For the main graph, where every sub-graph can read them.
  NamedTensors& activation_constants() { return activation_constants_; }

 private:
  struct Pending {
    std::string input;
    std::string output;
    Quantizer quantizer;
  };

  // An earlier step's quantizer serves as it is, so that nothing is rounded twice.
  const Node* earlier_quantizer(const std::string& tensor) const {
    const Node* producer = index_.producer(tensor);
    if (producer != nullptr && is_quantizer(*producer)) return producer;
    for (const GraphIndex::Use& use : index_.uses(tensor)) {
      if (is_quantizer(*use.node)) return use.node;
    }
    return nullptr;
  }

  void name_activation(const std::string& tensor, std::vector<Pending>& pending) {
    const Quantizer& quantizer = decisions_.activations.at(tensor);
    if (const Node* earlier = earlier_quantizer(tensor)) {
      quantized_[tensor] = earlier->outputs[0];
    } else if (placement_.tensors.at(tensor).replaces_float && index_.is_output(tensor)) {
      renamed_[tensor] = names_.make(tensor + "/float");  // an output keeps its name
      pending.push_back({renamed_[tensor], tensor, quantizer});
    } else {
      quantized_[tensor] = names_.make(tensor + "/quantized");
      pending.push_back({tensor, quantized_[tensor], quantizer});
    }
  }

  // So that training moves the quantizers of one grid together.
  void share_constants(Node& quantizer, Graph& graph) {
    const Storage* grid = graph.constants.at(quantizer.inputs[1]).storage().get();
    const std::vector<std::string>& first =
        first_inputs_.try_emplace(grid, quantizer.inputs).first->second;
    for (const size_t input : {1, 2}) {
      activation_constants_.insert(graph.constants.extract(quantizer.inputs[input]));
      quantizer.inputs[input] = first[input];
    }
  }

  void redirect(Node& node) const {
    if (is_quantizer(node)) return;
    for (std::string& input : node.inputs) {
      const auto quantized = quantized_.find(input);
      if (quantized == quantized_.end()) continue;
      const PlacedTensor& placed = placement_.tensors.at(input);
      if (placed.replaces_float || placed.readers.contains(node.name)) input = quantized->second;
    }
    for (std::string& output : node.outputs) {
      if (const auto renamed = renamed_.find(output); renamed != renamed_.end()) {
        output = renamed->second;
      }
    }
  }

  // Under a new name, since another layer may share the old bias.
  void replace_bias(Node& node, Graph& graph) {
    const auto bias = decisions_.biases.find(node.name);
    if (bias == decisions_.biases.end()) return;
    const auto& [input, values] = bias->second;
    node.inputs.resize(std::max(node.inputs.size(), input + 1));
    node.inputs[input] = names_.make(node.name + "/bias");
    values.freeze();
    graph.constants[node.inputs[input]] = values;
  }

  const GraphIndex& index_;
  const Placement& placement_;
  const Decisions& decisions_;
  NameMaker names_;
  std::map<std::string, size_t> weight_inputs_;
  std::map<std::string, std::string> quantized_;
  std::map<std::string, std::string> renamed_;
  std::map<const Storage*, std::vector<std::string>> first_inputs_;  // of each grid's quantizers
  NamedTensors activation_constants_;
};

}  // namespace

void copy_captured_operands(Model& model) {
  const Graph original = model.graph;
  const GraphIndex index(original);
  NameMaker names(original);
  for_each_graph(model.graph, [&](Graph& graph) {
    const std::set<std::string> local = defined_tensors(graph);
    std::map<std::string, std::string> copies;
    for (Node& node : graph.nodes) {
      if (!is_product(node)) continue;
      for (std::string& operand : std::span(node.inputs).first(2)) {
        if (local.contains(operand) || index.constant(operand) != nullptr) continue;
        std::string& copy = copies[operand];
        if (copy.empty()) copy = names.make(operand + "/" + graph.role);
        operand = copy;
      }
    }
    for (const auto& [tensor, copy] : copies) {
      graph.nodes.push_back({names.make(copy + "/Identity"), "Identity", {tensor}, {copy}});
      if (model.types.contains(tensor)) model.types[copy] = model.types[tensor];
    }
  });
  sort_nodes(model.graph);
}

Model insert_quantizers(const Model& model, const GraphIndex& index, const Placement& placement,
                        const Decisions& decisions) {
  Model result = model;
  Inserter inserter(model, index, placement, decisions);
  for_each_graph(result.graph, [&](Graph& graph) { inserter.edit(graph); });
  result.graph.constants.merge(inserter.activation_constants());
  sort_nodes(result.graph);
  remove_unused(result);
  return result;
}

}  // namespace wring
