#include "coordinator/dependencies.h"

#include <fmt/ranges.h>
#include <fmt/std.h>
#include <xxhash.h>

#include <fstream>

#include "compression/settings_document.h"
#include "coordinator/evaluation.h"
#include "coordinator/job.h"
#include "core/base/text.h"
#include "quant/target.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// Past this an input is known by its files' sizes and times, since the job may read little of it.
constexpr uintmax_t kMostBytesRead = uintmax_t{1} << 30U;

class Digest {
 public:
  void add(std::string_view bytes) {
    value_ = XXH3_64bits_withSeed(bytes.data(), bytes.size(), value_);
  }

  void add_content(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    while (const std::streamsize count = file.rdbuf()->sgetn(block_.data(), std::ssize(block_))) {
      add({block_.data(), static_cast<size_t>(count)});
    }
  }

  std::string text() const { return fmt::format("{:016x}", value_); }

 private:
  uint64_t value_ = 0;
  std::vector<char> block_ = std::vector<char>(size_t{1} << 18U);
};

std::string digest_of(const std::function<void(const FileVisitor&)>& for_each_file) {
  Digest stamps;
  uintmax_t bytes = 0;
  for_each_file([&](const fs::path& file, const std::string& role) {
    std::error_code absent;
    const uintmax_t size = fs::file_size(file, absent);
    bytes += absent ? 0 : size;
    stamps.add(fmt::format("{} {} {}", role, size,
                           fs::last_write_time(file, absent).time_since_epoch().count()));
  });
  if (bytes > kMostBytesRead) return stamps.text();
  Digest content;
  for_each_file([&](const fs::path& file, const std::string& role) {
    content.add(role);
    if (fs::is_regular_file(file)) content.add_content(file);
  });
  return content.text();
}

std::string digest_of(const std::vector<fs::path>& files) {
  return digest_of([&](const FileVisitor& visit) {
    for (const fs::path& file : files) visit(file, "");
  });
}

std::vector<fs::path> files_if_model(const fs::path& path) {
  try {
    return model_files(locate_model(path));
  } catch (const InputError&) {
    return {};
  }
}

// A step's path names a model, a model's parameters, or some other file. A folder of parameters may
// hold their program too, whose usual file of parameters is then missing.
std::string digest_of_step_path(const fs::path& path) {
  std::vector<fs::path> files = files_if_model(path);
  const auto is_there = [](const fs::path& file) { return fs::exists(file); };
  if (!files.empty() && std::ranges::all_of(files, is_there)) return digest_of(files);
  if (files.empty()) files = {path};
  if (fs::is_directory(path)) files.assign(fs::recursive_directory_iterator(path), {});
  std::ranges::sort(files);
  return digest_of(files);
}

std::string describe(const MetricOptions& metric) {
  const auto& [name, output, labels, ignore_label, label_offset, command, higher_is_better,
               box_format] = metric;
  std::vector<fs::path> programs(command.begin(), command.end());
  std::erase_if(programs, [](const fs::path& word) { return !word.is_absolute(); });
  return fmt::format("{} {:?} {:?} {} {} {} {} {} {}\n", name, output, labels, ignore_label,
                     label_offset, command, digest_of(programs), higher_is_better, box_format);
}

std::string describe(const std::vector<MetricOptions>& metrics) {
  std::string text;
  for (const MetricOptions& metric : metrics) text += describe(metric);
  return text;
}

class Finder {
 public:
  explicit Finder(const Job& job) : job_(job) {}

  Dependencies of_step(size_t index) {
    const NamedStep& step = job_.recipe.steps[index];
    const StepPlan& plan = job_.plans[index];
    Dependencies found{
        {"its settings",
         step.kind + "\n" + SettingsDocument::filled_in(*step.settings, digest_of_step_path)}};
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
        {"the metrics", describe(options_of(job_.metrics))},
        {"format", fmt::to_string(fmt::underlying(job_.recipe.output_files.format))}};
    add_split("eval", job_.eval.get(), found);
    return found;
  }

  Dependencies of_all() const {
    std::string model = digest_of(model_files(job_.recipe.model));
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

  template <typename Data>
  void add_split(const std::string& name, const Data* data, Dependencies& found) {
    if (data == nullptr) return;
    const auto [place, is_new] = splits_.try_emplace(name);
    std::string& text = place->second;
    if (is_new) {
      for (const Settings& part : job_.recipe.splits.at(name).settings) {
        text += SettingsDocument::filled_in(
            part, [](const fs::path& path) { return digest_of(std::vector{path}); });
      }
      text += digest_of([&](const FileVisitor& visit) { data->for_each_file(visit); });
    }
    found["data." + name] = text;
  }

  const Job& job_;
  std::map<std::string, std::string> splits_;
};

}  // namespace

std::vector<Dependencies> find_dependencies(const Job& job) {
  Finder finder(job);
  std::vector<Dependencies> stages;
  stages.reserve(job.plans.size() + 1);
  for (size_t step = 0; step < job.plans.size(); ++step) stages.push_back(finder.of_step(step));
  stages.push_back(finder.of_evaluation());
  stages.front().merge(finder.of_all());
  if (!job.build.empty()) stages.front()["the build of wring"] = job.build;
  return stages;
}

std::string describe_differences(const Dependencies& before, const Dependencies& now) {
  Dependencies different;
  std::ranges::set_symmetric_difference(before, now, std::inserter(different, different.end()));
  std::vector<std::string> names;
  for (const auto& [name, value] : different) names.push_back(name);
  return join(names);
}

}  // namespace wring
