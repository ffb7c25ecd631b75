#include "coordinator/checkpoint_migration.h"

#include <fmt/format.h>

#include "coordinator/file_digest.h"
#include "core/base/digest.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// Format 1 chained one digest through the files or, past 1 GiB, through their sizes and times.
std::string format_1_digest(const ForEachFile& files) {
  constexpr uintmax_t kMostBytesRead = uintmax_t{1} << 30U;
  uint64_t stamps = 0;
  uintmax_t bytes = 0;
  files([&](const fs::path& file, const std::string& role) {
    std::error_code absent;
    const uintmax_t size = fs::file_size(file, absent);
    bytes += absent ? 0 : size;
    const auto time = fs::last_write_time(file, absent).time_since_epoch().count();
    stamps = digest_of(fmt::format("{} {} {}", role, size, time), stamps);
  });
  if (bytes > kMostBytesRead) return digest_text(stamps);
  uint64_t content = 0;
  files([&](const fs::path& file, const std::string& role) {
    content = digest_of_file(file, digest_of(role, content));
  });
  return digest_text(content);
}

// What still holds in the old terms is restated in today's. The rest stays, and matches nothing.
void migrate_format_1(std::string& bytes, const Job& job,
                      const std::vector<Dependencies>& current) {
  CheckpointHeader header;
  decode(bytes, header.stages, header.log);
  const size_t length = encode(header.stages, header.log).size();
  const std::vector<Dependencies> in_old_terms = find_dependencies(
      job, {[](const Paths& files) { return format_1_digest(each_of(files)); }, format_1_digest});
  for (size_t stage = 0; stage < std::min(header.stages.size(), current.size()); ++stage) {
    for (auto& [subject, value] : header.stages[stage]) {
      const auto old = in_old_terms[stage].find(subject);
      if (old == in_old_terms[stage].end() || old->second != value) continue;
      value = current[stage].at(subject);
    }
  }
  bytes.replace(0, length, encode(header));
}

}  // namespace

void migrate(CheckpointContent& content, const Job& job, const std::vector<Dependencies>& current) {
  if (content.format == 1) migrate_format_1(content.bytes, job, current);
}

}  // namespace wring
