#include "coordinator/job/inputs.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <map>
#include <sstream>

#include "coordinator/commands.h"
#include "coordinator/file_digest.h"
#include "core/base/digest.h"
#include "core/base/encoding.h"
#include "core/base/printable.h"
#include "core/files/model_file.h"
#include "core/settings/settings_document.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kPieceBytes = uintmax_t{64} << 20U;

Paths files_if_model(const fs::path& path) {
  try {
    return model_files(locate_model(path));
  } catch (const InputError&) {
    return {};
  }
}

// The digests of pieces are added, so it does not matter which rank reads which.
uint64_t placed(uint64_t content, uint64_t file, uint64_t piece, const std::string& role) {
  return digest_of(encode(content, file, piece, role));
}

// The cases of a matrix read the same files, so each piece is read once in a process.
uint64_t digest_of_piece(const fs::path& file, uint64_t piece) {
  static std::map<std::pair<uint64_t, uint64_t>, uint64_t> known;
  const auto [place, is_new] = known.try_emplace({stamp_of(file), piece});
  if (is_new) place->second = digest_of_file(file, 0, piece * kPieceBytes, kPieceBytes);
  return place->second;
}

std::string total_of(Team& team, uint64_t own) {
  uint64_t total = 0;
  for (const std::string& part : team.all_gather(encode(own))) total += decoded<uint64_t>(part);
  return digest_text(total);
}

// It is raised by the faulting instruction, which is in no allocator, so it may allocate.
void on_bus_error(int signal, siginfo_t* fault, void* /*context*/) {
  static std::atomic_flag is_explained;
  while (is_explained.test_and_set()) pause();
  const auto address = reinterpret_cast<uintptr_t>(fault->si_addr);
  std::ifstream mappings("/proc/self/maps");
  for (std::string line; std::getline(mappings, line);) {
    uintptr_t start = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::istringstream(line) >> std::hex >> start >> dash >> end;
    if (address < start || address >= end || line.find('/') == std::string::npos) continue;
    fmt::print(stderr,
               "error: {}: the file was cut short, or became unreadable, while wring was reading "
               "it; run again once it is whole\n",
               printable(line.substr(line.find('/'))));
    _exit(static_cast<int>(ExitStatus::kFailed));
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

ForEachFile each_of(Paths files) {
  return [files = std::move(files)](const FileVisitor& visit) {
    for (const fs::path& file : files) visit(file, "");
  };
}

// A folder of parameters may hold their program too, whose usual file of parameters is then
// missing.
Paths files_behind(const fs::path& path) {
  Paths files = files_if_model(path);
  const auto is_there = [](const fs::path& file) { return fs::exists(file); };
  if (!files.empty() && std::ranges::all_of(files, is_there)) return files;
  if (files.empty()) files = {path};
  if (fs::is_directory(path)) files.assign(fs::recursive_directory_iterator(path), {});
  std::ranges::sort(files);
  return files;
}

Paths paths_in(const Settings& part) {
  Paths paths;
  SettingsDocument::filled_in(part, [&](const fs::path& path) { return paths.emplace_back(path); });
  return paths;
}

std::string share_digest(Team& team, const Paths& files) {
  std::vector<std::pair<size_t, uint64_t>> pieces;
  for (size_t at = 0; at < files.size(); ++at) {
    std::error_code no_file;
    const uintmax_t size = fs::file_size(files[at], no_file);
    for (uint64_t piece = 0; !no_file && piece * kPieceBytes < size; ++piece) {
      pieces.emplace_back(at, piece);
    }
  }
  uint64_t own = 0;
  {
    WorkTrace::Span span(team.trace(), WorkTrace::Kind::kDealtTasks, std::ssize(pieces), "hashing");
    for (int64_t turn = team.rank(); turn < std::ssize(pieces); turn += team.size()) {
      const auto [at, piece] = pieces[turn];
      span.time(turn, [&] { own += placed(digest_of_piece(files[at], piece), at, piece, ""); });
    }
  }
  return total_of(team, own);
}

std::string share_digest(Team& team, const ForEachFile& files) {
  uint64_t own = 0;
  int64_t at = 0;
  files([&](const fs::path& file, const std::string& role) {
    if (at++ % team.size() == team.rank()) own += placed(digest_of_file(file), at, 0, role);
  });
  return total_of(team, own);
}

void InputWatch::watch(const Paths& files) {
  named_.insert(named_.end(), files.begin(), files.end());
  add(each_of(files));
}

void InputWatch::watch_share(const Team& team, ForEachFile files) {
  add([files = std::move(files), rank = team.rank(), size = team.size()](const FileVisitor& visit) {
    int64_t at = 0;
    files([&](const fs::path& file, const std::string& role) {
      if (at++ % size == rank) visit(file, role);
    });
  });
}

void InputWatch::add(ForEachFile files) {
  Watched& watched = watched_.emplace_back(std::move(files));
  watched.files([&](const fs::path& file, const std::string& /*role*/) {
    watched.stamps.push_back(stamp_of(file));
  });
}

void InputWatch::require_unchanged() const {
  for (const Watched& watched : watched_) {
    auto stamp = watched.stamps.begin();
    watched.files([&](const fs::path& file, const std::string& /*role*/) {
      if (stamp_of(file) == *stamp++) return;
      throw Error(
          "{}: the file changed while the job was reading it, so the work since the last "
          "checkpoint is discarded; run again once it is final",
          file.string());
    });
  }
}

void explain_lost_mappings() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

}  // namespace wring
