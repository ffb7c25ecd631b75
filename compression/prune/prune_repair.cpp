#include "compression/prune/prune_repair.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "compression/layerwise/layer_moments.h"
#include "core/base/random.h"
#include "core/graph/mask.h"
#include "core/graph/spill.h"
#include "core/runtime/cost.h"
#include "prune/repair.h"
#include "worker/pass/resumable.h"
#include "worker/worker.h"

namespace wring {
namespace {

using Stage = std::vector<LayerFit>;

struct RepairPlan {
  std::vector<RepairedLayer> layers;
  std::vector<Stage> stages;
  int64_t bytes_in_memory = kActivationBytesInMemory;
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

// Of each layer, over all the data. Without any, every layer counts as having plenty.
std::map<std::string, double> multiply_adds_over(const Model& model, const Dataset* data) {
  std::map<std::string, double> totals;
  if (data == nullptr) return totals;
  const Batch first = data->read(0);
  const double batches =
      static_cast<double>(data->sample_count()) / static_cast<double>(first.samples);
  for (const auto& [layer, count] : count_multiply_adds(model, first.inputs)) {
    totals[layer] = static_cast<double>(count) * batches;
  }
  return totals;
}

RepairPlan plan_repair(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                       const RepairOptions& options, const Dataset* data) {
  const std::map<std::string, double> work = multiply_adds_over(model, data);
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
    auto fit =
        LayerFit::of(node, index, inputs.at(node.name),
                     work.contains(node.name) ? work.at(node.name) : HUGE_VAL, options.most_bytes);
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

// Returns a solution for each fit.
std::vector<Tensors> solve_stage(const Stage& stage, Sweep& sweep, size_t stop, uint64_t seed,
                                 Worker& worker) {
  Sweep::Slices slices = sweep.move_to(stop);
  NameMaker names(slices.model.graph);
  std::vector<MomentsRequest> requests;
  for (const LayerFit& fit : stage) {
    const auto [probe, sum] =
        fit.add_probes(slices.model, slices.reference ? &*slices.reference : nullptr, names);
    requests.push_back({probe, fit.probe_weight_shape(),
                        fit.substitutes() ? MomentsAim::kNone : MomentsAim::kOutput, sum});
  }
  const std::vector<LayerMoments> moments =
      gather_moments(sweep, std::move(slices), requests, seed);
  return worker.map("repairing", std::ssize(stage),
                    [&](int64_t fit, Worker& /*alone*/) { return stage[fit].solve(moments[fit]); });
}

void put_away_weight(const LayerFit& fit, ConstantEditor& constants, Spill& spill) {
  Tensor values = constants.get(fit.weight());
  spill.move_out({&values});
  constants.set(fit.weight(), values);
}

void refit_stages(RepairPlan& plan, Model& model, const Model& original, uint64_t seed,
                  const Dataset& data, Worker& worker) {
  std::vector<Stop> stops;
  bool needs_original = false;
  for (const Stage& stage : plan.stages) {
    Stop& stop = stops.emplace_back();
    for (const LayerFit& fit : stage) {
      stop.push_back(fit.layer());
      if (!fit.sum().empty()) stop.push_back(fit.sum());
      needs_original = needs_original || !fit.substitutes();
    }
  }
  // Its own copy becomes as the cut model will be, up to the layers that are not yet refitted.
  Sweep sweep("repairing", model, needs_original ? &original : nullptr, stops, data, worker,
              plan.bytes_in_memory);
  Spill spill;
  const auto put_away_solutions = [&](std::vector<Tensors>& solutions) {
    std::vector<Tensor*> all;
    for (Tensors& solution : solutions) {
      for (Tensor& part : solution) all.push_back(&part);
    }
    spill.move_out(all);
  };
  ConstantEditor constants(model);
  auto layer = plan.layers.begin();
  for (size_t at = 0; at < plan.stages.size(); ++at) {
    const Stage& stage = plan.stages[at];
    // As a whole, so that the journal does not keep the moments.
    const std::vector<Tensors> solutions = recall(
        worker.journal(), "a stage of repair",
        [&] { return solve_stage(stage, sweep, at, random_bits(seed, at), worker); },
        put_away_solutions);
    for (size_t fit = 0; fit < stage.size(); ++fit) {
      layer = std::ranges::find(layer, plan.layers.end(), stage[fit].layer(), &RepairedLayer::name);
      if (solutions[fit].empty()) {
        layer->reason = "the calibration data gave it no inputs, or some that are not finite";
      } else {
        layer->refitted = stage[fit].refitted_inputs();
        layer->is_substituted = stage[fit].substitutes();
        stage[fit].apply(solutions[fit], constants);
        stage[fit].apply(solutions[fit], sweep.constants());
        put_away_weight(stage[fit], constants, spill);
      }
      stage[fit].disconnect(sweep.constants());
      put_away_weight(stage[fit], sweep.constants(), spill);
    }
  }
}

}  // namespace

std::vector<RepairedLayer> repair(Model& model, ChannelGroups& groups, const KeptUnits& kept,
                                  const RepairOptions& options, const Dataset& data,
                                  Worker& worker) {
  RepairPlan plan = plan_repair(model, groups, kept, options, &data);
  const size_t constants = model.graph.constants.size();
  const NamedTensors masks = find_masks(model);
  refit_stages(plan, model, model, options.seed, data, worker);
  if (!masks.empty()) add_masks(model, masks);
  if (model.graph.constants.size() != constants) groups = find_groups(model);
  return std::move(plan.layers);
}

std::vector<RepairedLayer> refit_readers(Model& model, const Model& original,
                                         const std::vector<std::vector<ResidualLayer>>& runs,
                                         const RepairOptions& options, const Dataset& data,
                                         Worker& worker) {
  RepairPlan plan{.bytes_in_memory = kRepairBytesInMemory};
  const GraphIndex index(model.graph);
  for (const std::vector<ResidualLayer>& run : runs) {
    Stage fits;
    for (const ResidualLayer& reader : run) {
      const auto weights = static_cast<double>(index.constant(reader.layer + ".weight")->size());
      auto fit = std::get<LayerFit>(LayerFit::of(*index.producer(reader.layer), index, reader.kept,
                                                 reader.rows * weights,
                                                 std::numeric_limits<int64_t>::max()));
      if (fit.substitutes() && !fit.loses_inputs()) continue;
      fit.forbid_new_bias();
      if (!fit.substitutes()) fit.aim_at_sum(reader.sum);
      plan.layers.push_back({reader.layer, std::ssize(reader.kept)});
      fits.push_back(std::move(fit));
    }
    std::ranges::move(
        split_into_stages(std::move(fits), {.passes = 1, .most_bytes = options.most_bytes}),
        std::back_inserter(plan.stages));
  }
  refit_stages(plan, model, original, options.seed, data, worker);
  return std::move(plan.layers);
}

void add_repairs(const std::vector<RepairedLayer>& layers, StepOutcome& outcome) {
  const auto repaired = std::ranges::count(layers, "", &RepairedLayer::reason);
  outcome.summary += fmt::format("; {} of {} layers repaired", repaired, layers.size());
  OutcomeTable table{"repair", {"layer", "inputs", "refitted", "substituted", "skipped_because"}};
  for (const RepairedLayer& layer : layers) {
    table.rows.push_back(
        {layer.name, layer.inputs, layer.refitted, layer.is_substituted, layer.reason});
  }
  outcome.tables.push_back(std::move(table));
}

UnitScores discounted_by_repair(UnitScores scores, const Model& model, const ChannelGroups& groups,
                                const Dataset& data) {
  const GraphIndex index(model.graph);
  const std::map<std::string, double> work = multiply_adds_over(model, &data);
  std::map<std::string, double> shares;
  for (const Node& node : model.graph.nodes) {
    if (!work.contains(node.name)) continue;
    const auto fit = LayerFit::of(node, index, {}, work.at(node.name), 0);
    if (const auto* own = std::get_if<LayerFit>(&fit)) shares[node.name] = own->share_unrepaired();
  }
  for (size_t group = 0; group < scores.size(); ++group) {
    double worst = 0;
    for (const Member& member : groups.groups[group].members) {
      if (member.role != MemberRole::kInput) continue;
      worst = std::max(worst, shares.contains(member.node) ? shares.at(member.node) : 1);
    }
    for (double& score : scores[group]) score *= worst > 0 ? worst : 1;
  }
  return scores;
}

int count_repair_passes(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                        const RepairOptions& options) {
  return static_cast<int>(plan_repair(model, groups, kept, options, nullptr).stages.size());
}

}  // namespace wring
