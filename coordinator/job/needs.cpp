#include "coordinator/job/needs.h"

#include <algorithm>

#include "compression/language/forecast/pace.h"
#include "compression/language/forecast/work.h"
#include "coordinator/job/job.h"
#include "coordinator/job/room.h"
#include "coordinator/output/output_folder.h"
#include "core/base/arithmetic.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/spill.h"
#include "core/graph/weight_bytes.h"
#include "core/tensor/device.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kBytesOfProgram = 100'000'000;  // with its kernels, a graph and a tokenizer
constexpr double kMostError = 0.3;
// Reading and hashing the original, and writing a result and its checkpoint.
constexpr double kPassesOverOriginal = 2;
constexpr double kPassesOverResult = 8;

Forecast forecast_assessment(Job& job, const language::Architecture& model) {
  const Assessment& plan = job.assessment;
  if (!plan.data) return {};
  if (plan.source == kOwnTextSource) {
    Forecast total = forecast_own_text(model, kTokensAtOneLook, job.worker);
    total.then(forecast_evaluation(
        model,
        {kTokensAtOneLook, kTokensAtOneLook / tokens_of_own_batch(nullptr), kOwnSequenceLength},
        job.worker));
    return total;
  }
  TextSize text = TextSize::of(plan.data.get());
  if (plan.source != "eval") {
    text.tokens = std::min(text.tokens, std::max(kTokensAtOneLook, 2 * text.length));
    text.batches = divide_up(text.tokens, text.length * plan.data->batch_size());
  }
  return forecast_evaluation(model, text, job.worker);
}

int64_t count_ranks_on_host(Team& team) {
  std::vector<int64_t> by_first_rank(team.size());
  by_first_rank[team.first_rank_on_host()] = 1;
  team.sum(by_first_rank);
  return by_first_rank[team.first_rank_on_host()];
}

// A job that goes on has some of its output there already.
int64_t bytes_of_checkpoints(const fs::path& output) {
  int64_t bytes = 0;
  std::error_code ignored;
  for (const auto& file : fs::directory_iterator(output / kCheckpointFolder, ignored)) {
    if (file.is_regular_file(ignored)) bytes += static_cast<int64_t>(file.file_size(ignored));
  }
  return bytes;
}

// A job can do without `dispensable` of what it needs, at some cost.
void require_fit(int64_t needed, int64_t dispensable, int64_t room, const std::string& what,
                 const char* remedy) {
  if (needed <= room) return;
  const std::string shortage =
      fmt::format("it needs about {} {}, and has {}; {}", abbreviate(needed, "B"), what,
                  abbreviate(room, "B"), remedy);
  if (static_cast<double>(needed - dispensable) > static_cast<double>(room) * (1 + kMostError)) {
    throw InputError("the job cannot fit: {}", shortage);
  }
  log_warning("the job may not fit: " + shortage);
}

// Packed weights stay in memory if the temporary folder is full, and checkpoints are then left out.
void require_disk(const Job& job, const Needs& needs, int64_t ranks_on_host, int64_t spare_memory) {
  std::error_code ignored;
  const fs::path temporary = fs::temp_directory_path(ignored);
  const auto for_temporary = temporary.empty() ? std::nullopt : free_space(temporary);
  const int64_t passing = needs.of_rank.temporary * ranks_on_host;
  const int64_t may_stay = std::min({passing, spare_memory, needs.result_bytes * ranks_on_host});
  if (for_temporary) {
    require_fit(passing, may_stay, for_temporary->bytes,
                "in the temporary folder " + temporary.string(),
                "set TMPDIR to a folder with room, or run fewer ranks of more threads");
  }
  const auto for_output = free_space(job.recipe.output);
  if (!job.team.is_coordinator() || !for_output) return;
  const bool is_shared = for_temporary && for_temporary->file_system == for_output->file_system;
  require_fit(needs.result_bytes + 2 * needs.checkpoint_bytes + (is_shared ? passing : 0),
              2 * needs.checkpoint_bytes,
              for_output->bytes + bytes_of_checkpoints(job.recipe.output),
              "on the disk of " + job.recipe.output.string(),
              "choose another `output` or TMPDIR, or write `checkpoint: false`");
}

std::string describe_duration(double seconds) {
  if (seconds < 100) return fmt::format("{:.0f} s", std::max(seconds, 1.0));
  return seconds < 6000 ? fmt::format("{:.1f} min", seconds / 60)
                        : fmt::format("{:.1f} h", seconds / 3600);
}

}  // namespace

std::optional<Needs> foresee_needs(Job& job, int64_t result_bytes) {
  const auto model = language::architecture_of(job.model);
  const auto can_tell = [](const StepPlan& plan) { return plan.forecast != nullptr; };
  if (!model || job.plans.empty() || !std::ranges::all_of(job.plans, can_tell) ||
      &job.worker.device() != &host()) {
    return std::nullopt;
  }
  Needs needs{.result_bytes = result_bytes};
  for (const StepPlan& plan : job.plans) needs.of_rank.then(plan.forecast(job.step_context()));
  const int64_t packed = needs.of_rank.temporary;
  needs.of_rank.then(forecast_assessment(job, *model));
  needs.of_rank.memory += kBytesOfProgram;
  needs.of_rank.elements += static_cast<double>(weight_bytes(job.model)) * kPassesOverOriginal +
                            static_cast<double>(result_bytes) * kPassesOverResult;
  if (job.recipe.checkpoint.is_enabled) needs.checkpoint_bytes = std::min(packed, result_bytes);
  return needs;
}

void require_room(const Job& job, const Needs& needs) {
  const int64_t ranks_on_host = count_ranks_on_host(job.team);
  const int64_t memory = needs.of_rank.memory;
  if (const std::optional<int64_t> limit = memory_of_process()) {
    require_fit(memory, 0, *limit, "of memory in each process",
                "raise `ulimit -d`, or lower `threads`, `batch_size` or `sequence_length`");
  }
  if (job.team.local_rank() != 0) return;
  const int64_t room = memory_of_host();
  require_fit(memory * ranks_on_host, 0, room,
              fmt::format("of memory for {} on one host", count_of(ranks_on_host, "rank")),
              "run fewer ranks there, or lower `threads`, `batch_size` or `sequence_length`");
  require_disk(job, needs, ranks_on_host, std::max<int64_t>(room - memory * ranks_on_host, 0));
}

Table describe_needs(Job& job, const Needs& needs) {
  const double seconds = seconds_for(needs.of_rank, job.worker.pass());
  const int64_t checkpoints = seconds > job.recipe.checkpoint.every_seconds ? 2 : 1;
  return {{"memory", fmt::format("about {} for each rank", abbreviate(needs.of_rank.memory, "B"))},
          {"disk",
           fmt::format("about {} in the output folder, and {} of temporary files for each rank",
                       abbreviate(needs.result_bytes + checkpoints * needs.checkpoint_bytes, "B"),
                       abbreviate(needs.of_rank.temporary + Spill::bytes_moved(), "B"))},
          {"time", "about " + describe_duration(seconds)}};
}

}  // namespace wring
