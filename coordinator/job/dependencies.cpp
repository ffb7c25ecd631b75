#include "coordinator/job/dependencies.h"

#include <fmt/ranges.h>
#include <fmt/std.h>

#include <set>
#include <sstream>

#include "coordinator/job/job.h"
#include "coordinator/verdict/evaluation.h"
#include "core/base/text.h"
#include "quant/target.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

Dependency plainly(const std::string& text) { return {text, text}; }

class Finder {
 public:
  Finder(const Job& job, const DependencyTerms& terms) : job_(job), terms_(terms) {}

  Dependencies of_step(size_t index) {
    const NamedStep& step = job_.recipe.steps[index];
    const StepPlan& plan = job_.plans[index];
    Dependencies found{{"its settings", plainly(step.kind + "\n")}};
    add_settings(*step.settings, files_behind, found.begin()->second);
    if (plan.revision > 1) found[kRevisionSubject] = plainly(std::to_string(plan.revision));
    if (plan.calibration_passes > 0 || !plan.summary_without_data.empty() || plan.scores) {
      add_split("calibration", job_.data.calibration.get(), found);
    }
    std::string metrics;
    if (plan.trains) {
      add_split(has_split("train") ? "train" : "calibration", job_.data.train.get(), found);
      add_split("tune", job_.data.tune.get(), found);
      if (job_.data.tune) metrics = describe(job_.data.tune_metrics);
    }
    if (plan.scores) {
      add_split(has_split("tune") ? "tune" : "calibration", job_.data.scoring.get(), found);
      metrics += describe(job_.data.scoring_metric);
    }
    if (plan.scores || (plan.trains && job_.data.tune)) found["the metrics"] = plainly(metrics);
    return found;
  }

  Dependencies of_evaluation() {
    Dependencies found{{"the metrics", plainly(describe(options_of(job_.assessment.metrics)))},
                       {"format", plainly(job_.recipe.output_files.format->name)}};
    if (const ModelFile& model = job_.recipe.model; model.format->companions != nullptr) {
      found["the tokenizer or chat template"] =
          plainly(terms_.digest_named(model.format->companions(model)));
    }
    if (const std::optional<ModelFile>& given = job_.recipe.compressed) {
      found["the compressed model"] = plainly(terms_.digest_named(model_files(*given)));
    }
    if (const std::string& source = job_.assessment.source; has_split(source)) {
      add_split(source, job_.assessment.data.get(), found);
    }
    return found;
  }

  Dependencies of_all() const {
    std::string model = terms_.digest_named(model_files(job_.recipe.model));
    // A Paddle model's sizes may have given way to the data's.
    for (const std::string& input : job_.model.graph.inputs) {
      model += fmt::format(" {}", known_shape(job_.model, input));
    }
    Dependencies found{{"the model", plainly(model)},
                       {"target", plainly(job_.recipe.target->name)},
                       {"seed", plainly(std::to_string(job_.recipe.seed))},
                       {"tf32", plainly(fmt::to_string(job_.recipe.hardware.tf32))}};
    if (const std::string& precision = job_.recipe.hardware.precision; precision != "auto") {
      found["precision"] = plainly(precision);
    }
    return found;
  }

 private:
  bool has_split(const std::string& name) const { return job_.recipe.splits.contains(name); }

  void add_settings(const Settings& part, Paths (*files_of)(const fs::path&),
                    Dependency& to) const {
    std::map<fs::path, std::string> digests;
    for (const fs::path& path : paths_in(part)) digests[path] = terms_.digest_named(files_of(path));
    const auto by_content = [&](const fs::path& path) { return digests.at(path); };
    to.given += terms_.spell(part, by_content, /*only_written=*/true);
    to.all += terms_.spell(part, by_content, /*only_written=*/false);
  }

  std::string describe(const MetricOptions& metric) const {
    const auto& [name, output, labels, ignore_label, label_offset, command, higher_is_better,
                 box_format, timeout] = metric;
    Paths programs(command.begin(), command.end());
    std::erase_if(programs, [](const fs::path& word) { return !word.is_absolute(); });
    return fmt::format("{} {:?} {:?} {} {} {} {} {} {}\n", name, output, labels, ignore_label,
                       label_offset, command, terms_.digest_named(programs), higher_is_better,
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
    Dependency& split = place->second;
    if (is_new) {
      for (const Settings& part : job_.recipe.splits.at(name).settings) {
        add_settings(part, [](const fs::path& path) { return Paths{path}; }, split);
      }
      const std::string samples =
          terms_.digest_samples([&](const FileVisitor& visit) { data->for_each_file(visit); });
      split.given += samples;
      split.all += samples;
    }
    found["data." + name] = split;
  }

  const Job& job_;
  const DependencyTerms& terms_;
  std::map<std::string, Dependency> splits_;
};

std::multiset<std::string> lines_of(const std::string& text) {
  std::multiset<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.insert(line);
  return lines;
}

}  // namespace

bool has_lines_of(const std::string& whole, const std::string& part) {
  return std::ranges::includes(lines_of(whole), lines_of(part));
}

bool Dependency::agrees_with(const Dependency& other) const {
  return has_lines_of(all, other.given) && has_lines_of(other.all, given);
}

std::vector<Dependencies> find_dependencies(const Job& job, const DependencyTerms& terms) {
  Finder finder(job, terms);
  std::vector<Dependencies> stages;
  stages.reserve(job.plans.size() + 1);
  for (size_t step = 0; step < job.plans.size(); ++step) stages.push_back(finder.of_step(step));
  stages.push_back(finder.of_evaluation());
  stages.front().merge(finder.of_all());
  if (!job.build.empty()) stages.front()["the build of wring"] = plainly(job.build);
  return stages;
}

std::vector<Dependencies> find_dependencies(const Job& job) {
  const auto shared = [&](const auto& files) { return share_digest(job.team, files); };
  return find_dependencies(job, {shared, shared, SettingsDocument::as_lines});
}

std::string describe_differences(const Dependencies& before, const Dependencies& now) {
  Dependencies either = before;
  either.insert(now.begin(), now.end());
  std::vector<std::string> names;
  for (const auto& [name, value] : either) {
    const bool agree =
        before.contains(name) && now.contains(name) && value.agrees_with(now.at(name));
    if (!agree) names.push_back(name);
  }
  return join(names);
}

}  // namespace wring
