#include "compression/prune/prune_sensitivity.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <set>

#include "compression/scoring.h"
#include "core/base/context.h"
#include "core/base/digest.h"
#include "core/base/mapped_file.h"
#include "core/base/random.h"

namespace wring {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFormat = 2;
constexpr double kWorstNoise = 1e30;  // JSON has no infinity
constexpr const char* kRemedy = "remove `file` to measure afresh";

// As a file of that format has it.
std::string digest_of_weights(const Model& model, const ChannelGroups& groups,
                              int format = kFormat) {
  std::set<std::string> constants;
  for (const Group& group : groups.groups) {
    for (const Member& member : group.members) constants.insert(member.constant);
  }
  uint64_t digest = 0;
  for (const std::string& name : constants) {
    const std::vector<float> values = model.graph.constants.at(name).to_vector<float>();
    if (format == 1) {
      for (const float value : values) digest = random_bits(digest, std::bit_cast<uint32_t>(value));
    } else {
      const std::span bytes = std::as_bytes(std::span(values));
      digest = digest_of({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, digest);
    }
  }
  return digest_text(digest);
}

Sensitivity parse(const Json& file) {
  if (file.at("format") != 1 && file.at("format") != kFormat) {
    throw InputError("it has format {}, and this version of wring reads up to {}; {}",
                     file.at("format").dump(), kFormat, kRemedy);
  }
  Sensitivity result{
      .model = file.at("model"), .criterion = file.at("criterion"), .metric = file.at("metric")};
  result.format = file.at("format");
  for (const Json& group : file.at("groups")) {
    Sensitivity::Curve& curve = result.curves[group.at("name")];
    curve.units = group.at("units");
    for (const Json& point : group.at("points")) {
      const int64_t kept = point.at("kept");
      if (kept < 1 || kept >= curve.units) {
        throw InputError("group {} cannot keep {} of {} units; {}", group.at("name").dump(), kept,
                         curve.units, kRemedy);
      }
      curve.points[kept] = {point.at("noise"), point.at("drop")};
    }
  }
  return result;
}

}  // namespace

Sensitivity read_sensitivity(const Settings& path) {
  const std::filesystem::path file = path.path();
  std::string text;
  in_context(path.where(), [&] { text = MappedFile(file).bytes(); });
  const std::string where = path.where() + ": " + file.string();
  Sensitivity result;
  try {
    in_context(where, [&] { result = parse(Json::parse(text)); });
  } catch (const Json::exception& error) {
    throw InputError("{}: this is not a whole sensitivity file of the `prune` step ({}); {}", where,
                     error.what(), kRemedy);
  }
  result.where = where;
  return result;
}

std::string to_json(const Sensitivity& sensitivity) {
  Json groups = Json::array();
  for (const auto& [name, curve] : sensitivity.curves) {
    Json points = Json::array();
    for (const auto& [kept, point] : curve.points) {
      points.push_back({{"kept", kept}, {"noise", point.noise}, {"drop", point.drop}});
    }
    groups.push_back({{"name", name}, {"units", curve.units}, {"points", points}});
  }
  const Json file{{"format", kFormat},
                  {"model", sensitivity.model},
                  {"criterion", sensitivity.criterion},
                  {"metric", sensitivity.metric},
                  {"groups", groups}};
  return file.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

OutcomeTable to_table(const Sensitivity& sensitivity, const ChannelGroups& groups) {
  OutcomeTable table{"sensitivity", {"group", "units", "kept", "noise", "drop"}};
  for (const Group& group : groups.groups) {
    const auto curve = sensitivity.curves.find(group.name);
    if (curve == sensitivity.curves.end()) continue;
    for (const auto& [kept, point] : curve->second.points) {
      table.rows.push_back({group.name, group.units, kept, point.noise, point.drop});
    }
  }
  return table;
}

GroupTrials::GroupTrials(const Model& model, const ChannelGroups& groups,
                         const std::vector<Leeway>& leeway, const SensitivityOptions& options)
    : model_(model), groups_(groups), earlier_(options.earlier) {
  const Sensitivity known = earlier_.value_or(Sensitivity());
  for (const auto& [name, curve] : known.curves) {
    const auto group = std::ranges::find(groups.groups, name, &Group::name);
    if (group != groups.groups.end() && group->units == curve.units) continue;
    throw InputError("{}: it was made for another model, which has a group '{}' of {} units; {}",
                     known.where, name, curve.units, kRemedy);
  }
  for (size_t at = 0; at < groups.groups.size(); ++at) {
    const Group& group = groups.groups[at];
    const std::vector<int64_t> allowed = allowed_counts(group, 1);
    if (leeway[at].fixed || allowed.size() == 1) continue;
    std::set<int64_t> counts;
    for (const double ratio : options.ratios) {
      counts.insert(std::min(count_for_ratio(group, ratio, 1), allowed[allowed.size() - 2]));
    }
    const auto curve = known.curves.find(group.name);
    for (const int64_t count : counts) {
      if (curve == known.curves.end() || !curve->second.points.contains(count))
        trials_.emplace_back(at, count);
    }
  }
}

void GroupTrials::check_weights() const {
  if (earlier_ && earlier_->model != digest_of_weights(model_, groups_, earlier_->format)) {
    throw InputError("{}: it was made for another model, of the same shape but other weights; {}",
                     earlier_->where, kRemedy);
  }
}

Sensitivity GroupTrials::run(const UnitScores& scores, Criterion criterion,
                             const StepContext& context) const {
  const std::string name = criterion_names()[static_cast<size_t>(criterion)];
  Sensitivity result =
      earlier_.value_or(Sensitivity{.criterion = name, .metric = context.scoring_metric.name});
  result.model = digest_of_weights(model_, groups_);
  if (result.criterion != name) {
    throw InputError("{}: it was made with `criterion: {}`, not {}; set that, or {}", result.where,
                     result.criterion, name, kRemedy);
  }
  if (trials_.empty()) return result;
  if (result.metric != context.scoring_metric.name) {
    throw InputError("{}: its drops are of {}, so those of {} cannot be added to it; {}",
                     result.where, result.metric, context.scoring_metric.name, kRemedy);
  }

  const Scoring scoring(model_, context);
  const std::vector<Tensors> verdicts =
      context.worker.map("measuring sensitivity", trial_count(), [&](int64_t trial, Worker& alone) {
        const auto [group, count] = trials_[trial];
        KeptUnits kept = all_units(groups_);
        kept[group] = best_units(groups_.groups[group], scores[group], count);
        const Verdict verdict = scoring.judge(cut(model_, groups_, kept), alone);
        return Tensors{Tensor::scalar(std::min(verdict.noise, kWorstNoise)),
                       Tensor::scalar(std::min(verdict.drop, kWorstNoise))};
      });
  for (size_t trial = 0; trial < trials_.size(); ++trial) {
    const auto [group, count] = trials_[trial];
    Sensitivity::Curve& curve = result.curves[groups_.groups[group].name];
    curve.units = groups_.groups[group].units;
    curve.points[count] = {verdicts[trial][0].item<double>(), verdicts[trial][1].item<double>()};
  }
  return result;
}

std::vector<LossCurve> loss_curves(const Sensitivity& sensitivity, const ChannelGroups& groups) {
  std::vector<LossCurve> curves;
  for (const Group& group : groups.groups) {
    std::map<int64_t, double> measured;
    if (const auto curve = sensitivity.curves.find(group.name); curve != sensitivity.curves.end()) {
      for (const auto& [kept, point] : curve->second.points) measured[kept] = point.noise;
    }
    curves.push_back(loss_from_measurements(measured, group.units));
  }
  return curves;
}

}  // namespace wring
