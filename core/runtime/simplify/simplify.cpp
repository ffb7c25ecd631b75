#include "core/runtime/simplify.h"

#include <algorithm>
#include <unordered_map>

#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/runtime/simplify/passes.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Renames = std::unordered_map<std::string, std::string>;

// Folding one layer's padding can reveal the next one's shape. The limit keeps the work linear.
constexpr int kMostFoldingRounds = 12;

void rename_tensors(Graph& root, const Renames& renames) {
  const auto rename = [&](std::vector<std::string>& names) {
    for (std::string& name : names) {
      if (const auto found = renames.find(name); found != renames.end()) name = found->second;
    }
  };
  for_each_graph(root, [&](Graph& graph) {
    rename(graph.outputs);
    for (Node& node : graph.nodes) {
      rename(node.inputs);
      rename(node.outputs);
    }
  });
}

std::optional<DType> known_dtype(const Model& model, const std::string& tensor) {
  const auto type = model.types.find(tensor);
  if (type == model.types.end()) return std::nullopt;
  return type->second.dtype;
}

// Once it no longer reads its second input, a CastLike of a constant can be folded.
void resolve_cast_like(Model& model) {
  for_each_node(model.graph, [&](Node& node) {
    if (!is_op(node, "CastLike")) return;
    const std::optional<DType> dtype = known_dtype(model, node.input(1));
    if (!dtype) return;
    node.op = "Cast";
    node.inputs.pop_back();
    node.attributes["to"] = dtype_to_onnx(*dtype);
  });
}

bool is_copy(const Node& node, const Model& model, const GraphIndex& index) {
  if (is_op(node, "Cast")) {
    const std::optional<DType> dtype = known_dtype(model, node.input(0));
    return dtype && dtype_to_onnx(*dtype) == node.integer("to", 0);
  }
  if (!is_op(node, "Dropout")) return is_op(node, "Identity");
  const Tensor* training = index.constant(node.input(2));
  const bool is_inference =
      node.input(2).empty() || (training != nullptr && !training->item<bool>());
  const bool mask_is_used = node.outputs.size() > 1 && (index.is_output(node.outputs[1]) ||
                                                        !index.uses(node.outputs[1]).empty());
  return is_inference && !mask_is_used;
}

// A copy that makes a graph's output goes only if the node before it can take over the name.
void remove_copies(Model& model) {
  const GraphIndex index(model.graph);
  Renames sources;
  Renames new_names;
  for_each_node(model.graph, [&](Node& node) {
    if (!is_copy(node, model, index)) return;
    const auto earlier = sources.find(node.input(0));
    const std::string source = earlier == sources.end() ? node.input(0) : earlier->second;
    const std::string& output = node.outputs.front();
    if (!index.is_output(output)) {
      sources[output] = source;
    } else if (index.producer(source) != nullptr && index.scope(source) == index.scope(output) &&
               !index.is_output(source) && new_names.try_emplace(source, output).second) {
      node.outputs.clear();
    } else {
      node = {node.name, "Identity", {source}, {output}};
    }
  });
  redirect_inputs(model.graph, sources);
  rename_tensors(model.graph, new_names);
  remove_unused(model);
}

bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

void widen_constant(Tensor& value) {
  if (!is_half(value.dtype())) return;
  value = cast(value, DType::kFloat32);
  value.freeze();
}

void widen_attributes(Node& node) {
  for (auto& [name, attribute] : node.attributes) {
    if (Tensor* value = std::get_if<Tensor>(&attribute)) widen_constant(*value);
    const bool names_a_type = name == "to" || name == "dtype" || name == "output_dtype" ||
                              name == "output_datatype" || name == "stash_type";
    int64_t* code = std::get_if<int64_t>(&attribute);
    if (!names_a_type || code == nullptr) continue;
    if (*code == dtype_to_onnx(DType::kFloat16) || *code == dtype_to_onnx(DType::kBFloat16)) {
      *code = dtype_to_onnx(DType::kFloat32);
    }
  }
}

// Gives the inside of the model float32 twins of its half-precision inputs and outputs.
void cast_at_boundary(Model& model) {
  Graph& graph = model.graph;
  NameMaker names(graph);
  Renames twins;
  std::vector<Node> casts;
  const auto add_twin = [&](const std::string& name, bool is_input) {
    const DType dtype = model.types.at(name).dtype;
    if (!is_half(dtype) || twins.contains(name)) return;
    const std::string twin = twins[name] = names.make(name + "_float32");
    casts.push_back({names.make(name + "_cast"),
                     "Cast",
                     {name},
                     {twin},
                     {{"to", dtype_to_onnx(is_input ? DType::kFloat32 : dtype)}}});
    if (!is_input) std::swap(casts.back().inputs, casts.back().outputs);
    if (auto constant = graph.constants.extract(name)) graph.constants[twin] = constant.mapped();
  };
  for (const std::string& input : graph.inputs) add_twin(input, true);
  for (const std::string& output : graph.outputs) add_twin(output, false);
  for (auto& [name, type] : model.types) {
    if (is_half(type.dtype) && !twins.contains(name)) type.dtype = DType::kFloat32;
  }
  std::vector<std::string> outputs = graph.outputs;
  rename_tensors(graph, twins);
  graph.outputs = std::move(outputs);
  std::ranges::move(casts, std::back_inserter(graph.nodes));
  sort_nodes(graph);
}

}  // namespace

void simplify(Model& model) {
  infer_types(model);
  resolve_cast_like(model);
  // Before folding, so that a weight behind an Identity is seen to be shared.
  remove_copies(model);
  fold_fixed_dimensions(model);
  for (int round = 1;; ++round) {
    fold_constants(model);
    infer_types(model);
    if (round == kMostFoldingRounds || !fold_fixed_dimensions(model)) break;
  }
  remove_copies(model);
  cancel_transposes(model);
  remove_copies(model);
  infer_types(model);
  fold_into_layers(model);
  infer_types(model);
}

void widen_to_float32(Model& model) {
  infer_types(model);
  const auto has_half_type = [](const auto& entry) { return is_half(entry.second.dtype); };
  if (std::ranges::none_of(model.types, has_half_type)) return;
  for_each_graph(model.graph, [](Graph& graph) {
    for (auto& [name, value] : graph.constants) widen_constant(value);
  });
  for_each_node(model.graph, widen_attributes);
  cast_at_boundary(model);
  infer_types(model);
  remove_copies(model);
}

}  // namespace wring
