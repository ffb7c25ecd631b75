#include "quant/place/given_forms.h"

#include <algorithm>

#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// Absent unless the node is an `op` with one constant float32 scale and 8-bit codes.
std::optional<Grid> plain_grid(const Node* node, std::string_view op, const GraphIndex& index) {
  if (node == nullptr || node->op != op || !node->domain.empty() ||
      node->attributes.contains("output_dtype") || node->attributes.contains("precision")) {
    return std::nullopt;
  }
  const Tensor* scale = index.constant(node->input(1));
  const Tensor* zero = index.constant(node->input(2));
  if (scale == nullptr || scale->size() != 1 || scale->dtype() != DType::kFloat32 ||
      zero == nullptr || (zero->dtype() != DType::kInt8 && zero->dtype() != DType::kUInt8)) {
    return std::nullopt;
  }
  return Grid{scale->item<float>(), zero->item<int64_t>(), range_of(zero->dtype())};
}

// The grid of the pair that `dequantize` ends, if it ends one.
std::optional<Grid> grid_of_pair(const Node& dequantize, const GraphIndex& index) {
  const Node* quantize = index.producer(dequantize.input(0));
  std::optional<Grid> up = plain_grid(&dequantize, "DequantizeLinear", index);
  const std::optional<Grid> down = plain_grid(quantize, "QuantizeLinear", index);
  const bool is_pair = up && down && up->scale > 0 && up->scale == down->scale &&
                       up->zero_point == down->zero_point && up->codes == down->codes;
  if (!is_pair || index.constant(quantize->inputs[0]) != nullptr ||
      index.scope(quantize->inputs[0]) != index.scope(dequantize.outputs[0])) {
    return std::nullopt;
  }
  return up;
}

bool has_double_weights(const Node& node, const GraphIndex& index) {
  if (node.op == "Gather" && !has_unquantizable_weights(node, index)) return false;
  return std::ranges::any_of(weight_inputs_of(node), [&](const WeightInput& read) {
    const Tensor* weight = index.constant(node.input(read.input));
    return weight != nullptr && weight->dtype() == DType::kFloat64 &&
           (is_product(node) || weight->size() >= kFewestStoredValues);
  });
}

// Of a node that has weights: a lookup's indices and a recurrent layer's lengths.
bool takes_integers(const Node& node, size_t input) {
  return node.op == "Gather" ? input == 1 : input == 4 && node.op != "Einsum";
}

class LayerNarrower {
 public:
  explicit LayerNarrower(const Graph& graph) : original_(graph), index_(original_), names_(graph) {}

  // Returns whether it changed anything.
  bool narrow(Graph& graph, const Exclusions& exclusions) {
    casts_.clear();
    for (Node& node : graph.nodes) {
      if (!has_double_weights(node, index_) || !exclusions.exclusion(node).empty()) continue;
      for (size_t input = 0; input < node.inputs.size(); ++input) {
        std::string& name = node.inputs[input];
        if (!name.empty() && !takes_integers(node, input)) name = narrowed(name);
      }
      for (std::string& output : node.outputs) {
        if (output.empty()) continue;
        const std::string wide = std::exchange(output, names_.make(output + "/float32"));
        add_cast(output, wide, DType::kFloat64);
      }
    }
    std::ranges::move(added_, std::back_inserter(graph.nodes));
    return !std::exchange(added_, {}).empty();
  }

  NamedTensors& constants() { return constants_; }

 private:
  void add_cast(const std::string& input, const std::string& output, DType dtype) {
    added_.push_back(
        {names_.make(output + "/Cast"), "Cast", {input}, {output}, {{"to", dtype_to_onnx(dtype)}}});
  }

  const std::string& narrowed(const std::string& tensor) {
    const Tensor* constant = index_.constant(tensor);
    std::string& name = (constant != nullptr ? copies_ : casts_)[tensor];
    if (!name.empty()) return name;
    name = names_.make(tensor + "/float32");
    if (constant != nullptr) {
      (constants_[name] = row_major(cast(*constant, DType::kFloat32))).freeze();
    } else {
      add_cast(tensor, name, DType::kFloat32);
    }
    return name;
  }

  const Graph original_;
  const GraphIndex index_;
  NameMaker names_;
  std::map<std::string, std::string> copies_;  // of constants, for the main graph
  std::map<std::string, std::string> casts_;   // of other tensors, in the graph at hand
  NamedTensors constants_;
  std::vector<Node> added_;
};

}  // namespace

void adopt_rounding_pairs(Model& model) {
  const Graph original = model.graph;
  const GraphIndex index(original);
  NameMaker names(original);
  bool has_changed = false;
  for_each_graph(model.graph, [&](Graph& graph) {
    Graph added;
    for (Node& node : graph.nodes) {
      const std::optional<Grid> grid = grid_of_pair(node, index);
      if (!grid) continue;
      add_quantizer(added, names, index.producer(node.inputs[0])->inputs[0], node.outputs[0],
                    as_quantizer(*grid, Ranging::kFixed));
      added.nodes.back().name = node.name;
      node = std::move(added.nodes.back());
      has_changed = true;
    }
    graph.constants.merge(added.constants);
  });
  if (has_changed) remove_unused(model);
}

void narrow_double_layers(Model& model, const Exclusions& exclusions) {
  LayerNarrower narrower(model.graph);
  bool has_changed = false;
  for_each_graph(model.graph,
                 [&](Graph& graph) { has_changed |= narrower.narrow(graph, exclusions); });
  if (!has_changed) return;
  model.graph.constants.merge(narrower.constants());
  sort_nodes(model.graph);
  remove_unused(model);
  infer_types(model);
}

}  // namespace wring
