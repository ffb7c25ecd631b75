#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <vector>

namespace wring {

// The numbers of the logical CPUs that this process may run on.
std::vector<int> allowed_cores();

// How many cores' worth of time this process's control groups allow, if they set a limit.
// `root` holds proc/ and sys/.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

// The number of threads for rank `index` of a host whose ranks may use `cores_by_rank`. Each core
// goes to one of the ranks that may use it, evenly, as far as `quota` allows. At least 1.
int share_cores(const std::vector<std::vector<int>>& cores_by_rank, size_t index,
                std::optional<double> quota);

// OpenMP's threads spin for milliseconds before they sleep, which on shared cores starves the very
// thread that they wait for. OpenMP reads its settings only as the program loads, so this starts
// the program again with a shorter spin. It returns if the user has set OpenMP's waiting or
// binding, or if that fails. Call it before anything else.
void restart_with_brief_spinning(char** argv);

}  // namespace wring
