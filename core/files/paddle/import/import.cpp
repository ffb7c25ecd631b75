// Translates a program, and then gives the graph the plain forms that other exporters write.
#include "core/files/paddle/import.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/paddle/import/rules.h"
#include "core/files/paddle/import/translation.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"

namespace wring::paddle {
namespace {

using Replacements = std::unordered_map<std::string, std::string>;

// A conditional gives every variable that its blocks write, and few are read.
bool drop_unread_results(Model& model) {
  std::unordered_set<std::string> read;
  for_each_graph(std::as_const(model.graph), [&](const Graph& graph) {
    read.insert(graph.outputs.begin(), graph.outputs.end());
    for (const Node& node : graph.nodes) read.insert(node.inputs.begin(), node.inputs.end());
  });
  bool has_dropped = false;
  for_each_node(model.graph, [&](Node& node) {
    for (int64_t i = std::ssize(node.outputs) - 1; node.op == "If" && i >= 0; --i) {
      if (read.contains(node.outputs[i])) continue;
      node.outputs.erase(node.outputs.begin() + i);
      for (Graph& branch : node.subgraphs) branch.outputs.erase(branch.outputs.begin() + i);
      has_dropped = true;
    }
  });
  return has_dropped;
}

// Undefined unless `node` only gives a constant that nothing else reads another shape.
Tensor reshaped_constant(const Node& node, const GraphIndex& index) {
  if (node.op != "Reshape" && node.op != "Unsqueeze") return {};
  const Tensor* value = index.constant(node.inputs[0]);
  const Tensor* argument = index.constant(node.inputs[1]);
  if (value == nullptr || argument == nullptr || index.uses(node.inputs[0]).size() != 1) return {};
  const Shape numbers = argument->to_vector<int64_t>();
  check_declared_shape(numbers);
  if (node.op == "Reshape") {
    return std::ranges::count(numbers, 0) > 0 ? Tensor() : reshape(*value, numbers);
  }
  Tensor result = *value;
  for (const int64_t axis : numbers) result = unsqueeze(result, axis);
  return result;
}

// Biases, and the filters of one-dimensional convolutions, reach their layers through such nodes.
void absorb_reshapes(Model& model) {
  const GraphIndex index(model.graph);
  NamedTensors reshaped;
  Replacements replacements;
  for_each_node(std::as_const(model.graph), [&](const Node& node) {
    const Tensor value = reshaped_constant(node, index);
    if (!value.defined()) return;
    reshaped[node.inputs[0]] = value;
    replacements[node.outputs[0]] = node.inputs[0];
  });
  replace_constants(model, reshaped);
  redirect_inputs(model.graph, replacements);
  remove_unused(model);
}

// The constant that `add` adds to each channel of the convolution's result, or null.
const Tensor* bias_of(const Node& convolution, const Node* add, const GraphIndex& index) {
  if (add == nullptr || add->op != "Add" || index.uses(add->inputs[1]).size() != 1) return nullptr;
  const Tensor* bias = index.constant(add->inputs[1]);
  const int64_t spatial = std::ssize(convolution.integers("strides"));
  const Tensor* filter = index.constant(convolution.inputs[1]);
  if (const Node* source = index.producer(convolution.inputs[1])) {
    if (source->op == "DequantizeLinear") filter = index.constant(source->inputs[0]);
  }
  if (bias == nullptr || filter == nullptr || filter->rank() < 2 || bias->rank() <= spatial ||
      bias->rank() > spatial + 2 || bias->dim(-spatial - 1) != bias->size()) {
    return nullptr;
  }
  const bool fits = convolution.op == "Conv"
                        ? bias->size() == filter->dim(0)
                        : bias->size() == filter->dim(1) * convolution.integer("group", 1);
  return fits ? bias : nullptr;
}

void attach_biases(Model& model) {
  const GraphIndex index(model.graph);
  NamedTensors vectors;
  Replacements replacements;
  for_each_node(model.graph, [&](Node& node) {
    if (node.op != "Conv" && node.op != "ConvTranspose") return;
    const Node* add = index.sole_consumer(node.outputs[0]);
    const Tensor* bias = bias_of(node, add, index);
    if (bias == nullptr) return;
    vectors[add->inputs[1]] = reshape(*bias, {bias->size()});
    node.inputs.push_back(add->inputs[1]);
    replacements[add->outputs[0]] = node.outputs[0];
  });
  replace_constants(model, vectors);
  // The convolution's result is now what the sum was, and takes that name.
  Replacements renamed;
  for (const auto& [sum, result] : replacements) renamed[result] = sum;
  for_each_graph(model.graph, [&](Graph& graph) {
    std::erase_if(graph.nodes,
                  [&](const Node& node) { return replacements.contains(node.outputs[0]); });
    for (Node& node : graph.nodes) {
      if (renamed.contains(node.outputs[0])) node.outputs[0] = renamed.at(node.outputs[0]);
    }
  });
}

// A graph's output is the copy of a node's result only where it has to be.
void drop_output_copies(Graph& graph) {
  const std::unordered_set<std::string> outputs(graph.outputs.begin(), graph.outputs.end());
  std::unordered_map<std::string, std::string*> results;
  Replacements renamed;
  for (Node& node : graph.nodes) {
    const auto source = results.find(node.input(0));
    if (node.op == "Identity" && outputs.contains(node.outputs[0]) && source != results.end()) {
      *source->second = renamed[source->first] = node.outputs[0];
      results.erase(source);
      node.outputs.clear();
    }
    for (std::string& tensor : node.outputs) results[tensor] = &tensor;
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
  redirect_inputs(graph, renamed);
}

// The axes that are neither the batch's nor the channels'.
std::span<int64_t> free_sizes(Variable& input) {
  constexpr int64_t kMostColours = 4;
  const std::span<int64_t> sizes = input.shape;
  if (sizes.size() == 2 && !is_floating(input.dtype) && sizes[1] != 1) return sizes.last(1);
  if (sizes.size() < 3) return {};
  const bool is_channels_last = sizes.size() == 4 && sizes[3] > 0 && sizes[3] <= kMostColours &&
                                (sizes[1] < 0 || sizes[1] > kMostColours);
  return is_channels_last ? sizes.subspan(1, 2) : sizes.subspan(2);
}

}  // namespace

bool free_input_sizes(Program& program) {
  Block& block = program.blocks.front();
  std::unordered_set<std::string> inputs;
  for (const Operator& op : block.operators) {
    if (op.type == "feed") inputs.insert(sole_variable(op.outputs, "Out"));
  }
  bool has_freed = false;
  for (Variable& variable : block.variables) {
    if (!inputs.contains(variable.name)) continue;
    for (int64_t& size : free_sizes(variable))
      has_freed = std::exchange(size, -1) >= 0 || has_freed;
  }
  return has_freed;
}

Model import_program(Program program, const NamedTensors& parameters) {
  for (Block& block : program.blocks) {
    join_branches(block);
    dequantize_before_layers(block);
  }
  Model model = Translation(program, parameters).translate();
  do {
    remove_unused(model);
  } while (drop_unread_results(model));
  absorb_reshapes(model);
  attach_biases(model);
  for_each_graph(model.graph, drop_output_copies);
  infer_types(model);
  return model;
}

}  // namespace wring::paddle
