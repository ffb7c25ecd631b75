#include "coordinator/job/result_files.h"

#include <algorithm>

#include "coordinator/job/model_writing.h"
#include "coordinator/logging.h"
#include "coordinator/output/checkpoint_folder.h"
#include "core/base/context.h"
#include "core/base/log.h"
#include "core/files/onnx.h"
#include "core/graph/weight_bytes.h"
#include "quant/tables/embedding_lowering.h"

namespace wring {
namespace {

constexpr const char* kFailedFolder = "failed";

// A step's name is the user's text, which may hold a slash or begin with a dot. Where it repeats,
// the step's number follows it.
std::string file_prefix(const std::vector<NamedStep>& steps, size_t step) {
  std::string name = steps[step].name;
  if (std::ranges::count(steps, name, &NamedStep::name) > 1) name += fmt::format("-{}", step + 1);
  std::ranges::replace_if(name, [](char letter) { return letter == '/' || letter == '.'; }, '_');
  return name + ".";
}

// Training may yet widen the weights from half precision.
bool may_need_external_data(const Model& planned) {
  return has_external_tables(planned) || 2 * weight_bytes(planned) > kMostInlineModelBytes;
}

void stage_and_publish(const OutputFolder& folder, const Recipe& recipe, Report& report) {
  for (size_t step = 0; step < report.steps.size(); ++step) {
    for (const auto& [name, content] : report.steps[step].outcome.files) {
      folder.stage(file_prefix(recipe.steps, step) + name, content);
    }
  }
  if (const std::string plain = plain_recipe(recipe, report.steps); !plain.empty()) {
    folder.stage(kPlainRecipeFile, kFilledInHeader + plain);
  }
  log_debug("result:\n" + report_summary(report));
  folder.stage(kLogFile, log_transcript());
  folder.stage(kReportPage, report_html(report));
  report.files = folder.staged_files();
  folder.stage(kReportFile, report_json(report));
  folder.publish();
}

}  // namespace

PlannedFiles plan_result_files(const Recipe& recipe, const std::vector<StepPlan>& plans,
                               const Model& planned) {
  PlannedFiles files{.has_model = !plans.empty()};
  const ModelFile& model = recipe.output_files;
  if (files.has_model && model.format->files_in_folder != nullptr) {
    in_context(recipe.model.path.string(),
               [&] { files.names = model.format->files_in_folder(planned, {recipe.model}); });
  } else if (files.has_model) {
    files.names.push_back(model.path);
    if (!model.params.empty()) files.names.push_back(model.params);
    if (model.format->external_data != nullptr && may_need_external_data(planned)) {
      files.names.push_back(model.format->external_data(model.path));
    }
    for (const auto& [name, content] : make_files_beside(planned, recipe)) {
      files.names.push_back(name);
    }
  }
  files.names.insert(files.names.end(), {kRecipeFile, kLogFile, kReportFile, kReportPage});
  for (size_t step = 0; step < plans.size(); ++step) {
    for (const std::string& name : plans[step].files) {
      files.renewed.push_back(files.names.emplace_back(file_prefix(recipe.steps, step) + name));
    }
    if (plans[step].settles) files.names.emplace_back(kPlainRecipeFile);
  }
  return files;
}

void check_result_files(const Recipe& recipe, const PlannedFiles& files, Paths models) {
  Paths inputs = std::move(models);
  for (const auto& [name, split] : recipe.splits) {
    for (const Settings& part : split.settings) {
      std::ranges::move(paths_in(part), std::back_inserter(inputs));
    }
  }
  for (const MetricEntry& entry : recipe.metrics) {
    std::ranges::copy_if(entry.options.command, std::back_inserter(inputs),
                         [](const std::string& word) { return word.starts_with('/'); });
  }
  check_output_folder(recipe.output, files, inputs);
  require_only_own_checkpoints(recipe.output);
}

void publish_result(const OutputFolder& folder, const Recipe& recipe, const Paths& inputs,
                    Report& report) {
  if (exit_status(report) != ExitStatus::kFailed || !folder.holds_result()) {
    return stage_and_publish(folder, recipe, report);
  }
  report.output = recipe.output / kCheckpointFolder / kFailedFolder;
  try {
    check_output_folder(report.output, {.has_model = true}, inputs);
  } catch (const InputError& obstacle) {
    throw Error("training failed, and its last good state cannot be kept: {}", obstacle.what());
  }
  log_info(fmt::format("the run failed, so the earlier result stays, and this one goes to {}",
                       report.output.string()));
  const OutputFolder aside(report.output);
  folder.hand_over(aside);
  stage_and_publish(aside, recipe, report);
}

}  // namespace wring
