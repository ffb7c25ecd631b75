#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "coordinator/output/own_files.h"

namespace wring {

inline constexpr const char* kRecipeFile = "recipe.yaml";
inline constexpr const char* kPlainRecipeFile = "plain.yaml";
inline constexpr const char* kLogFile = "wring.log";
inline constexpr const char* kReportFile = "report.json";
inline constexpr const char* kReportPage = "report.html";
inline constexpr const char* kCheckpointFolder = "checkpoints";
inline constexpr const char* kLockFile = ".wring-lock";

// The first line of a filled-in recipe, which tells it from one that somebody wrote.
inline constexpr const char* kFilledInHeader =
    "# Filled in by wring, and replaced by the next run into this folder.\n";

// Of a file or a folder. Throws Error.
void sync_to_disk(const std::filesystem::path& path);

// False for the extensions that a run's other files have.
bool may_hold_model(const std::filesystem::path& name);

// What a run will put in its output folder.
struct PlannedFiles {
  std::vector<std::string> names;
  bool has_model = false;
  // Those that it writes again from what it reads of them, as with a step's saved analysis.
  std::vector<std::string> renewed;
};

// Throws InputError if `folder` cannot be written, or if a result there would cost the user one of
// `inputs`, a file that wring did not write, or an earlier model. Changes nothing.
void check_output_folder(const std::filesystem::path& folder, const PlannedFiles& planned,
                         const std::vector<std::filesystem::path>& inputs);

// Where a result is put together, inside `folder`.
std::filesystem::path staging_folder(const std::filesystem::path& folder);

// One run's hold on an output folder, on rank 0. Until publish(), an earlier result is untouched.
class OutputFolder {
 public:
  // Makes the folder and an empty staging folder. Throws InputError if another run holds it.
  explicit OutputFolder(std::filesystem::path folder);
  // Discards whatever was staged and not published.
  ~OutputFolder();
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;

  void stage(const std::string& name, const std::string& content) const;
  FileDigests staged_files() const;

  // Replaces the earlier result by the staged files. The report, whose `files` must list them, goes
  // first and comes last, so a folder with a report is whole. If the process dies meanwhile, the
  // next run into the folder completes the move. Throws Error, and changes nothing, if a file that
  // wring did not write has come to stand in the way.
  void publish() const;

  bool holds_result() const;
  // Moves what is staged here to be staged in `other`, on the same file system.
  void hand_over(const OutputFolder& other) const;

 private:
  void release() const;

  std::filesystem::path folder_;
  int lock_ = -1;
  bool is_new_ = false;
};

}  // namespace wring
