#include "compression/prune/subnet_step.h"

#include <algorithm>

#include "compression/model_key.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/npz.h"
#include "core/graph/quantizer.h"
#include "core/runtime/cost.h"
#include "core/runtime/simplify.h"
#include "core/runtime/weights.h"
#include "prune/subnet.h"

namespace wring {
namespace {

using enum SliceRequest::Axis;

// {output, input}; or one ratio, or a list of two, by axis, in which null keeps an axis whole.
void read_requests(const std::string& pattern, const Settings& entry,
                   std::vector<SliceRequest>& requests) {
  const size_t known = requests.size();
  const auto add = [&](SliceRequest::Axis axis, const Settings& value) {
    requests.push_back({pattern, axis, value.real(1), value.where()});
  };
  if (entry.is_mapping()) {
    if (entry["output"].present()) add(kOutput, entry["output"]);
    if (entry["input"].present()) add(kInput, entry["input"]);
  } else if (const std::vector<Settings> ratios = entry.items(); ratios.size() <= 2) {
    for (size_t axis = 0; axis < ratios.size(); ++axis)
      add(axis == 0 ? kFirst : kSecond, ratios[axis]);
  }
  if (requests.size() == known) {
    entry.fail(
        "give {output: RATIO, input: RATIO}, or a ratio for axis 0, or a list for axes 0 and 1");
  }
}

NamedTensors read_supernet(const ModelFile& file) {
  if (file.path.extension() == ".npz") return read_npz(file.path);
  Model supernet = load_model(file);
  widen_to_float32(supernet);
  separate_weights(supernet);  // exporters hide equal weights behind Identity nodes
  NamedTensors weights;
  for_each_graph(supernet.graph, [&](Graph& graph) { weights.merge(graph.constants); });
  return weights;
}

class SubnetStep : public Step {
 public:
  explicit SubnetStep(const Settings& keys) {
    for (const std::string& pattern : keys["weights"].keys()) {
      read_requests(pattern, keys["weights"][pattern], requests_);
    }
    const Settings supernet = keys["supernet"];
    if (requests_.empty() && !supernet.present()) {
      keys.fail("say what to keep, as in `weights: {conv1.weight: {output: 0.5}}`");
    }
    if (!supernet.present()) return;
    supernet_where_ = supernet.where();
    const ModelFile file = read_model_key(supernet);
    in_context(supernet_where_, [&] { supernet_ = read_supernet(file); });
  }

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    const std::vector<std::string> missing = take_values(model);
    if (!missing.empty()) {
      log_warning(fmt::format("{}: it lacks {}; the model's own values stay", supernet_where_,
                              join(missing, 8)));
    }
    StepOutcome outcome = narrow(model);
    return {.summary = outcome.summary,
            .layers = std::move(outcome.layers),
            .learns_anew = supernet_.has_value()};
  }

  StepOutcome run(Model& model, const StepContext& /*context*/) const override {
    OutcomeTable table{"not_in_supernet", {"weight"}};
    for (const std::string& name : take_values(model)) table.rows.push_back({name});
    StepOutcome outcome = narrow(model);
    if (supernet_) outcome.tables.push_back(std::move(table));
    return outcome;
  }

 private:
  std::vector<std::string> take_values(Model& model) const {
    std::vector<std::string> missing;
    if (!supernet_) return missing;
    in_context(supernet_where_, [&] {
      for_each_node(model.graph, [](const Node& node) {
        if (!is_quantizer(node)) return;
        throw InputError("new weights would not fit the model's grids; quantize after this step");
      });
      missing = take_weights(model, *supernet_);
    });
    return missing;
  }

  StepOutcome narrow(Model& model) const {
    const ChannelGroups groups = find_groups(model);
    const KeptUnits kept = leading_units(model, groups, requests_);
    Model narrowed = cut(model, groups, kept);
    StepOutcome outcome;
    for (size_t index = 0; index < kept.size(); ++index) {
      const Group& group = groups.groups[index];
      const bool is_cut = std::ssize(kept[index]) < group.units;
      outcome.layers.push_back(
          {group.name, name_of(group.kind), is_cut,
           is_cut ? fmt::format("keeps {} of {} units", kept[index].size(), group.units)
           : group.is_prunable() ? "no ratio narrows it"
                                 : group.whole_because});
    }
    OutcomeTable table{"weights", {"weight", "before", "after"}};
    for (const auto& [name, after] : narrowed.graph.constants) {
      const auto before = model.graph.constants.find(name);
      if (before == model.graph.constants.end() || before->second.shape() == after.shape())
        continue;
      table.rows.push_back({name, before->second.shape(), after.shape()});
    }
    outcome.tables.push_back(std::move(table));
    outcome.summary = fmt::format("narrowed {} of {} groups, to {} of {} parameters{}",
                                  std::ranges::count_if(outcome.layers, &LayerOutcome::compressed),
                                  kept.size(), count_parameters(narrowed), count_parameters(model),
                                  supernet_ ? ", with the super-network's values" : "");
    model = std::move(narrowed);
    return outcome;
  }

  std::vector<SliceRequest> requests_;
  std::optional<NamedTensors> supernet_;
  std::string supernet_where_;
};

}  // namespace

std::unique_ptr<Step> make_subnet_step(const Settings& settings, const Target& /*target*/) {
  return std::make_unique<SubnetStep>(settings);
}

}  // namespace wring
