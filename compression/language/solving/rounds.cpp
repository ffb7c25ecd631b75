#include "compression/language/solving/rounds.h"

#include <algorithm>
#include <unordered_map>

#include "core/graph/index.h"

namespace wring {
namespace {

// By depth, which is the most solved layers on any way to a layer: its place, and its input.
using Depths = std::vector<std::vector<std::pair<size_t, std::string>>>;

Depths sort_by_depth(const Graph& graph, const std::vector<LayerToPack>& layers) {
  Depths found;
  std::unordered_map<std::string, size_t> depths;  // by tensor
  size_t next = 0;
  for (const Node& node : graph.nodes) {
    size_t depth = 0;
    for (const std::string& input : node.inputs) depth = std::max(depth, depths[input]);
    for (const std::string& input : captured_inputs(node)) depth = std::max(depth, depths[input]);
    if (next < layers.size() && layers[next].name == node.name) {
      if (is_solved(layers[next])) {
        found.resize(std::max(found.size(), ++depth));
        found[depth - 1].emplace_back(next, node.inputs[0]);
      }
      ++next;
    }
    for (const std::string& output : node.outputs) depths[output] = depth;
  }
  return found;
}

}  // namespace

std::vector<Round> find_rounds(const Graph& graph, const std::vector<LayerToPack>& layers) {
  constexpr int64_t kMostGramEntries = int64_t{1} << 24U;
  std::vector<Round> rounds;
  for (const auto& level : sort_by_depth(graph, layers)) {
    int64_t entries = kMostGramEntries;
    std::string last_input;
    for (const auto& [place, input] : level) {
      if (const int64_t columns = layers[place].weight.dim(1); input != last_input) {
        entries += columns * columns;
        if (entries > kMostGramEntries) {
          rounds.emplace_back();
          entries = columns * columns;
        }
      }
      last_input = input;
      rounds.back().push_back(place);
    }
  }
  return rounds;
}

bool needs_reference(const std::vector<LayerToPack>& layers) {
  return std::ranges::any_of(layers, [](const LayerToPack& layer) {
    return layer.settings.format->bits_per_weight() < 8;
  });
}

// The two models route different tokens to an expert. A tied head must stay near its table.
LayerAim aim_of(const LayerToPack& layer) {
  if (layer.role == LayerRole::kExpert || !layer.tied.empty()) return LayerAim::kNone;
  return layer.sum.empty() ? LayerAim::kInput : LayerAim::kSum;
}

}  // namespace wring
