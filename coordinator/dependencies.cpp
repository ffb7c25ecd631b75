#include "coordinator/dependencies.h"

#include <fmt/ranges.h>
#include <fmt/std.h>

#include "compression/settings_document.h"
#include "coordinator/evaluation.h"
#include "coordinator/job.h"
#include "core/base/text.h"
#include "quant/target.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

class Finder {
 public:
  Finder(const Job& job, const FileDigester& digester) : job_(job), digester_(digester) {}

  Dependencies of_step(size_t index) {
    const NamedStep& step = job_.recipe.steps[index];
    const StepPlan& plan = job_.plans[index];
    const auto by_content = [&](const fs::path& path) {
      return digester_.of_named(files_behind(path));
    };
    Dependencies found{
        {"its settings",
         step.kind + "\n" + SettingsDocument::filled_in(*step.settings, by_content)}};
    if (plan.calibration_passes > 0 || !plan.summary_without_data.empty() || plan.scores) {
      add_split("calibration", job_.calibration.get(), found);
    }
    if (plan.trains) {
      add_split(has_split("train") ? "train" : "calibration", job_.train.get(), found);
      add_split("tune", job_.tune.get(), found);
      if (job_.tune) found["the metrics"] = describe(job_.tune_metrics);
    }
    if (plan.scores) {
      add_split(has_split("tune") ? "tune" : "calibration", job_.scoring.get(), found);
      found["the metrics"] += describe(job_.scoring_metric);
    }
    return found;
  }

  Dependencies of_evaluation() {
    Dependencies found{
        {"the metrics", describe(options_of(job_.assessment.metrics))},
        {"format", fmt::to_string(fmt::underlying(job_.recipe.output_files.format))}};
    if (const std::string& source = job_.assessment.source; has_split(source)) {
      add_split(source, job_.assessment.data.get(), found);
    }
    return found;
  }

  Dependencies of_all() const {
    std::string model = digester_.of_named(model_files(job_.recipe.model));
    // A Paddle model's sizes may have given way to the data's.
    for (const std::string& input : job_.model.graph.inputs) {
      model += fmt::format(" {}", known_shape(job_.model, input));
    }
    return {{"the model", model},
            {"target", job_.recipe.target->name},
            {"seed", std::to_string(job_.recipe.seed)},
            {"tf32", fmt::to_string(job_.recipe.hardware.tf32)}};
  }

 private:
  bool has_split(const std::string& name) const { return job_.recipe.splits.contains(name); }

  std::string describe(const MetricOptions& metric) const {
    const auto& [name, output, labels, ignore_label, label_offset, command, higher_is_better,
                 box_format] = metric;
    Paths programs(command.begin(), command.end());
    std::erase_if(programs, [](const fs::path& word) { return !word.is_absolute(); });
    return fmt::format("{} {:?} {:?} {} {} {} {} {} {}\n", name, output, labels, ignore_label,
                       label_offset, command, digester_.of_named(programs), higher_is_better,
                       box_format);
  }

  std::string describe(const std::vector<MetricOptions>& metrics) const {
    std::string text;
    for (const MetricOptions& metric : metrics) text += describe(metric);
    return text;
  }

  template <typename Data>
  void add_split(const std::string& name, const Data* data, Dependencies& found) {
    if (data == nullptr) return;
    const auto [place, is_new] = splits_.try_emplace(name);
    std::string& text = place->second;
    if (is_new) {
      for (const Settings& part : job_.recipe.splits.at(name).settings) {
        text += SettingsDocument::filled_in(
            part, [&](const fs::path& path) { return digester_.of_named({path}); });
      }
      text += digester_.of_samples([&](const FileVisitor& visit) { data->for_each_file(visit); });
    }
    found["data." + name] = text;
  }

  const Job& job_;
  const FileDigester& digester_;
  std::map<std::string, std::string> splits_;
};

}  // namespace

std::vector<Dependencies> find_dependencies(const Job& job, const FileDigester& digester) {
  Finder finder(job, digester);
  std::vector<Dependencies> stages;
  stages.reserve(job.plans.size() + 1);
  for (size_t step = 0; step < job.plans.size(); ++step) stages.push_back(finder.of_step(step));
  stages.push_back(finder.of_evaluation());
  stages.front().merge(finder.of_all());
  if (!job.build.empty()) stages.front()["the build of wring"] = job.build;
  return stages;
}

std::vector<Dependencies> find_dependencies(const Job& job) {
  const auto shared = [&](const auto& files) { return share_digest(job.team, files); };
  return find_dependencies(job, {shared, shared});
}

std::string describe_differences(const Dependencies& before, const Dependencies& now) {
  Dependencies different;
  std::ranges::set_symmetric_difference(before, now, std::inserter(different, different.end()));
  std::vector<std::string> names;
  for (const auto& [name, value] : different) names.push_back(name);
  return join(names);
}

}  // namespace wring
