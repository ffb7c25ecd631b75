#include "quant/calibrate/calibrator_trial.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "quant/calibrate/activation_grids.h"
#include "quant/calibrate/calibrator.h"

namespace wring {
namespace {

// Grids whose ends differ by less than this share of their span are tried as one.
constexpr double kAlike = 0.03;

struct Trial {
  std::string calibrator;
  Grid grid;
  std::vector<std::string> errors;  // a tensor for each layer that reads it
};
using TrialsByTensor = std::map<std::string, std::vector<Trial>>;

// The default calibrator's comes first, and so wins a tie.
std::vector<Trial> distinct_grids(const std::string& tensor, LayerSettings settings,
                                  const PlacementInput& input, const Observations& seen) {
  std::vector<std::string> names = calibrator_names();
  std::ranges::stable_partition(
      names, [](const std::string& name) { return name == LayerSettings().calibrator; });
  std::vector<Trial> trials;
  for (const std::string& name : names) {
    settings.calibrator = name;
    const Grid grid = fit_grid(calibrated_range(tensor, settings, input, seen),
                               grid_format(settings, input.target));
    const Interval span = grid.span();
    const bool is_new = std::ranges::all_of(trials, [&](const Trial& trial) {
      const Interval other = trial.grid.span();
      return std::abs(span.low - other.low) + std::abs(span.high - other.high) >
             kAlike * (span.high - span.low);
    });
    if (is_new) trials.push_back({name, grid});
  }
  return trials;
}

// Layers are linear, so the error in one's output is what it makes, without its bias, of the error
// in its input. Returns the name of that.
std::string add_probe(Node layer, const Grid& grid, Graph& graph, NameMaker& names) {
  const std::string input = layer.inputs[0];
  const std::string rounded = names.make(input + "/rounded");
  add_quantizer(graph, names, input, rounded, as_quantizer(grid, Ranging::kFixed));
  layer.inputs = {names.make(input + "/error"), layer.inputs[1]};
  graph.nodes.push_back({names.make(rounded + "/Sub"), "Sub", {rounded, input}, {layer.inputs[0]}});
  layer.name = names.make(layer.name + "/probe");
  layer.outputs = {names.make(layer.outputs[0] + "/error")};
  return graph.nodes.emplace_back(std::move(layer)).outputs[0];
}

// Beside each layer, so that its input need not be kept.
Model with_probes(const PlacementInput& input, TrialsByTensor& trials,
                  std::vector<StatsRequest>& requests) {
  Model model = input.model;
  NameMaker names(model.graph);
  for_each_graph(model.graph, [&](Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      const auto found = trials.find(node.input(0));
      const auto layer = find_layer(node, input.index);
      const auto axis = layer ? layer->data_axis() : std::nullopt;
      for (Trial& trial : found != trials.end() && axis ? found->second : std::span<Trial>()) {
        const std::string& error =
            trial.errors.emplace_back(add_probe(node, trial.grid, graph, names));
        requests.push_back(
            {.tensor = error, .histogram = false, .channel_axis = axis, .channel_spread = true});
      }
      graph.nodes.push_back(std::move(node));
    }
  });
  return model;
}

double squared_error(const Trial& trial, const StatsByTensor& stats) {
  double total = 0;
  for (const std::string& tensor : trial.errors) {
    for (const ExactSum& sum : stats.at(tensor).channel_square_sums) total += sum.value();
  }
  return total;
}

}  // namespace

void choose_calibrators(const Placement& placement, const PlacementInput& input,
                        const Collect& collect, Observations& seen) {
  bool is_asked_for = false;
  TrialsByTensor trials;
  for (const auto& [tensor, placed] : placement.tensors) {
    if (placed.settings.calibrator != kMeasuredCalibrator) continue;
    is_asked_for = true;
    const auto stats = seen.stats.find(tensor);
    if (stats == seen.stats.end() || !unfitness(stats->second).empty()) continue;
    std::vector<Trial> grids = distinct_grids(tensor, placed.settings, input, seen);
    if (grids.size() > 1) trials[tensor] = std::move(grids);
  }
  if (!is_asked_for) return;

  std::vector<StatsRequest> requests;
  const Model probed = with_probes(input, trials, requests);
  const StatsByTensor stats = collect(probed, requests);
  for (const auto& [tensor, grids] : trials) {
    const auto error = [&](const Trial& trial) { return squared_error(trial, stats); };
    seen.calibrators[tensor] = std::ranges::min(grids, {}, error).calibrator;
  }
}

}  // namespace wring
