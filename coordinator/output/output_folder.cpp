#include "coordinator/output/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/base/error.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// The staging folder takes this name once it is whole and on disk.
constexpr const char* kReadyFolder = ".wring-ready";
constexpr const char* kReplacedReport = ".replaced-report.json";

[[noreturn]] void refuse(const fs::path& path, const std::string& problem,
                         const char* other_remedy = "") {
  throw InputError("{}: {}; {}choose another folder with `output:` or --output", path.string(),
                   problem, other_remedy);
}

void check_writable(const fs::path& folder) {
  fs::path existing = folder;
  std::error_code hidden;
  while (!fs::exists(fs::symlink_status(existing, hidden))) existing = existing.parent_path();
  if (!fs::is_directory(existing, hidden)) {
    refuse(folder,
           fmt::format("cannot be the output, since {} is not a folder", existing.string()));
  }
  if (access(existing.c_str(), W_OK | X_OK) != 0) {
    refuse(folder, fmt::format("cannot write in {} ({})", existing.string(), std::strerror(errno)));
  }
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    names.push_back(entry.path().filename().string());
  }
  std::ranges::sort(names);
  return names;
}

bool is_taken(const fs::path& path) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(path, absent));
}

// A run that was killed while it published has left files of two results.
std::vector<EarlierResult> results_in(const fs::path& folder) {
  return {{folder, folder / kReportFile},
          {folder, folder / kReadyFolder / kReplacedReport},
          {folder, folder / kReadyFolder / kReportFile}};
}

// Why `name` may not be written; empty if it may.
std::string obstacle_at(const fs::path& folder, const std::string& name,
                        const std::vector<EarlierResult>& earlier) {
  const auto any = [&](auto test) {
    return std::ranges::any_of(earlier,
                               [&](const EarlierResult& each) { return (each.*test)(name); });
  };
  if (!is_taken(folder / name) || any(&EarlierResult::is_replaceable)) return "";
  if (std::error_code absent; fs::is_directory(folder / name, absent)) {
    return "this is a folder, and the result has a file of that name";
  }
  return fmt::format("{}, and the result would overwrite it",
                     any(&EarlierResult::lists) ? "this file has changed since wring wrote it"
                                                : "wring did not write this file");
}

void require_apart_from_inputs(const fs::path& file, const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    if (std::error_code absent; fs::equivalent(file, input, absent)) {
      refuse(file, fmt::format("this is the input {}, and the result would replace it",
                               input.filename().string()));
    }
  }
}

// May be repeated after being stopped anywhere. Every old file is gone before a new one arrives.
void move_ready_result(const fs::path& folder) {
  const fs::path ready = folder / kReadyFolder;
  if (fs::exists(ready / kReportFile)) {
    if (!EarlierResult(folder, folder / kReportFile).names().empty()) {
      fs::rename(folder / kReportFile, ready / kReplacedReport);
    }
    const EarlierResult replaced(folder, ready / kReplacedReport);
    for (const std::string& name : replaced.names()) {
      if (replaced.is_replaceable(name)) fs::remove(folder / name);
    }
    fs::remove(ready / kReplacedReport);

    const std::vector<std::string> names = names_in(ready);
    for (const std::string& name : names) {
      if (!is_taken(folder / name)) continue;
      throw InputError("{}: this stands in the way of the result that waits in {}; move it",
                       (folder / name).string(), kReadyFolder);
    }
    for (const std::string& name : names) {
      if (name != kReportFile) fs::rename(ready / name, folder / name);
    }
    sync_to_disk(folder);
    fs::rename(ready / kReportFile, folder / kReportFile);
    sync_to_disk(folder);
  }
  fs::remove_all(ready);
}

bool is_file_at(const fs::path& path, int descriptor) {
  struct stat named{};
  struct stat opened{};
  return stat(path.c_str(), &named) == 0 && fstat(descriptor, &opened) == 0 &&
         named.st_ino == opened.st_ino;
}

// Gives a descriptor, or -1 where the file system has no locks; there the run goes ahead without.
// NFS tells other hosts only of a lock on an ordinary file, which must be open for writing.
int take_lock(const fs::path& folder) {
  constexpr int kAttempts = 3;
  constexpr mode_t kForAll = 0666;
  const fs::path path = folder / kLockFile;
  for (int attempt = 1;; ++attempt) {
    int lock = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kForAll);
    if (lock < 0) lock = open(path.c_str(), O_RDONLY | O_CLOEXEC);  // another user's
    if (lock < 0) return lock;
    const int cause = flock(lock, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    // A run that was just ending may have removed the file meanwhile.
    if (cause == 0 && (is_file_at(path, lock) || attempt == kAttempts)) return lock;
    close(lock);
    if (cause == EWOULDBLOCK) refuse(folder, "another run of wring is writing there");
    if (cause != 0) return -1;
  }
}

}  // namespace

void sync_to_disk(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // EINVAL: this file system does not sync folders.
  const int cause = descriptor < 0 || (fsync(descriptor) != 0 && errno != EINVAL) ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  if (cause != 0) throw Error("{}: cannot write to disk ({})", path.string(), std::strerror(cause));
}

bool may_hold_model(const fs::path& name) {
  const fs::path extension = name.extension();
  return extension != ".json" && extension != ".yaml" && extension != ".html" &&
         extension != ".log";
}

void check_output_folder(const fs::path& folder, const PlannedFiles& planned,
                         const std::vector<fs::path>& inputs) {
  check_writable(folder);
  const std::vector<EarlierResult> earlier = results_in(folder);
  std::vector<std::string> replaced = planned.names;
  for (const EarlierResult& result : earlier) {
    if (result.has_model() && !planned.has_model) {
      refuse(folder, "it holds a compressed model, which a run with no steps would not replace");
    }
    replaced.insert(replaced.end(), result.names().begin(), result.names().end());
  }
  for (const std::string& name : replaced) {
    if (std::ranges::count(planned.renewed, name) > 0) continue;
    require_apart_from_inputs(folder / name, inputs);
  }
  for (const fs::path& passing : {staging_folder(folder), folder / kReadyFolder}) {
    std::error_code absent;
    for (const fs::path& file : fs::directory_iterator(passing, absent)) {
      require_apart_from_inputs(file, inputs);
    }
  }
  for (const std::string& name : planned.names) {
    const std::string obstacle = obstacle_at(folder, name, earlier);
    if (!obstacle.empty()) refuse(folder / name, obstacle, "move it, or ");
  }
}

fs::path staging_folder(const fs::path& folder) { return folder / ".wring-staging"; }

OutputFolder::OutputFolder(fs::path folder) : folder_(std::move(folder)) {
  std::error_code failure;
  is_new_ = fs::create_directories(folder_, failure);
  if (failure) refuse(folder_, fmt::format("cannot make the folder ({})", failure.message()));

  lock_ = take_lock(folder_);
  try {
    move_ready_result(folder_);
    fs::remove_all(staging_folder(folder_));
    fs::create_directory(staging_folder(folder_));
  } catch (...) {
    release();
    throw;
  }
}

OutputFolder::~OutputFolder() { release(); }

void OutputFolder::release() const {
  std::error_code ignored;
  fs::remove_all(staging_folder(folder_), ignored);
  fs::remove(folder_ / kLockFile, ignored);
  if (lock_ >= 0) close(lock_);
  if (is_new_) fs::remove(folder_, ignored);  // only if it is empty
}

void OutputFolder::stage(const std::string& name, const std::string& content) const {
  const fs::path path = staging_folder(folder_) / name;
  std::ofstream file(path, std::ios::binary);
  file << content;
  file.close();
  if (!file) throw Error("{}: cannot write the file ({})", path.string(), std::strerror(errno));
}

FileDigests OutputFolder::staged_files() const {
  const fs::path staging = staging_folder(folder_);
  FileDigests files;
  for (const std::string& name : names_in(staging)) files[name] = recorded_digest(staging / name);
  return files;
}

bool OutputFolder::holds_result() const { return is_taken(folder_ / kReportFile); }

void OutputFolder::hand_over(const OutputFolder& other) const {
  fs::rename(staging_folder(folder_), staging_folder(other.folder_));
}

void OutputFolder::publish() const {
  const fs::path staging = staging_folder(folder_);
  const std::vector<EarlierResult> earlier = results_in(folder_);
  for (const std::string& name : names_in(staging)) {
    if (const std::string obstacle = obstacle_at(folder_, name, earlier); !obstacle.empty()) {
      throw Error("{}: {}; move it, and run again", (folder_ / name).string(), obstacle);
    }
    sync_to_disk(staging / name);
  }
  sync_to_disk(staging);
  fs::rename(staging, folder_ / kReadyFolder);
  move_ready_result(folder_);
}

}  // namespace wring
