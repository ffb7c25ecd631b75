#pragma once

#include <filesystem>
#include <future>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/checkpoint/checkpoint_migration.h"
#include "coordinator/report/report.h"
#include "core/base/stopwatch.h"
#include "core/graph/encoding.h"
#include "worker/pass/journal.h"

namespace wring {

// One run's checkpoints, in its output folder, which rank 0 must hold. A stage is a step, or the
// evaluation after the last. There is a file for each finished step, and there are the last few of
// the stage in progress. Rank 0 alone reads and writes them, and every method is a collective.
class Checkpoints final : public CheckpointStore {
 public:
  // `job` must outlive this, and still have its original model.
  // If `is_fresh`, it discards those that the folder has.
  Checkpoints(Job& job, bool is_fresh);
  ~Checkpoints() override;

  // The model after the steps that need not run again, whose records it adds to `report` with the
  // costs of all but the last of them. Absent if there are none.
  std::optional<Model> resume(Report& report);

  // Runs the stage that follows the steps of `report`, from where it had come to.
  void run_stage(const Report& report, const std::function<void()>& work);
  // Of the last step of `report`, which gave `model`. It is written by the next stage's start.
  void save_step(const Model& model, const Report& report);
  // Once the result is published. `keeps_steps` is for a later run with another recipe.
  void tidy(bool keeps_steps) const;

  CheckpointNeed need() const override;
  void save(CheckpointNeed need,
            const std::function<std::vector<JournalEntry>()>& entries) override;
  std::string keep_apart(const Blob& state) override;

 private:
  bool is_writer() const;
  void require_unchanged_inputs();

  CheckpointHeader header(size_t stages) const;
  std::optional<CheckpointContent> read(const std::filesystem::path& path, bool is_of_step) const;
  void adopt(const CheckpointHeader& found);
  Blob find_steps();
  std::vector<JournalEntry> find_progress(size_t stage);
  bool fetch_results(std::vector<JournalEntry>& entries);
  std::vector<JournalEntry> shared_with_all(std::vector<JournalEntry> entries) const;
  bool fits(const CheckpointHeader& found, size_t stages);
  void write_step();
  void write_progress(const std::vector<JournalEntry>& entries);
  void stop_if_interrupted();
  [[noreturn]] void stop() const;

  Job& job_;
  std::filesystem::path folder_;
  BaseConstants original_;
  Stopwatch since_saving_;
  bool is_first_stage_ = true;

  // These are of rank 0.
  std::vector<Dependencies> stages_;
  std::string change_;  // why the first step that runs could not be reused, if it had run before
  std::vector<std::vector<std::string>> warnings_;  // of the finished steps
  std::string other_hardware_;                      // that did some of the work
  std::set<int64_t> whole_results_;                 // that were read from their files
  size_t stage_ = 0;
  uint64_t basis_ = 0;  // the checksum of the file of the step before the stage
  // That step, while it could not be written.
  std::function<uint64_t()> unwritten_step_;
  std::future<void> writing_;  // of that step; last, so that it ends first
};

}  // namespace wring
