#include "core/graph/packed/packing.h"

#include <set>
#include <utility>

#include "core/graph/edit.h"
#include "core/graph/spill.h"

namespace wring {
namespace {

bool makes_floats(const Node* node) {
  return node != nullptr && (node->op == "Cast" || is_unpacking(*node));
}

void set_constant(Model& model, const std::string& name, const Tensor& values) {
  values.freeze();
  model.graph.constants[name] = values;
  model.types.erase(name);
}

// What the layers read, and which of those constants nothing else does.
struct PackingSites {
  std::map<std::string, std::string> constants;  // by layer
  std::set<std::string> replaceable;
  std::set<std::string> widenings;  // the nodes that make floats of looked-up rows
};

PackingSites find_sites(const Graph& graph, const std::map<std::string, PackedMatrix>& layers) {
  const GraphIndex index(graph);
  PackingSites sites;
  std::set<std::string> of_others;
  for (const Node& node : graph.nodes) {
    const std::string constant = weight_constant(node, index);
    if (!layers.contains(node.name)) {
      of_others.insert(constant);
      continue;
    }
    sites.replaceable.insert(sites.constants[node.name] = constant);
    const Node* next = index.sole_consumer(node.outputs[0]);
    if (node.op == "Gather" && makes_floats(next)) sites.widenings.insert(next->name);
  }
  for (const std::string& constant : of_others) sites.replaceable.erase(constant);
  return sites;
}

}  // namespace

std::string weight_constant(const Node& layer, const GraphIndex& index) {
  if (layer.op != "Gather" && layer.op != "Gemm" && layer.op != "MatMul") return "";
  std::string name = layer.input(layer.op == "Gather" ? 0 : 1);
  if (const Node* before = index.producer(name); makes_floats(before)) name = before->input(0);
  return index.constant(name) != nullptr ? name : "";
}

void set_packed_weights(Model& model, const std::map<std::string, PackedMatrix>& layers) {
  PackingSites sites = find_sites(model.graph, layers);
  NameMaker names(model.graph);
  std::map<std::pair<std::string, const void*>, std::string> stored;
  const auto store = [&](const std::string& former, const Tensor& bytes) {
    std::string& name = stored[{former, bytes.address()}];
    if (name.empty()) name = sites.replaceable.erase(former) > 0 ? former : names.make(former);
    set_constant(model, name, bytes);
    return name;
  };

  std::vector<Node> nodes;
  std::unordered_map<std::string, std::string> bypassed;
  for (Node& node : model.graph.nodes) {
    if (sites.widenings.contains(node.name)) bypassed[node.outputs[0]] = node.inputs[0];
    const auto found = layers.find(node.name);
    if (found == layers.end()) {
      nodes.push_back(std::move(node));
      continue;
    }
    const auto& [format, bytes] = found->second;
    const std::string constant = store(sites.constants.at(node.name), bytes);
    if (node.op == "Gather") {
      const std::string floats = std::exchange(node.outputs[0], names.make(node.name + "/bytes"));
      model.types.erase(floats);
      node.inputs[0] = constant;
      nodes.push_back(node);
      nodes.push_back(unpack_node(node.outputs[0], floats, *format));
      nodes.back().name = names.make(node.name + "/" + kUnpackOp);
    } else {
      node.inputs[1] = names.make(constant + "/" + kUnpackOp);
      node.attributes["transB"] = int64_t{1};
      nodes.push_back(unpack_node(constant, node.inputs[1], *format));
      nodes.push_back(std::move(node));
    }
  }
  model.graph.nodes = std::move(nodes);
  redirect_inputs(model.graph, bypassed);
  remove_unused(model);
}

void unpack_to_floats(Model& model) {
  const auto formats = packed_constants(model.graph);
  if (formats.empty()) return;
  Spill spill;
  for (const auto& [name, format] : formats) {
    Tensor floats = format->decode(model.graph.constants.at(name));
    spill.move_out({&floats});
    set_constant(model, name, floats);
  }
  std::unordered_map<std::string, std::string> bypassed;
  for (const Node& node : model.graph.nodes) {
    if (!is_unpacking(node)) continue;
    bypassed[node.outputs[0]] = node.inputs[0];
    if (!formats.contains(node.inputs[0])) model.types.erase(node.inputs[0]);
  }
  redirect_inputs(model.graph, bypassed);
  remove_unused(model);
}

}  // namespace wring
