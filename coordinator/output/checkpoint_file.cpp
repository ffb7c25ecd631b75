#include "coordinator/output/checkpoint_file.h"

#include <cstring>
#include <fstream>

#include "coordinator/output/output_folder.h"
#include "core/base/digest.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "wringckp";
constexpr uint32_t kFormat = 2;
constexpr size_t kHeaderBytes = kMagic.size() + sizeof kFormat;

uint64_t write_whole(const fs::path& path, const std::function<void(Encoder&)>& write_content) {
  std::ofstream file;
  file.exceptions(std::ios::failbit | std::ios::badbit);
  file.open(path, std::ios::binary);
  file << kMagic;
  Encoder encoder(file);
  encoder(kFormat);
  write_content(encoder);
  file.flush();
  const uint64_t checksum = digest_of(MappedFile(path).bytes());
  encoder(checksum);
  file.close();
  sync_to_disk(path);
  return checksum;
}

}  // namespace

uint64_t write_checkpoint(const fs::path& path,
                          const std::function<void(Encoder&)>& write_content) {
  const fs::path unfinished = path.parent_path() / kUnfinishedCheckpoint;
  try {
    fs::create_directory(path.parent_path());
    const uint64_t checksum = write_whole(unfinished, write_content);
    fs::rename(unfinished, path);
    sync_to_disk(path.parent_path());
    log_debug("wrote " + path.string());
    return checksum;
  } catch (const std::runtime_error&) {
    const std::string cause = std::strerror(errno);
    std::error_code absent;
    fs::remove(unfinished, absent);
    throw Error("{}: cannot write the checkpoint ({})", path.string(), cause);
  }
}

std::optional<CheckpointContent> read_checkpoint(const fs::path& path) {
  if (std::error_code absent; !fs::is_regular_file(path, absent)) return std::nullopt;
  const auto file = std::make_shared<const MappedFile>(path);
  std::string_view bytes = file->bytes();
  uint64_t checksum = 0;
  if (bytes.size() >= kHeaderBytes + sizeof checksum) {
    decode(bytes.substr(bytes.size() - sizeof checksum), checksum);
    bytes.remove_suffix(sizeof checksum);
  }
  if (!bytes.starts_with(kMagic) || checksum != digest_of(bytes)) {
    log_warning(path.string() + ": this checkpoint is damaged, so its work is done again");
    return std::nullopt;
  }
  const auto format = decoded<uint32_t>(bytes.substr(kMagic.size()));
  if (format > kFormat) {
    throw InputError(
        "{}: this wring reads checkpoints up to format {}, not {}; upgrade wring, or add --fresh",
        path.string(), kFormat, format);
  }
  return CheckpointContent{{file, bytes.substr(kHeaderBytes)}, checksum, format};
}

bool looks_like_checkpoint(const fs::path& path) {
  if (!fs::is_regular_file(path)) return false;
  return kMagic.starts_with(MappedFile(path).bytes().substr(0, kMagic.size()));
}

}  // namespace wring
