#include "coordinator/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "coordinator/report.h"
#include "core/base/error.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// The staging folder takes this name once it is whole and on disk.
constexpr const char* kReadyFolder = ".wring-ready";
constexpr const char* kReplacedReport = ".replaced-report.json";

[[noreturn]] void refuse(const fs::path& path, const std::string& problem) {
  throw InputError("{}: {}; choose another folder with `output:` or --output", path.string(),
                   problem);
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

// May be repeated after being stopped anywhere. Every old file is gone before a new one arrives.
void move_ready_result(const fs::path& folder) {
  const fs::path ready = folder / kReadyFolder;
  if (fs::exists(ready / kReportFile)) {
    if (fs::exists(folder / kReportFile)) fs::rename(folder / kReportFile, ready / kReplacedReport);
    for (const std::string& name : files_in_report(ready / kReplacedReport))
      fs::remove(folder / name);
    fs::remove(ready / kReplacedReport);

    const std::vector<std::string> names = names_in(ready);
    for (const std::string& name : names) fs::remove(folder / name);
    for (const std::string& name : names) {
      if (name != kReportFile) fs::rename(ready / name, folder / name);
    }
    sync_to_disk(folder);
    fs::rename(ready / kReportFile, folder / kReportFile);
    sync_to_disk(folder);
  }
  fs::remove_all(ready);
}

// Nearly every Paddle model has the same file names, so they do not show whose the files are.
void check_paddle_files_are_ours(const fs::path& folder, const ModelFile& written) {
  if (fs::exists(folder / kReadyFolder)) return;  // a stopped run, whose report is not here yet
  const std::vector<std::string> ours = files_in_report(folder / kReportFile);
  for (const fs::path& name : {written.path, written.params}) {
    if (fs::exists(folder / name) && std::ranges::count(ours, name.string()) == 0) {
      refuse(folder / name, "no report here lists this file, and the result would overwrite it");
    }
  }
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

void check_output_folder(const fs::path& folder, const ModelFile& input, const ModelFile* written) {
  check_writable(folder);

  std::vector<std::string> replaced = files_in_report(folder / kReportFile);
  if (written == nullptr && std::ranges::any_of(replaced, may_hold_model)) {
    refuse(folder, "it holds a compressed model, which a run with no steps would not replace");
  }
  replaced.insert(replaced.end(), {kRecipeFile, kLogFile, kReportFile, kReportPage});
  if (written != nullptr) replaced.push_back(written->path);
  if (written != nullptr && !written->params.empty()) replaced.push_back(written->params);
  for (const std::string& name : replaced) {
    std::error_code absent;
    if (fs::equivalent(folder / name, input.path, absent) ||
        fs::equivalent(folder / name, input.params, absent)) {
      refuse(folder / name, "this is the input model, and the result would overwrite it");
    }
    if (fs::is_directory(folder / name, absent)) {
      refuse(folder / name, "this is a folder, and the result has a file of that name");
    }
  }
  if (written != nullptr && written->format == ModelFormat::kPaddle) {
    check_paddle_files_are_ours(folder, *written);
  }

  const fs::path recipe = folder / kRecipeFile;
  if (fs::exists(recipe) && !MappedFile(recipe).bytes().starts_with(kFilledInHeader)) {
    refuse(recipe, "wring did not write this recipe, and the filled-in one would overwrite it");
  }
}

fs::path staging_folder(const fs::path& folder) { return folder / ".wring-staging"; }

OutputFolder::OutputFolder(fs::path folder) : folder_(std::move(folder)) {
  std::error_code failure;
  is_new_ = fs::create_directories(folder_, failure);
  if (failure) refuse(folder_, fmt::format("cannot make the folder ({})", failure.message()));

  lock_ = take_lock(folder_);
  move_ready_result(folder_);
  fs::remove_all(staging_folder(folder_));
  fs::create_directory(staging_folder(folder_));
}

OutputFolder::~OutputFolder() {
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

std::vector<std::string> OutputFolder::staged_names() const {
  return names_in(staging_folder(folder_));
}

void OutputFolder::publish() const {
  const fs::path staging = staging_folder(folder_);
  for (const std::string& name : staged_names()) sync_to_disk(staging / name);
  sync_to_disk(staging);
  fs::rename(staging, folder_ / kReadyFolder);
  move_ready_result(folder_);
}

}  // namespace wring
