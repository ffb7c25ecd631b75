#include "coordinator/output/own_files.h"

#include <sys/xattr.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "coordinator/file_digest.h"
#include "coordinator/output/output_folder.h"
#include "core/base/digest.h"
#include "core/base/error.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOwnMark = "user.wring.digest";

// A link is the user's own, wherever it leads.
bool is_plain_file(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(fs::symlink_status(path, absent));
}

bool is_empty_file(const fs::path& path) { return is_plain_file(path) && fs::is_empty(path); }

// Null unless the file is a report of wring's. Its steps, which may be large, are passed over.
nlohmann::json read_own_report(const fs::path& path) {
  if (!is_plain_file(path)) return {};
  const auto is_wanted = [](int depth, nlohmann::json::parse_event_t event, nlohmann::json& key) {
    return depth != 1 || event != nlohmann::json::parse_event_t::key || key != "steps";
  };
  nlohmann::json report =
      nlohmann::json::parse(std::ifstream(path), is_wanted, /*allow_exceptions=*/false);
  const bool is_own = report.contains("format") && report.contains("exit_status") &&
                      report.contains("files") &&
                      (report.contains("macs") || report.contains("cases"));
  return is_own ? report : nlohmann::json();
}

fs::path mark_beside(const fs::path& file) {
  return file.parent_path() / fmt::format(".{}.wring-digest", file.filename().string());
}

std::string read_mark(const fs::path& file) {
  std::string mark(digest_text(0).size(), '\0');
  if (lgetxattr(file.c_str(), kOwnMark, mark.data(), mark.size()) < 0) {
    std::ifstream(mark_beside(file)) >> mark;
  }
  return mark;
}

}  // namespace

std::string recorded_digest(const fs::path& file) { return digest_text(digest_of_file(file)); }

EarlierResult::EarlierResult(fs::path folder, const fs::path& report) : folder_(std::move(folder)) {
  nlohmann::json record = read_own_report(report);
  is_of_matrix_ = record.contains("cases");
  for (const nlohmann::json& file : record["files"]) {
    const std::string name = file.is_string() ? file.get<std::string>() : "";
    if (name.empty() || name[0] == '.' || name.find('/') != std::string::npos) continue;
    names_.push_back(name);
    const nlohmann::json::json_pointer digest = "/digests"_json_pointer / name;
    if (record.contains(digest) && record[digest].is_string()) digests_[name] = record[digest];
  }

  const nlohmann::json::json_pointer size = "/size_bytes/compressed"_json_pointer;
  if (!digests_.empty() || !record.contains(size)) return;
  uintmax_t bytes = 0;
  for (const std::string& name : names_) {
    if (!may_hold_model(name)) continue;
    if (!is_plain_file(folder_ / name)) return;
    bytes += fs::file_size(folder_ / name);
  }
  has_other_model_ = record[size] != bytes;
}

bool EarlierResult::lists(const std::string& name) const {
  return std::ranges::count(names_, name) > 0;
}

bool EarlierResult::has_model() const {
  return !is_of_matrix_ && std::ranges::any_of(names_, may_hold_model);
}

bool EarlierResult::is_intact(const std::string& name) const {
  if (!lists(name) || !is_plain_file(folder_ / name)) return false;
  const auto digest = digests_.find(name);
  if (digest == digests_.end()) return !has_other_model_ || !may_hold_model(name);
  return digest->second == recorded_digest(folder_ / name);
}

bool EarlierResult::is_replaceable(const std::string& name) const {
  const fs::path file = folder_ / name;
  if (!lists(name) || !is_plain_file(file)) return false;
  if (fs::is_empty(file)) return true;
  if (name == kRecipeFile || name == kPlainRecipeFile) {
    return MappedFile(file).bytes().starts_with(kFilledInHeader);
  }
  return is_intact(name);
}

void mark_as_own(const fs::path& file) {
  const std::string mark = recorded_digest(file);
  if (lsetxattr(file.c_str(), kOwnMark, mark.data(), mark.size(), 0) != 0) {
    std::ofstream(mark_beside(file)) << mark << '\n';
  }
}

void require_absent_or_own(const fs::path& file) {
  if (std::error_code absent; !fs::exists(fs::symlink_status(file, absent))) return;
  if (is_empty_file(file) || (is_plain_file(file) && read_mark(file) == recorded_digest(file))) {
    return;
  }
  throw InputError(
      "{}: wring did not write this file, or it has changed since, and the output would overwrite "
      "it; remove it, or name another",
      file.string());
}

}  // namespace wring
