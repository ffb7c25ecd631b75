#include "coordinator/checkpoint/checkpoints.h"

#include <unistd.h>

#include <algorithm>

#include "compression/encoding.h"
#include "coordinator/checkpoint/interrupt.h"
#include "coordinator/job/job.h"
#include "coordinator/logging.h"
#include "coordinator/output/checkpoint_file.h"
#include "coordinator/output/checkpoint_folder.h"
#include "coordinator/output/output_folder.h"
#include "core/base/digest.h"
#include "core/base/log.h"
#include "worker/comm/team.h"

namespace wring {

template <typename Archive>
void serialize(Archive& archive, ModelCost& cost) {
  auto& [weight_bytes, multiply_adds] = cost;
  archive(weight_bytes, multiply_adds);
}

namespace {

namespace fs = std::filesystem;

// A job that cannot save its progress may still finish.
void warn_on_failure(const std::function<void()>& write) {
  try {
    write();
  } catch (const Error& error) {
    log_warning(fmt::format("{}; the job goes on without it", error.what()));
  }
}

}  // namespace

Checkpoints::Checkpoints(Job& job, bool is_fresh)
    : job_(job), folder_(job.recipe.output / kCheckpointFolder), original_(job.model) {
  let_interrupts_end_programs(job.recipe.checkpoint.is_enabled);
  if (is_fresh) tidy(/*keeps_steps=*/false);
  if (job.recipe.checkpoint.is_enabled) stages_ = job.dependencies();
}

Checkpoints::~Checkpoints() { job_.worker.journal().restart(nullptr); }

bool Checkpoints::is_writer() const {
  return job_.recipe.checkpoint.is_enabled && job_.team.is_coordinator();
}

void Checkpoints::tidy(bool keeps_steps) const {
  if (!job_.team.is_coordinator()) return;
  remove_checkpoints(folder_, kProgressKind);
  remove_checkpoints(folder_, kResultKind);
  if (!keeps_steps) remove_checkpoints(folder_, kStepKind);
  std::error_code ignored;
  fs::remove(folder_ / kUnfinishedCheckpoint, ignored);
  rmdir(folder_.c_str());  // if it is empty
}

// Work on an input that has since changed must not pass for work on its first content.
void Checkpoints::require_unchanged_inputs() {
  job_.inputs.require_unchanged();
  job_.team.barrier();
}

CheckpointHeader Checkpoints::header(size_t stages) const {
  return {{stages_.begin(), stages_.begin() + static_cast<ptrdiff_t>(stages)},
          log_transcript(),
          other_hardware_.empty() ? job_.hardware.description : other_hardware_,
          warnings_};
}

std::optional<CheckpointContent> Checkpoints::read(const fs::path& path, bool is_of_step) const {
  std::optional<CheckpointContent> file = read_checkpoint(path);
  if (file) migrate(*file, is_of_step, job_, stages_);
  return file;
}

void Checkpoints::adopt(const CheckpointHeader& found) {
  set_earlier_log(found.log);
  const std::string& now = job_.hardware.description;
  if (found.hardware.empty() || found.hardware == now || !other_hardware_.empty()) return;
  other_hardware_ = found.hardware;
  log_warning(fmt::format(
      "the checkpoint was made on other hardware, so the result may differ in its last bits from "
      "one made on either alone; --fresh would start again. Then: {}. Now: {}",
      found.hardware, now));
}

bool Checkpoints::fits(const CheckpointHeader& found, size_t stages) {
  const auto [old, now] =
      std::ranges::mismatch(found.stages, stages_, [](const auto& before, const auto& after) {
        return describe_differences(before, after).empty();
      });
  if (old == found.stages.end()) return found.stages.size() == stages;
  if (stages_.end() - now > 1) {
    const auto step = now - stages_.begin();
    change_ = fmt::format("step {}, {}, starts again; changed since its checkpoint: {}", step + 1,
                          job_.recipe.steps[step].name, describe_differences(*old, *now));
  }
  return false;
}

Blob Checkpoints::find_steps() {
  for (int64_t steps = std::ssize(job_.recipe.steps); steps > 0; --steps) {
    std::optional<CheckpointContent> file =
        read(checkpoint_path(folder_, kStepKind, steps), /*is_of_step=*/true);
    if (!file) continue;
    const auto found = decoded<CheckpointHeader>(file->bytes);
    if (!fits(found, steps)) continue;
    adopt(found);
    basis_ = file->checksum;
    return std::move(file->bytes);
  }
  return {};
}

std::optional<Model> Checkpoints::resume(Report& report) {
  const Blob bytes = job_.team.broadcast_large(is_writer() ? find_steps() : Blob());
  if (bytes.empty()) return std::nullopt;
  CheckpointHeader found;
  StepResults results;
  Model model;
  decode(bytes, found, results, report.costs, model);
  original_.put_back(model);
  warnings_ = std::move(found.warnings);
  warnings_.resize(results.size());
  for (auto& [outcome, seconds] : results) {
    const NamedStep& step = job_.recipe.steps[report.steps.size()];
    report.steps.push_back({step.kind, step.name, seconds, std::move(outcome), /*is_reused=*/true,
                            warnings_[report.steps.size()]});
    log_info(fmt::format("step {}, {}: an earlier run finished it; --fresh would start again",
                         report.steps.size(), step.name));
    for (const std::string& warning : report.steps.back().warnings) log_warning(warning);
  }
  return model;
}

// Puts each result that was kept apart back in its entry. False if one is lost.
bool Checkpoints::fetch_results(std::vector<JournalEntry>& entries) {
  for (JournalEntry& entry : entries) {
    if (!entry.label.starts_with(kKeptApart)) continue;
    const auto number = decoded<int64_t>(entry.state);
    const std::optional<CheckpointContent> file =
        read_checkpoint(checkpoint_path(folder_, kResultKind, number));
    if (!file) return false;
    whole_results_.insert(number);
    entry = {entry.label.substr(1), true, file->bytes.from(encode(Blob()).size())};
  }
  return true;
}

// Its number comes from its content, so that no earlier run's checkpoint finds another under it.
std::string Checkpoints::keep_apart(const Blob& state) {
  const auto number = static_cast<int64_t>(digest_of(state) >> 8U);
  if (!whole_results_.contains(number)) {
    write_checkpoint(checkpoint_path(folder_, kResultKind, number),
                     [&](Encoder& encoder) { encoder(state); });
  }
  return encode(number);
}

// Other hardware rounds differently, so equal dependencies do not show that the stage started from
// the same model. The checksum does.
std::vector<JournalEntry> Checkpoints::find_progress(size_t stage) {
  for (const int64_t number : checkpoint_numbers(folder_, kProgressKind)) {
    const fs::path path = checkpoint_path(folder_, kProgressKind, number);
    const std::optional<CheckpointContent> file = read(path, /*is_of_step=*/false);
    if (!file) continue;
    ByteReader read_next(file->bytes);
    CheckpointHeader found;
    uint64_t basis = 0;
    read_next(found, basis);
    if (!fits(found, stage + 1) || basis != basis_) continue;
    std::vector<JournalEntry> entries;
    read_next(entries);
    if (!fetch_results(entries)) continue;
    adopt(found);
    log_info("resuming from " + path.string());
    return entries;
  }
  if (!change_.empty()) log_info(change_);
  return {};
}

// Rank 0 goes on reading its own from their files.
std::vector<JournalEntry> Checkpoints::shared_with_all(std::vector<JournalEntry> entries) const {
  if (job_.team.size() == 1) return entries;
  std::vector<JournalEntry> bare = entries;
  for (JournalEntry& entry : bare) entry.state = {};
  decode(job_.team.broadcast(encode(bare)), bare);
  entries.resize(bare.size());
  for (size_t at = 0; at < bare.size(); ++at) {
    bare[at].state = job_.team.broadcast_large(entries[at].state);
  }
  return bare;
}

void Checkpoints::run_stage(const Report& report, const std::function<void()>& work) {
  if (!job_.recipe.checkpoint.is_enabled) return work();
  if (writing_.valid()) {
    writing_.get();
    since_saving_ = {};
  }
  stage_ = report.steps.size();
  std::vector<JournalEntry> earlier;
  if (std::exchange(is_first_stage_, false)) {
    if (is_writer()) earlier = find_progress(stage_);
    earlier = shared_with_all(std::move(earlier));
  } else {
    stop_if_interrupted();
  }
  Journal& journal = job_.worker.journal();
  journal.restart(this, std::move(earlier));
  work();
  journal.restart(nullptr);
}

void Checkpoints::stop_if_interrupted() {
  int64_t has_come = is_interrupted() ? 1 : 0;
  job_.team.max({&has_come, 1});
  if (has_come == 0) return;
  write_step();
  stop();
}

void Checkpoints::save_step(const Model& model, const Report& report) {
  if (job_.recipe.checkpoint.is_enabled) require_unchanged_inputs();
  if (!is_writer()) return;
  warnings_.push_back(report.steps.back().warnings);
  StepResults results;
  for (const StepRecord& step : report.steps) results.emplace_back(step.outcome, step.seconds);
  unwritten_step_ = [this, results = std::move(results), costs = report.costs,
                     stored = original_.left_out_of(model)] {
    return write_checkpoint(
        checkpoint_path(folder_, kStepKind, std::ssize(results)),
        [&](Encoder& encoder) { encoder(header(results.size()), results, costs, stored); });
  };
  writing_ = std::async(std::launch::async, [this] { warn_on_failure([this] { write_step(); }); });
}

void Checkpoints::write_step() {
  if (!unwritten_step_) return;
  basis_ = unwritten_step_();
  unwritten_step_ = nullptr;
}

void Checkpoints::write_progress(const std::vector<JournalEntry>& entries) {
  write_step();
  const std::vector<int64_t> numbers = checkpoint_numbers(folder_, kProgressKind);
  const fs::path path =
      checkpoint_path(folder_, kProgressKind, numbers.empty() ? 1 : numbers.front() + 1);
  write_checkpoint(path, [&](Encoder& encoder) { encoder(header(stage_ + 1), basis_, entries); });
  remove_checkpoints(folder_, kProgressKind, job_.recipe.checkpoint.keep);
}

CheckpointNeed Checkpoints::need() const {
  if (is_interrupted()) return CheckpointNeed::kInterrupted;
  const bool is_due =
      is_writer() && since_saving_.seconds() >= job_.recipe.checkpoint.every_seconds;
  return is_due ? CheckpointNeed::kDue : CheckpointNeed::kNone;
}

void Checkpoints::save(CheckpointNeed need,
                       const std::function<std::vector<JournalEntry>()>& entries) {
  require_unchanged_inputs();
  if (need == CheckpointNeed::kInterrupted) {
    if (is_writer()) write_progress(entries());
    stop();
  }
  if (is_writer()) warn_on_failure([&] { write_progress(entries()); });
  since_saving_ = {};
}

// It does not unwind, which would wait for tasks whose results can no longer be kept.
void Checkpoints::stop() const {
  job_.team.barrier();
  if (std::error_code ignored; is_writer()) {
    fs::remove_all(staging_folder(job_.recipe.output), ignored);
    fs::remove(job_.recipe.output / kLockFile, ignored);
  }
  log_info("interrupted, and checkpointed; run the same command again to go on");
  job_.team.leave(static_cast<int>(ExitStatus::kInterrupted));
}

}  // namespace wring
