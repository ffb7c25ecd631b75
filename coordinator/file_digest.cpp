#include "coordinator/file_digest.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "core/base/digest.h"
#include "core/base/encoding.h"

namespace wring {

uint64_t digest_of_file(const std::filesystem::path& file, uint64_t seed, uintmax_t first,
                        uintmax_t count) {
  // Stored digests depend on this size.
  thread_local std::vector<char> block(size_t{1} << 18U);
  if (std::error_code absent; !std::filesystem::is_regular_file(file, absent)) return seed;
  std::ifstream stream(file, std::ios::binary);
  stream.seekg(static_cast<std::streamoff>(first));
  while (stream && count > 0) {
    stream.read(block.data(), static_cast<std::streamsize>(std::min(count, block.size())));
    const auto read = static_cast<size_t>(stream.gcount());
    if (read > 0) seed = digest_of({block.data(), read}, seed);
    count -= read;
  }
  return seed;
}

uint64_t stamp_of(const std::filesystem::path& file) {
  struct stat status{};
  if (stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return 0;
  return digest_of(encode(status.st_dev, status.st_ino, status.st_size, status.st_mtim.tv_sec,
                          status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec));
}

}  // namespace wring
