// cut_groups MODEL FOLDER SEED keeps a random half of every group that can be cut. It writes
// cut.onnx and masked.onnx into FOLDER, and prints a JSON account of the groups, and of the costs
// of a run on FOLDER/inputs.npz.
// cut_groups MODEL prints only the seconds that finding the groups takes.
#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <random>

#include "core/base/stopwatch.h"
#include "core/data/npz.h"
#include "core/files/onnx.h"
#include "core/runtime/cost.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "prune/groups.h"

namespace wring {
namespace {

KeptUnits choose_half(const ChannelGroups& groups, uint64_t seed) {
  std::mt19937_64 random(seed);
  KeptUnits kept = all_units(groups);
  for (size_t i = 0; i < kept.size(); ++i) {
    const Group& group = groups.groups[i];
    if (!group.is_prunable()) continue;
    std::vector<double> scores(group.units);
    for (double& score : scores) score = static_cast<double>(random());
    kept[i] = best_units(group, scores, group.units / group.granularity / 2 * group.granularity);
  }
  return kept;
}

Model apply_masks(Model model, const NamedTensors& masks) {
  for (const auto& [name, mask] : masks) {
    Tensor& values = model.graph.constants.at(name);
    values = row_major(values * cast(mask, values.dtype()));
  }
  return model;
}

// Some exporters keep shapes in int32, which count_parameters takes for quantized biases.
int64_t count_int32(const Model& model) {
  int64_t count = 0;
  for (const auto& [name, values] : model.graph.constants) {
    if (values.dtype() == DType::kInt32) count += values.size();
  }
  return count;
}

nlohmann::json cut_half(Model model, const std::filesystem::path& folder, uint64_t seed) {
  const ChannelGroups groups = find_groups(model);
  const KeptUnits kept = choose_half(groups, seed);
  const Model smaller = cut(model, groups, kept);
  save_onnx(smaller, folder / "cut.onnx");
  const Model masked = apply_masks(model, unit_masks(model, groups, kept));
  save_onnx(masked, folder / "masked.onnx");

  nlohmann::json account{{"groups", nlohmann::json::array()}};
  std::vector<int64_t> counts;
  for (const Group& group : groups.groups) {
    counts.push_back(std::ssize(kept[counts.size()]));
    account["groups"].push_back({{"name", group.name},
                                 {"kind", name_of(group.kind)},
                                 {"units", group.units},
                                 {"kept", counts.back()},
                                 {"granularity", group.granularity},
                                 {"whole_because", group.whole_because}});
  }
  const NamedTensors inputs = read_npz(folder / "inputs.npz");
  // The masked model's, since values decide the length of synthesized speech.
  const CutCost cost(model, groups, count_multiply_adds(masked, inputs));
  int64_t multiply_adds = 0;
  for (const auto& [node, count] : count_multiply_adds(smaller, inputs)) multiply_adds += count;
  account["predicted"] = {cost.multiply_adds(counts), cost.parameters(counts)};
  account["counted"] = {multiply_adds,
                        count_parameters(smaller) + count_int32(model) - count_int32(smaller)};
  return account;
}

double time_finding(Model model) {
  const Stopwatch clock;
  find_groups(model);
  return clock.seconds();
}

}  // namespace
}  // namespace wring

int main(int count, char** arguments) try {
  if (count != 2 && count != 4) throw std::runtime_error("usage: cut_groups MODEL [FOLDER SEED]");
  const wring::Model model = wring::load_onnx(arguments[1]);
  if (count == 2) {
    fmt::print("{}\n", wring::time_finding(model));
  } else {
    fmt::print("{}\n", wring::cut_half(model, arguments[2], std::stoull(arguments[3])).dump());
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
