#include "core/files/huggingface/cache.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>

#include "core/base/error.h"
#include "core/base/text.h"

namespace wring::huggingface {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() {
  for (const auto& [variable, below] : {std::pair("HF_HUB_CACHE", ""),
                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                        {"HF_HOME", "hub"},
                                        {"XDG_CACHE_HOME", "huggingface/hub"},
                                        {"HOME", ".cache/huggingface/hub"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::absolute(value) / below;
  }
  return {};
}

// A model that was fetched by its commit has no reference, so a lone snapshot serves too.
std::optional<fs::path> main_snapshot(const fs::path& repository) {
  std::string commit;
  std::ifstream(repository / "refs" / "main") >> commit;
  std::error_code absent;
  const std::vector<fs::path> snapshots(fs::directory_iterator(repository / "snapshots", absent),
                                        {});
  for (const fs::path& snapshot : snapshots) {
    if (commit.empty() ? snapshots.size() == 1 : snapshot.filename() == commit) return snapshot;
  }
  return std::nullopt;
}

}  // namespace

bool is_hub_name(const std::string& name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("-_./").find(letter) != std::string::npos;
  };
  return !name.empty() && name.front() != '/' && name.front() != '.' && name.back() != '/' &&
         std::ranges::count(name, '/') <= 1 && std::ranges::all_of(name, is_allowed);
}

std::optional<fs::path> find_in_cache(const std::string& name) {
  if (!is_hub_name(name)) return std::nullopt;
  const size_t slash = name.find('/');
  const std::string own = name.substr(slash + 1);
  const std::string owner = slash == std::string::npos ? "" : name.substr(0, slash) + "--";
  const fs::path cache = cache_folder();
  if (auto exact = main_snapshot(cache / ("models--" + owner + own)); exact || !owner.empty()) {
    return exact;
  }

  std::optional<fs::path> found;
  std::vector<std::string> names;
  std::error_code absent;
  for (const fs::path& repository : fs::directory_iterator(cache, absent)) {
    std::string entry = repository.filename();
    if (!matches_glob("models--*--" + own, entry)) continue;
    if (auto snapshot = main_snapshot(repository)) {
      found = std::move(snapshot);
      entry.erase(0, entry.find("--") + 2);
      names.push_back(entry.replace(entry.find("--"), 2, "/"));
    }
  }
  if (names.size() <= 1) return found;
  std::ranges::sort(names);
  throw InputError(
      "{}: the Hugging Face cache has several models of this name, {}; give one of them", name,
      join(names));
}

}  // namespace wring::huggingface
