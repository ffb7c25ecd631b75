#include "core/graph/packed/packing.h"

#include <set>
#include <utility>

#include "core/graph/edit.h"
#include "core/graph/layer.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

bool makes_floats(const Node* node) {
  return node != nullptr && (node->op == "Cast" || is_unpacking(*node));
}

struct WeightTrace {
  std::string source;
  bool is_turned = false;
};

WeightTrace trace_weights(const Node& layer, const GraphIndex& index) {
  WeightTrace trace{layer.input(layer.op == "Gather" ? 0 : 1)};
  for (const Node* node = index.producer(trace.source); node != nullptr;
       node = index.producer(trace.source)) {
    const bool turns = layer.op != "Gather" && turns_matrix(*node);
    if (!turns && !makes_floats(node)) break;
    trace = {node->input(0), trace.is_turned != turns};
  }
  return trace;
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
  const std::string name = trace_weights(layer, index).source;
  return index.constant(name) != nullptr ? name : "";
}

Tensor weight_rows(const Node& layer, const GraphIndex& index) {
  const auto [source, is_turned] = trace_weights(layer, index);
  const Tensor& stored = *index.constant(source);
  const bool reads_rows = layer.op == "Gather" || output_axis(layer) == 0;
  return reads_rows != is_turned ? stored : swap_axes(stored, 0, 1);
}

Tensor as_read_by(const Node& product, const Tensor& rows) {
  return output_axis(product) == 0 ? rows : swap_axes(rows, 0, 1);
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
      nodes.push_back(unpack_node(constant, node.inputs[1], *format));
      if (node.op == "Gemm") {
        node.attributes["transB"] = int64_t{1};
      } else {
        const std::string turned = names.make(constant + "/Transpose");
        nodes.push_back({turned, "Transpose", {std::exchange(node.inputs[1], turned)}, {turned}});
      }
      nodes.push_back(std::move(node));
    }
  }
  model.graph.nodes = std::move(nodes);
  redirect_inputs(model.graph, bypassed);
  remove_unused(model);
}

void unpack_to_floats(Model& model, const std::vector<std::string>& kept) {
  const auto is_kept = [&](const PackedFormat& format) {
    return std::ranges::count(kept, format.name) > 0;
  };
  auto formats = packed_constants(model.graph);
  std::erase_if(formats, [&](const auto& entry) { return is_kept(*entry.second); });
  if (formats.empty()) return;
  Spill spill;
  for (const auto& [name, format] : formats) {
    Tensor floats = format->decode(model.graph.constants.at(name));
    spill.move_out({&floats});
    set_constant(model, name, floats);
  }
  std::unordered_map<std::string, std::string> bypassed;
  for (const Node& node : model.graph.nodes) {
    if (!is_unpacking(node) || is_kept(format_unpacked_by(node))) continue;
    bypassed[node.outputs[0]] = node.inputs[0];
    if (!formats.contains(node.inputs[0])) model.types.erase(node.inputs[0]);
  }
  redirect_inputs(model.graph, bypassed);
  remove_unused(model);
}

}  // namespace wring
