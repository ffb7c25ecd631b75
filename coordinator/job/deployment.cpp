#include "coordinator/job/deployment.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "coordinator/format.h"
#include "coordinator/job/job.h"
#include "coordinator/runtime/processor.h"
#include "coordinator/runtime/simulation_check.h"
#include "coordinator/runtime/timing.h"
#include "core/base/encoding.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "quant/target.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

// The runtime keeps its own copy of every weight, on each rank.
constexpr int64_t kMostDeployedBytes = 1'500'000'000;
// Without `eval`, the figures are only a check that the model still works.
constexpr double kSecondsToTime = 3;
constexpr double kSecondsToTimeBriefly = 0.15;

bool matches_any(std::initializer_list<const char*> patterns, const std::string& message) {
  return std::ranges::any_of(patterns,
                             [&](const char* pattern) { return matches_glob(pattern, message); });
}

// wring has run the model itself, so what the runtime has never heard of is newer than it. Kernels
// may follow their opset by some releases.
bool is_of_newer_release(const std::string& message) {
  return matches_any({"*Unsupported model IR version*", "*official released onnx opset*",
                      "*is not a registered function/op*", "*Unrecognized attribute*",
                      "*Could not find an implementation for *(2?) node*"},
                     message);
}

bool is_lack_of_memory(const std::string& message) {
  return matches_any({"*bad_alloc*", "*Failed to allocate*"}, message);
}

}  // namespace

Deployment::Deployment(const Job& job, Worker& worker, const Model& compressed,
                       const ModelFile& file)
    : job_(job), worker_(worker), compressed_(compressed), file_(file) {
  if (!job.assessment.data) return;
  why_simulated_ = agree_on(find_obstacle());
  if (why_simulated_.empty()) why_simulated_ = compare_releases();
  if (why_simulated_.empty()) why_simulated_ = agree_on(open());
  fault_ = agree_on(fault_);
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

// Releases round differently, so the figures would depend on which rank got which batch.
std::string Deployment::compare_releases() {
  const std::vector<std::string> all = worker_.pass().team.all_gather(runtime_library().version);
  const std::set releases(all.begin(), all.end());
  if (releases.size() == 1) return "";
  const std::string problem = fmt::format("the ranks have different releases of ONNX Runtime ({})",
                                          fmt::join(releases, ", "));
  log_warning(problem + "; give every host the same one");
  return problem;
}

std::string Deployment::explain_refusal(const std::string& message) {
  const RuntimeLibrary& library = runtime_library();
  if (!library.is_users && is_of_newer_release(message)) {
    const std::string problem = "the result is too new for ONNX Runtime " + library.version;
    log_warning(fmt::format("{}; name a later release's library in WRING_ONNXRUNTIME: {}", problem,
                            message));
    return problem;
  }
  const std::string problem = fmt::format("ONNX Runtime {} cannot run the result", library.version);
  log_warning(fmt::format("{}: {}", problem, message));
  if (!is_lack_of_memory(message)) fault_ = problem + ".";
  return problem;
}

// Empty if the original fails on the same batch.
std::string Deployment::blame_result(const DeployedModel::Failure& failure) const {
  if (&compressed_ == &job_.model || is_lack_of_memory(failure.message)) return "";
  try {
    if (original_) original_->engine().run(failure.batch);
  } catch (const Error&) {
    return "";
  }
  return fmt::format("The result fails in {} on samples that the original takes.",
                     result_->engine().name);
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
  bool is_of_result = false;
  try {
    if (&compressed_ != &job_.model) {
      if (is_onnx_file(job_.recipe.model)) {
        original_.emplace(job_.recipe.model, job_.model).try_on(trial, /*lists_kernels=*/false);
      }
      is_of_result = true;
    }
    result_.emplace(file_, compressed_).try_on(trial, worker_.pass().team.is_coordinator());
    return "";
  } catch (const CopyError& error) {
    const std::string problem = "wring could not write a copy of the model for ONNX Runtime";
    log_warning(fmt::format("{}: {}", problem, error.what()));
    return problem;
  } catch (const Error& error) {
    if (is_of_result) return explain_refusal(error.what());
    const std::string problem =
        fmt::format("ONNX Runtime {} cannot run the original", runtime_library().version);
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
      const auto own = result_->failure();
      const auto first = !own && original_ ? original_->failure() : own;
      const std::string failure = agree_on(first ? first->message : "");
      if (failure.empty()) throw;
      fault_ = agree_on(own ? blame_result(*own) : "");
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

std::optional<SimulationCheck> Deployment::check(int64_t multiply_adds) {
  if (!why_simulated_.empty() || &compressed_ == &job_.model) return std::nullopt;
  const auto [baseline, compressed] = candidates(true);
  const bool takes_any_rows = job_.data.trial && job_.data.trial->shows_separate_rows();
  return check_simulation(baseline, compressed, worker_.device(), job_.threads,
                          {*job_.assessment.data, takes_any_rows, multiply_adds});
}

RuntimeAccount Deployment::conclude(int64_t multiply_adds) {
  RuntimeAccount account{.why_simulated = why_simulated_, .fault = fault_};
  if (!result_) return account;
  account.version = runtime_library().version;
  account.layers = result_->kernels();
  account.layers_fused_ahead = result_->layers_fused_ahead();
  Team& team = worker_.pass().team;
  team.max({&multiply_adds, 1});
  team.guard([&] {
    WorkTrace::Span span(team.trace(), WorkTrace::Kind::kDealtTasks, 2, "checking and timing");
    if (team.rank() == team.size() - 1) span.time(0, [&] { account.check = check(multiply_adds); });
    if (job_.assessment.source == "eval") team.barrier();  // a full timing wants an idle host
    if (team.is_coordinator() && job_.assessment.is_timed) span.time(1, [&] { time(account); });
  });
  account.check =
      decoded<std::optional<SimulationCheck>>(team.all_gather(encode(account.check)).back());
  if (team.is_coordinator() && account.check && account.check->has_gap) {
    log_warning(describe_gap(*account.check, result_->engine().name));
  }
  return account;
}

}  // namespace wring
