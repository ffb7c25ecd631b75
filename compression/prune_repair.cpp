#include "compression/prune_repair.h"

#include <algorithm>
#include <set>

#include "compression/layer_moments.h"
#include "core/base/random.h"
#include "core/graph/mask.h"
#include "prune/repair.h"
#include "worker/worker.h"

namespace wring {
namespace {

using Stage = std::vector<LayerFit>;

struct RepairPlan {
  std::vector<RepairedLayer> layers;
  std::vector<Stage> stages;
};

// Runs of about equal length, or shorter ones to fit the memory.
std::vector<Stage> split_into_stages(Stage fits, const RepairOptions& options) {
  std::vector<Stage> stages;
  int64_t bytes = 0;
  const auto run_of = [&](size_t fit) { return fit * options.passes / fits.size(); };
  for (size_t at = 0; at < fits.size(); ++at) {
    const int64_t own = fits[at].moment_bytes();
    if (at == 0 || run_of(at) != run_of(at - 1) || bytes + own > options.most_bytes) {
      stages.emplace_back();
      bytes = 0;
    }
    bytes += own;
    stages.back().push_back(std::move(fits[at]));
  }
  return stages;
}

RepairPlan plan_repair(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                       const RepairOptions& options) {
  const GraphIndex index(model.graph);
  const NamedTensors masks = find_masks(model);
  std::set<std::string> masked;
  for (const Group& group : groups.groups) {
    for (const Member& member : group.members) {
      const auto mask = masks.find(member.constant);
      if (member.role != MemberRole::kInput || mask == masks.end()) continue;
      if (std::ranges::count(mask->second.values<bool>(), false) > 0) masked.insert(member.node);
    }
  }
  const auto inputs = kept_inputs(groups, kept);
  RepairPlan plan;
  Stage fits;
  for (const Node& node : model.graph.nodes) {
    if (!inputs.contains(node.name)) continue;
    auto fit = LayerFit::of(node, index, inputs.at(node.name), options.most_bytes);
    if (masked.contains(node.name)) fit = "its weights are masked";
    plan.layers.push_back({node.name, std::ssize(inputs.at(node.name))});
    if (const auto* reason = std::get_if<std::string>(&fit)) {
      plan.layers.back().reason = *reason;
    } else {
      fits.push_back(std::get<LayerFit>(std::move(fit)));
    }
  }
  plan.stages = split_into_stages(std::move(fits), options);
  return plan;
}

// One pass. Returns a solution for each fit.
std::vector<Tensors> solve_stage(const Stage& stage, Model current, Model original, uint64_t seed,
                                 const Dataset& data, Worker& worker) {
  std::vector<MomentsRequest> requests;
  for (const LayerFit& fit : stage) {
    requests.push_back({fit.add_probes(current, original), fit.probe_weight_shape()});
  }
  const std::vector<LayerMoments> moments =
      gather_moments(current, &original, requests, data, seed, worker);
  return worker.map("repairing", std::ssize(stage),
                    [&](int64_t fit, Worker& /*alone*/) { return stage[fit].solve(moments[fit]); });
}

}  // namespace

std::vector<RepairedLayer> repair(Model& model, ChannelGroups& groups, const KeptUnits& kept,
                                  const RepairOptions& options, const Dataset& data,
                                  Worker& worker) {
  RepairPlan plan = plan_repair(model, groups, kept, options);
  const Model original = model;
  const NamedTensors masks = find_masks(model);
  Model current = model;  // as the cut model will be, up to the layers that are not yet refitted
  for (size_t at = 0; at < plan.stages.size(); ++at) {
    const Stage& stage = plan.stages[at];
    const std::vector<Tensors> solutions =
        solve_stage(stage, current, original, random_bits(options.seed, at), data, worker);
    for (size_t fit = 0; fit < stage.size(); ++fit) {
      RepairedLayer& layer =
          *std::ranges::find(plan.layers, stage[fit].layer(), &RepairedLayer::name);
      if (solutions[fit].empty()) {
        layer.reason = "the calibration data gave it no inputs, or some that are not finite";
      } else {
        layer.refitted = stage[fit].refitted_inputs();
        stage[fit].apply(solutions[fit], model);
        stage[fit].apply(solutions[fit], current);
      }
      stage[fit].disconnect(current);
    }
  }
  if (!masks.empty()) add_masks(model, masks);
  if (model.graph.constants.size() != original.graph.constants.size()) groups = find_groups(model);
  return std::move(plan.layers);
}

int count_repair_passes(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                        const RepairOptions& options) {
  return static_cast<int>(plan_repair(model, groups, kept, options).stages.size());
}

}  // namespace wring
