#include "coordinator/output/checkpoint_folder.h"

#include <algorithm>
#include <charconv>

#include "coordinator/output/checkpoint_file.h"
#include "coordinator/output/output_folder.h"
#include "core/base/error.h"

namespace wring {

namespace fs = std::filesystem;

fs::path checkpoint_path(const fs::path& folder, const std::string& kind, int64_t number) {
  return folder / fmt::format("{}-{}.checkpoint", kind, number);
}

std::vector<int64_t> checkpoint_numbers(const fs::path& folder, const std::string& kind) {
  std::vector<int64_t> numbers;
  std::error_code absent;
  for (const fs::path& path : fs::directory_iterator(folder, absent)) {
    const std::string name = path.filename();
    int64_t number = 0;
    std::from_chars(&name[name.find('-') + 1], name.data() + name.size(), number);
    if (path == checkpoint_path(folder, kind, number)) numbers.push_back(number);
  }
  std::ranges::sort(numbers, std::greater());
  return numbers;
}

void remove_checkpoints(const fs::path& folder, const std::string& kind, size_t spared) {
  const std::vector<int64_t> numbers = checkpoint_numbers(folder, kind);
  std::error_code ignored;
  for (size_t at = spared; at < numbers.size(); ++at) {
    const fs::path path = checkpoint_path(folder, kind, numbers[at]);
    if (looks_like_checkpoint(path)) fs::remove(path, ignored);
  }
}

void require_only_own_checkpoints(const fs::path& output) {
  const fs::path folder = output / kCheckpointFolder;
  std::vector<fs::path> paths{folder / kUnfinishedCheckpoint};
  for (const char* kind : {kStepKind, kProgressKind, kResultKind}) {
    for (const int64_t number : checkpoint_numbers(folder, kind))
      paths.push_back(checkpoint_path(folder, kind, number));
  }
  for (const fs::path& path : paths) {
    if (std::error_code absent; !fs::exists(path, absent) || looks_like_checkpoint(path)) continue;
    throw InputError(
        "{}: wring did not write this file, and a checkpoint would overwrite it; move it, or "
        "choose another folder with `output:` or --output",
        path.string());
  }
}

void discard_checkpoints(const fs::path& output) {
  for (const char* kind : {kStepKind, kProgressKind, kResultKind})
    remove_checkpoints(output / kCheckpointFolder, kind);
}

}  // namespace wring
