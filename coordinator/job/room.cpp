#include "coordinator/job/room.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace wring {

namespace fs = std::filesystem;

int64_t memory_of_host() {
  struct sysinfo machine{};
  sysinfo(&machine);
  auto memory = static_cast<int64_t>(machine.totalram * machine.mem_unit);
  // A line is `number:controllers:group`. Version 2 names no controller, and its limit may be
  // `max`.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string number, controllers, group; std::getline(groups, number, ':') &&
                                               std::getline(groups, controllers, ':') &&
                                               std::getline(groups, group);) {
    if (!controllers.empty() && controllers != "memory") continue;
    fs::path folder = fs::path("/sys/fs/cgroup") / controllers;
    for (const fs::path& part : fs::path(group)) {
      folder /= part.relative_path();
      std::ifstream file(folder / (controllers.empty() ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t limit = 0; file >> limit) memory = std::min(memory, limit);
    }
  }
  return memory + static_cast<int64_t>(machine.totalswap * machine.mem_unit);
}

std::optional<int64_t> memory_of_process() {
  rlimit limit{};
  if (getrlimit(RLIMIT_DATA, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return static_cast<int64_t>(limit.rlim_cur);
}

std::optional<FreeSpace> free_space(fs::path folder) {
  struct stat status{};
  folder = fs::absolute(folder);
  while (stat(folder.c_str(), &status) != 0 && folder.has_relative_path()) {
    folder = folder.parent_path();
  }
  std::error_code failure;
  const fs::space_info space = fs::space(folder, failure);
  if (failure || space.capacity == 0) return std::nullopt;
  return FreeSpace{static_cast<int64_t>(space.available), status.st_dev};
}

}  // namespace wring
