#include "core/runtime/segmenter.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "core/runtime/fusion.h"
#include "core/runtime/preparation.h"
#include "core/runtime/value.h"

namespace wring {
namespace {

std::vector<std::string> all_read_by(const Node& node) {
  std::vector<std::string> read = captured_inputs(node);
  read.insert(read.end(), node.inputs.begin(), node.inputs.end());
  std::erase(read, "");
  return read;
}

// What the executor's step for `node` reads, which is not its inputs if it ends a fusion.
std::vector<std::string> read_by_step(const Model& model, const GraphIndex& index,
                                      const Node& node) {
  const NameSet none_observed;
  const std::optional<Fusion> fusion = find_value_operator(node) == nullptr
                                           ? fuse(Match(model, index, none_observed, node))
                                           : std::nullopt;
  if (!fusion) return all_read_by(node);
  std::vector<std::string> read;
  for (const Source& source : fusion->inputs) {
    if (!source.name.empty()) read.push_back(source.name);
  }
  return read;
}

void copy_types(const Model& whole, Model& part) {
  const auto copy = [&](const std::string& tensor) {
    if (const auto type = whole.types.find(tensor); type != whole.types.end()) {
      part.types.insert(*type);
    }
  };
  for_each_graph(part.graph, [&](const Graph& graph) {
    std::ranges::for_each(graph.inputs, copy);
    std::ranges::for_each(std::views::keys(graph.constants), copy);
    for (const Node& node : graph.nodes) std::ranges::for_each(node.outputs, copy);
  });
}

}  // namespace

Segmenter::Segmenter(Model model, const std::vector<Stop>& stops)
    : model_(std::move(model)), cuts_(stops.size()) {
  expand_functions(model_);
  const std::vector<Node>& nodes = model_.graph.nodes;
  std::unordered_map<std::string, int64_t> places;
  for (int64_t place = 0; place < std::ssize(nodes); ++place) places[nodes[place].name] = place;
  int64_t earliest = std::ssize(nodes);
  for (size_t stop = stops.size(); stop-- > 0;) {
    for (const std::string& layer : stops[stop]) {
      cuts_[stop].layers.push_back(places.at(layer));
      earliest = std::min(earliest, places.at(layer));
    }
    cuts_[stop].place = earliest;
  }

  trace_back(trace_forward());
  for (const std::string& input : model_.graph.inputs) assign_to_cuts(input);
  for (const Node& node : nodes) {
    for (const std::string& output : node.outputs) {
      if (!output.empty()) assign_to_cuts(output);
    }
  }
}

// Returns, for each node, whether it depends on an input.
std::vector<bool> Segmenter::trace_forward() {
  for (const std::string& input : model_.graph.inputs) flows_[input] = {.may_cross = true};
  std::vector<bool> is_variable;
  const auto varies = [&](const std::string& tensor) {
    const auto flow = flows_.find(tensor);
    return flow != flows_.end() &&
           (flow->second.made_at == kBeforeAll || is_variable[flow->second.made_at]);
  };
  for (const Node& node : model_.graph.nodes) {
    for (const std::string& output : node.outputs) flows_[output] = {std::ssize(is_variable)};
    is_variable.push_back(std::ranges::any_of(all_read_by(node), varies));
  }
  return is_variable;
}

void Segmenter::trace_back(const std::vector<bool>& is_variable) {
  const std::vector<Node>& nodes = model_.graph.nodes;
  std::vector<bool> is_layer(nodes.size());
  for (const Cut& cut : cuts_) {
    for (const int64_t place : cut.layers) is_layer[place] = true;
  }
  const GraphIndex index(model_.graph);
  NameSet between_steps;
  for (int64_t place = std::ssize(nodes); place-- > 0;) {
    const Node& node = nodes[place];
    bool ends_a_step = false;
    int64_t needed_at = is_layer[place] ? place : kBeforeAll;
    for (const std::string& output : node.outputs) {
      ends_a_step = ends_a_step || between_steps.contains(output);
      needed_at = std::max(needed_at, flows_.at(output).needed_at);
    }
    if (needed_at == kBeforeAll || !is_variable[place]) continue;
    if (ends_a_step || is_layer[place]) {
      std::ranges::move(read_by_step(model_, index, node),
                        std::inserter(between_steps, between_steps.end()));
    }
    for (const std::string& output : node.outputs) flows_.at(output).may_cross = ends_a_step;
    // A node whose outputs cannot cross a cut is run on the far side of it.
    if (ends_a_step) needed_at = place;
    for (const std::string& name : all_read_by(node)) {
      if (const auto flow = flows_.find(name); flow != flows_.end()) {
        flow->second.needed_at = std::max(flow->second.needed_at, needed_at);
      }
    }
  }
}

void Segmenter::assign_to_cuts(const std::string& tensor) {
  const Flow& flow = flows_.at(tensor);
  const auto first = std::ranges::upper_bound(cuts_, flow.made_at, {}, &Cut::place);
  const auto end = std::ranges::upper_bound(cuts_, flow.needed_at, {}, &Cut::place);
  if (!flow.may_cross || first >= end) return;
  first->fresh.push_back(tensor);
  if (end != cuts_.end()) end->spent.push_back(tensor);
}

Model Segmenter::leading_to(size_t stop) const {
  return slice(stop == 0 ? 0 : cuts_[stop - 1].place, cuts_[stop].fresh);
}

Model Segmenter::through(size_t stop) const {
  std::vector<std::string> outputs;
  for (const int64_t layer : cuts_[stop].layers) {
    outputs.push_back(model_.graph.nodes[layer].outputs.front());
  }
  return slice(cuts_[stop].place, outputs);
}

Model Segmenter::slice(int64_t from, const std::vector<std::string>& outputs) const {
  Model part{.graph = {.outputs = outputs}, .opset = model_.opset};
  std::set<int64_t> places;
  NameSet seen;
  for (std::vector<std::string> open = outputs; !open.empty();) {
    const std::string tensor = std::move(open.back());
    open.pop_back();
    if (!seen.insert(tensor).second) continue;
    const auto flow = flows_.find(tensor);
    if (flow == flows_.end()) {
      part.graph.constants[tensor] = model_.graph.constants.at(tensor);
    } else if (flow->second.may_cross && flow->second.made_at < from) {
      part.graph.inputs.push_back(tensor);
    } else if (places.insert(flow->second.made_at).second) {
      std::ranges::move(all_read_by(model_.graph.nodes[flow->second.made_at]),
                        std::back_inserter(open));
    }
  }
  for (const int64_t place : places) part.graph.nodes.push_back(model_.graph.nodes[place]);
  copy_types(model_, part);
  return part;
}

}  // namespace wring
