#include "worker/comm/cores.h"

#include <sched.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <string>

namespace wring {
namespace {

namespace fs = std::filesystem;

// Version 2 keeps "QUOTA PERIOD" in one file, and version 1 in two. No limit is "max" or -1.
std::optional<double> read_quota(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::vector<int> allowed_cores() {
  constexpr int kMostCores = 8192;
  std::vector<cpu_set_t> mask(kMostCores / CPU_SETSIZE);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  sched_getaffinity(0, bytes, mask.data());
  std::vector<int> cores;
  for (int core = 0; core < kMostCores; ++core) {
    if (CPU_ISSET_S(core, bytes, mask.data())) cores.push_back(core);
  }
  return cores;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream memberships(root / "proc/self/cgroup");
  // Each line is "ID:CONTROLLERS:PATH"; version 2 lists no controllers.
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / (unified ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (const auto quota = read_quota(mount / group)) {
        tightest = std::min(tightest.value_or(*quota), *quota);
      }
      if (group.empty()) break;
    }
  }
  return tightest;
}

int share_cores(const std::vector<std::vector<int>>& cores_by_rank, size_t index,
                std::optional<double> quota) {
  std::map<int, std::vector<size_t>> users;
  for (size_t rank = 0; rank < cores_by_rank.size(); ++rank) {
    for (const int core : cores_by_rank[rank]) users[core].push_back(rank);
  }
  std::vector<int> shares(cores_by_rank.size());
  for (const auto& [core, ranks] : users) {
    ++shares[*std::ranges::min_element(ranks, {}, [&](size_t rank) { return shares[rank]; })];
  }
  if (quota) {
    for (auto total = std::ssize(users); total > std::llround(std::ceil(*quota)); --total) {
      --*std::ranges::max_element(shares);
    }
  }
  return std::max(shares[index], 1);
}

void restart_with_brief_spinning(char** argv) {
  // With binding, the new program would inherit this thread's one core as all that it may use.
  for (const char* setting :
       {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}) {
    if (std::getenv(setting) != nullptr) return;
  }
  const bool program_is_the_loader = getauxval(AT_BASE) == 0;
  std::error_code failure;
  const fs::path program = fs::read_symlink("/proc/self/exe", failure);
  if (program_is_the_loader || failure || setenv("GOMP_SPINCOUNT", "1000", 0) != 0) return;
  execv(program.c_str(), argv);
}

}  // namespace wring
