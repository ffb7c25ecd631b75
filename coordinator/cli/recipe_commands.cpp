#include <algorithm>

#include "coordinator/checkpoint/checkpoints.h"
#include "coordinator/cli/run.h"
#include "coordinator/commands.h"
#include "coordinator/format.h"
#include "coordinator/job/job.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/job/plan_text.h"
#include "coordinator/job/result_files.h"
#include "coordinator/output/output_folder.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/printable.h"
#include "core/runtime/cost.h"
#include "core/settings/settings_document.h"
#include "core/tensor/device.h"
#include "quant/tables/embedding_lowering.h"
#include "quant/target.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

std::string read_recipe_file(const fs::path& path) {
  if (path.extension() == ".onnx" || path.extension() == ".pdmodel") {
    throw InputError("{0}: this is a model; give a YAML recipe, with the line `model: {0}`",
                     path.string());
  }
  const MappedFile file(path);
  if (file.bytes().size() > kMostRecipeBytes) {
    throw InputError(
        "{}: at {}, this is over the limit of {} MiB for a recipe; give a YAML file that names "
        "the model and the data",
        path.string(), abbreviate(std::ssize(file.bytes()), "B"), kMostRecipeBytes >> 20U);
  }
  return std::string(file.bytes());
}

// Every rank will read back the model that rank 0 writes. Call it once the recipe is staged.
void require_shared_folder(const Job& job) {
  job.team.barrier();
  if (job.recipe.steps.empty() || job.assessment.source != "eval") return;
  if (!fs::exists(staging_folder(job.recipe.output) / kRecipeFile)) {
    throw InputError(
        "{}: this rank cannot see what rank 0 writes there, and every rank reads the written model "
        "to evaluate it; choose an output folder on a file system that all hosts share",
        job.recipe.output.string());
  }
  job.team.barrier();
}

ModelCost record_compressed(const Job& job, const Model& model, const ModelFile& file,
                            Report& report) {
  const ModelCost cost = cost_of(model, job.data.trial);
  report.size_bytes.compressed = model_size_bytes(file);
  report.multiply_adds.compressed = cost.multiply_adds;
  report.weight_bytes.compressed = cost.weight_bytes;
  return cost;
}

// What is known before the steps. Until one has run, the compressed model is the original.
Report begin_report(const Job& job) {
  Report report{.model = job.recipe.model.path,
                .output = job.recipe.output,
                .model_file = job.recipe.output_files.path,
                .target = job.recipe.target->name,
                .device = job.hardware.choice.device().name(),
                .ranks = job.team.size(),
                .threads = job.threads,
                .hosts = job.hardware.hosts};
  if (job.team.is_coordinator()) {
    const int64_t bytes = model_size_bytes(job.recipe.model);
    const ModelCost cost = report.costs.emplace_back(cost_of(job.model, job.data.trial));
    report.size_bytes = {bytes, bytes};
    report.multiply_adds = {cost.multiply_adds, cost.multiply_adds};
    report.weight_bytes = {cost.weight_bytes, cost.weight_bytes};
    report.parameters = count_parameters(job.model);
    if (const std::optional<ModelFile>& given = job.recipe.compressed) {
      report.given = given->path;
      record_compressed(job, load_result(*given, job.model), *given, report);
    }
  }
  return report;
}

// The cost of the last step's result waits until that has been written.
void add_cost_between_steps(const Job& job, const Model& model, Report& report) {
  if (!job.team.is_coordinator() || report.steps.size() == job.recipe.steps.size()) return;
  std::vector<StoredTable> unfilled;
  report.costs.push_back(cost_of(deployable(model, *job.recipe.target, &unfilled), job.data.trial));
}

// Runs the steps that no checkpoint holds, and stages their result. Only rank 0 has the `folder`.
void compress(Job& job, SharedStatistics* statistics, Checkpoints& checkpoints,
              const std::optional<OutputFolder>& folder, Report& report) {
  const Recipe& recipe = job.recipe;
  const ModelFile file = recipe.model_in(staging_folder(recipe.output));
  const Stopwatch steps;
  Model model = checkpoints.resume(report).value_or(job.model);
  if (!report.steps.empty()) add_cost_between_steps(job, model, report);
  while (report.steps.size() < recipe.steps.size()) {
    const NamedStep& step = recipe.steps[report.steps.size()];
    job.set_carried_aside(model);
    checkpoints.run_stage(report, [&] {
      const WarningRecord warnings;
      report.steps.push_back(run_step(model, step, job.step_context(statistics)));
      report.steps.back().warnings = warnings.lines();
    });
    checkpoints.save_step(model, report);
    add_cost_between_steps(job, model, report);
  }
  report.timings.steps = steps.seconds();

  const Stopwatch writing;
  if (folder) {
    for (const auto& [name, content] : make_files_beside(model, recipe))
      folder->stage(name, content);
  }
  write_deployable(job, model, file);
  job.set_carried_aside(model);
  if (job.team.is_coordinator()) {
    // Such a file has types of its own for the vectors.
    if (recipe.target->takes_packed_weights()) model = load_result(file, job.model);
    report.costs.push_back(record_compressed(job, model, file, report));
  }
  job.team.barrier();
  report.timings.writing = writing.seconds();
}

void warn_of_missed_gates(const Report& report) {
  for (const MetricResult& result : report.metrics) {
    if (result.passed.value_or(true)) continue;
    const std::string& where = result.entry.where;
    log_warning(result.entry.has_default_gate
                    ? "the model is ruined. " + describe_verdict(result)
                    : fmt::format("{}: gate missed. {}", where, describe_verdict(result)));
  }
}

// An input that changes may fail in any way, and is then the cause to name.
void with_steady_inputs(Job& job, const std::function<void()>& work) {
  try {
    job.team.guard(work);
  } catch (const Error&) {
    job.inputs.require_unchanged();
    job.team.barrier();
    throw;
  }
  job.inputs.require_unchanged();
  job.team.barrier();  // no rank has failed, and none still reads the staged model
}

}  // namespace

RecipeSource share_source(Team& team, const RecipeArguments& arguments) {
  RecipeSource source;
  source.text = team.broadcast(team.is_coordinator() ? read_recipe_file(arguments.file) : "");
  source.file = team.broadcast(arguments.file);
  source.working_folder = team.broadcast(fs::current_path().string());
  source.output = team.broadcast(arguments.output);
  source.overrides = arguments.overrides;
  source.overrides.resize(std::stoul(team.broadcast(std::to_string(source.overrides.size()))));
  for (std::string& assignment : source.overrides) assignment = team.broadcast(assignment);
  return source;
}

void check_recipe(Team& team, const RecipeArguments& arguments) {
  Job job(team, read_recipe(share_source(team, arguments)));
  const Table needs = job.needs ? describe_needs(job, *job.needs) : Table();
  if (team.is_coordinator()) print_output(describe_plan(job, needs));
}

Report run_job(Job& job, const RunOptions& options, const Stopwatch& whole,
               const WarningRecord& warnings) {
  Team& team = job.team;
  log_debug("plan:\n" + describe_plan(job));
  Report report = begin_report(job);

  std::optional<OutputFolder> folder;
  if (team.is_coordinator()) {
    folder.emplace(job.recipe.output);
    folder->stage(kRecipeFile, kFilledInHeader + job.recipe.filled_in);
  }
  require_shared_folder(job);
  Checkpoints checkpoints(job, options.is_fresh);
  report.timings.checks = whole.seconds();

  const ModelFile model_file = job.recipe.model_in(staging_folder(job.recipe.output));
  with_steady_inputs(job, [&] {
    if (!job.recipe.steps.empty()) compress(job, options.statistics, checkpoints, folder, report);
    const Stopwatch evaluation;
    checkpoints.run_stage(report, [&] { assess(job, model_file, options.baseline, report); });
    report.timings.evaluation = evaluation.seconds();
  });
  report.timings.total = whole.seconds();

  warn_of_missed_gates(report);
  report.warnings = warnings.lines();
  for (const MetricResult& result : report.metrics) {
    if (result.gate_is_in_interval) report.warnings.push_back(describe_doubt(report, result));
  }
  if (folder) publish_result(*folder, job.recipe, job.inputs.named_files(), report);
  checkpoints.tidy(options.keeps_steps);
  return report;
}

ExitStatus run_recipe(Team& team, const RecipeArguments& arguments) {
  const Stopwatch whole;
  const WarningRecord warnings;
  Job job(team, read_recipe(share_source(team, arguments)));
  const Report report = run_job(job, {.is_fresh = arguments.is_fresh}, whole, warnings);
  if (team.is_coordinator()) print_output(report_summary(report));
  return exit_status(report);
}

}  // namespace wring
