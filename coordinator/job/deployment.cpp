#include "coordinator/job/deployment.h"

#include <algorithm>

#include "coordinator/format.h"
#include "coordinator/job/job.h"
#include "coordinator/runtime/processor.h"
#include "coordinator/runtime/simulation_check.h"
#include "coordinator/runtime/timing.h"
#include "core/base/log.h"
#include "quant/target.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

// The runtime keeps its own copy of every weight, on each rank.
constexpr int64_t kMostDeployedBytes = 1'500'000'000;
// Without `eval`, the figures are only a check that the model still works.
constexpr double kSecondsToTime = 3;
constexpr double kSecondsToTimeBriefly = 0.3;

}  // namespace

Deployment::Deployment(const Job& job, Worker& worker, const Model& compressed,
                       const ModelFile& file)
    : job_(job), worker_(worker), compressed_(compressed), file_(file) {
  if (!job.assessment.data) return;
  why_simulated_ = agree_on(find_obstacle());
  if (why_simulated_.empty()) why_simulated_ = agree_on(open());
  if (!why_simulated_.empty()) {
    original_.reset();
    result_.reset();
  } else if (job.carried) {
    why_simulated_ = "they are of tensors within the model, which the runtime does not give";
  } else if (agree_on(result_->draws_random_numbers(first_batch_) ? "it does" : "") == "it does") {
    why_simulated_ = "the runtime would draw other random numbers for each model";
  }
}

std::string Deployment::agree_on(const std::string& problem) {
  const std::vector<std::string> problems = worker_.pass().team.all_gather(problem);
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  return first == problems.end() ? "" : *first;
}

std::string Deployment::find_obstacle() const {
  const Target& target = *job_.recipe.target;
  if (!target.runs_in_onnxruntime) return "wring does not run the target " + target.name;
  if (!is_onnx_file(file_)) return "ONNX Runtime does not read " + file_.path.filename().string();
  if (target.needs_vnni && !has_vnni()) return "this CPU lacks the VNNI that the target needs";
  int64_t bytes = model_size_bytes(file_);
  if (&compressed_ != &job_.model && is_onnx_file(job_.recipe.model)) {
    bytes += model_size_bytes(job_.recipe.model);
  }
  if (bytes > kMostDeployedBytes) {
    return fmt::format("ONNX Runtime would hold more than {} of models on each rank",
                       abbreviate(kMostDeployedBytes, "B"));
  }
  return runtime_library().obstacle;
}

std::string Deployment::open() {
  first_batch_ = BatchCutter(job_.model).parts_of(job_.assessment.data->read(0)).front();
  // One sample of a large model shows as much as a batch, unless the model refuses it.
  Batch trial = first_batch_;
  if (const auto& tried = job_.data.trial; tried && tried->is_part) {
    constexpr int64_t kRows = 2;
    if (const auto rows = first_rows(job_.model, trial, kRows)) {
      trial = {.samples = kRows, .rows = kRows, .inputs = *rows};
    }
  }
  const char* subject = "the original";
  try {
    if (&compressed_ != &job_.model) {
      if (is_onnx_file(job_.recipe.model)) {
        original_.emplace(job_.recipe.model, job_.model).try_on(trial, /*lists_kernels=*/false);
      }
      subject = "the result";
    }
    result_.emplace(file_, compressed_).try_on(trial, worker_.pass().team.is_coordinator());
    return "";
  } catch (const Error& error) {
    const std::string problem =
        fmt::format("ONNX Runtime {} cannot run {}", runtime_library().version, subject);
    log_warning(fmt::format("{}: {}", problem, error.what()));
    return problem;
  }
}

DeployedModel* Deployment::deployed_original() {
  if (&compressed_ == &job_.model) return &*result_;
  return original_ ? &*original_ : nullptr;
}

std::pair<Candidate, Candidate> Deployment::candidates(bool are_deployed) {
  std::pair<Candidate, Candidate> both{{&job_.model, job_.recipe.model.path},
                                       {&compressed_, file_.path}};
  if (!are_deployed) return both;
  if (const DeployedModel* original = deployed_original()) both.first.engine = &original->engine();
  both.second.engine = &result_->engine();
  return both;
}

void Deployment::evaluate(const Measure& measure) {
  if (result_ && why_simulated_.empty()) {
    log_debug("the models run in " + result_->engine().name);
    try {
      worker_.pass().team.guard([&] { std::apply(measure, candidates(true)); });
      return;
    } catch (const Error&) {
      const std::string own = result_->failure();
      const std::string failure = agree_on(own.empty() && original_ ? original_->failure() : own);
      if (failure.empty()) throw;
      why_simulated_ = fmt::format("{} failed on some samples", result_->engine().name);
      log_warning(fmt::format("{}: {}", why_simulated_, failure));
    }
  }
  std::apply(measure, candidates(false));
}

void Deployment::time(RuntimeAccount& account) {
  const ModelFile& source = job_.recipe.model;
  try {
    // A language model's conversion would be as large as its floats, and have no cache.
    if (deployed_original() == nullptr && source.format->read_language_model == nullptr) {
      original_.emplace(source, job_.model).try_on(first_batch_, /*lists_kernels=*/false);
    }
    const bool has_eval = job_.assessment.source == "eval";
    account.speeds = time_models(deployed_original(), *result_, job_.model, first_batch_,
                                 {job_.threads, has_eval ? kSecondsToTime : kSecondsToTimeBriefly});
  } catch (const Error& error) {
    log_warning(fmt::format("the models are not timed: {}", error.what()));
  }
}

RuntimeAccount Deployment::conclude(int64_t multiply_adds) {
  RuntimeAccount account{.why_simulated = why_simulated_};
  if (!result_) return account;
  account.version = runtime_library().version;
  account.layers = result_->kernels();
  account.layers_fused_ahead = result_->layers_fused_ahead();
  if (why_simulated_.empty() && &compressed_ != &job_.model) {
    const auto [baseline, compressed] = candidates(true);
    const bool takes_any_rows = job_.data.trial && job_.data.trial->shows_separate_rows();
    account.check = check_simulation(baseline, compressed, worker_.device(), job_.threads,
                                     {*job_.assessment.data, takes_any_rows, multiply_adds});
  }
  if (job_.assessment.is_timed) time(account);
  return account;
}

}  // namespace wring
