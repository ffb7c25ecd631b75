#include "coordinator/job/carried.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "core/files/foreign_values.h"
#include "core/files/onnx.h"
#include "core/graph/downstream.h"
#include "core/graph/edit.h"
#include "core/runtime/executor.h"

namespace wring {
namespace {

using TensorSet = std::unordered_set<std::string>;

std::vector<std::string> tensors_read(const Node& node) {
  std::vector<std::string> read = captured_inputs(node);
  read.insert(read.end(), node.inputs.begin(), node.inputs.end());
  std::erase(read, "");
  return read;
}

bool can_run_node(const Node& node, const Model& model) {
  Model alone{.graph = {.inputs = tensors_read(node), .outputs = node.outputs, .nodes = {node}},
              .opset = model.opset};
  std::erase(alone.graph.outputs, "");
  const auto copy_types = [&](const std::vector<std::string>& tensors) {
    for (const std::string& tensor : tensors) {
      if (model.types.contains(tensor)) alone.types[tensor] = model.types.at(tensor);
    }
  };
  for_each_graph(alone.graph, [&](const Graph& graph) {
    copy_types(graph.inputs);
    for (const Node& inner : graph.nodes) copy_types(inner.outputs);
  });
  return unsupported_nodes(alone).empty();
}

// Shapes, indices and constants that only those nodes read go with them, so that what is measured
// is the model's values.
void add_their_helpers(const Model& model, std::set<std::string>& carried) {
  TensorSet varying(model.graph.inputs.begin(), model.graph.inputs.end());
  follow(model.graph, varying, [](const Node& /*node*/) {});
  TensorSet needed(model.graph.outputs.begin(), model.graph.outputs.end());
  const auto stays = [&](const std::string& tensor) {
    const auto type = model.types.find(tensor);
    const bool may_be_float = type == model.types.end() || is_floating(type->second.dtype);
    return needed.contains(tensor) || (varying.contains(tensor) && may_be_float);
  };
  for (const Node& node : std::views::reverse(model.graph.nodes)) {
    if (carried.contains(node.name) || std::ranges::none_of(node.outputs, stays)) {
      carried.insert(node.name);
      continue;
    }
    for (const std::string& tensor : tensors_read(node)) needed.insert(tensor);
  }
}

// Strings and sequences can be neither outputs of the part that runs nor measured, so their makers
// are carried too. Returns whether it added any.
bool add_makers_of(const ForeignValues& foreign, const Graph& graph,
                   std::set<std::string>& carried) {
  TensorSet read(graph.outputs.begin(), graph.outputs.end());
  const auto is_wanted = [&](const std::string& tensor) {
    return read.contains(tensor) && foreign.contains(tensor);
  };
  const size_t before = carried.size();
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::any_of(node.outputs, is_wanted)) carried.insert(node.name);
    if (!carried.contains(node.name)) continue;
    for (const std::string& tensor : tensors_read(node)) read.insert(tensor);
  }
  return carried.size() > before;
}

// Of the main graph.
std::set<std::string> nodes_to_carry(const Model& model) {
  std::set<std::string> carried;
  for (const Node& node : model.graph.nodes) {
    if (!can_run_node(node, model)) carried.insert(node.name);
  }
  const ForeignValues foreign = foreign_values(model);
  do {
    carried.merge(nodes_after(model.graph, carried));
    add_their_helpers(model, carried);
  } while (add_makers_of(foreign, model.graph, carried));
  return carried;
}

// Steps change constants in place, so one that other nodes read too is copied under a new name.
void take_constants(const Model& whole, const std::set<std::string>& carried, Model& part) {
  TensorSet shared(whole.graph.outputs.begin(), whole.graph.outputs.end());
  for (const Node& node : whole.graph.nodes) {
    if (carried.contains(node.name)) continue;
    for (const std::string& tensor : tensors_read(node)) shared.insert(tensor);
  }
  NameMaker names(whole.graph);
  std::unordered_map<std::string, std::string> own_names;
  for (const Node& node : part.graph.nodes) {
    for (const std::string& tensor : tensors_read(node)) {
      if (!whole.graph.constants.contains(tensor) || own_names.contains(tensor)) continue;
      own_names[tensor] = shared.contains(tensor) ? names.make(tensor) : tensor;
      part.graph.constants[own_names[tensor]] = whole.graph.constants.at(tensor);
    }
  }
  redirect_inputs(part.graph, own_names);
}

}  // namespace

std::optional<CarriedNodes> CarriedNodes::find(const Model& model) {
  if (unsupported_nodes(model).empty()) return std::nullopt;
  Model whole = model;
  remove_unused(whole);
  const std::set<std::string> carried = nodes_to_carry(whole);

  CarriedNodes found;
  found.part_ = {.opset = whole.opset, .types = whole.types};
  Graph& part = found.part_.graph;
  TensorSet read;
  TensorSet made;
  for (const Node& node : whole.graph.nodes) {
    if (!carried.contains(node.name)) continue;
    part.nodes.push_back(node);
    made.insert(node.outputs.begin(), node.outputs.end());
    for (const std::string& tensor : tensors_read(node)) {
      const bool is_given = !made.contains(tensor) && !whole.graph.constants.contains(tensor);
      if (is_given && read.insert(tensor).second) part.inputs.push_back(tensor);
    }
  }
  take_constants(whole, carried, found.part_);

  found.whole_outputs_ = whole.graph.outputs;
  for (const std::string& output : whole.graph.outputs) {
    (made.contains(output) ? part.outputs : found.runnable_outputs_).push_back(output);
    found.output_types_[output] = whole.types.at(output);
  }
  for (const Node& node : std::views::reverse(whole.graph.nodes)) {
    for (const std::string& tensor : node.outputs) {
      if (!read.contains(tensor)) continue;
      found.stand_ins_.push_back(tensor);
      if (found.output_types_.try_emplace(tensor, whole.types[tensor]).second) {
        found.runnable_outputs_.push_back(tensor);
      }
    }
  }
  if (found.runnable_outputs_.empty()) return std::nullopt;
  return found;
}

bool CarriedNodes::contains(const std::string& node) const {
  bool found = false;
  for_each_node(part_.graph, [&](const Node& each) { found |= each.name == node; });
  return found;
}

void CarriedNodes::set_aside(Model& model) const { give_outputs(model, runnable_outputs_); }

void CarriedNodes::rejoin(Model& model) const { give_outputs(model, whole_outputs_); }

void CarriedNodes::give_outputs(Model& model, const std::vector<std::string>& outputs) const {
  model.graph.outputs = runnable_outputs_;
  remove_unused(model);
  Model part = part_;
  raise_opset(part, model.opset);
  model.graph.constants.merge(part.graph.constants);
  std::ranges::move(part.graph.nodes, std::back_inserter(model.graph.nodes));
  model.graph.outputs = outputs;
  for (const std::string& output : outputs) model.types[output] = output_types_.at(output);
}

}  // namespace wring
