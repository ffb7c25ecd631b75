#include "core/data/file_bytes.h"

#include <zlib.h>

#include <cctype>
#include <vector>

#include "core/base/error.h"
#include "core/base/mapped_file.h"
#include "core/base/scratch_file.h"

namespace wring {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 18U;

FileBytes gunzip(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) throw InputError("{}: cannot read the file; check its permissions", path.string());
  return unpack_to_scratch(path.string(), [&](std::span<char> buffer) {
    const int count = gzread(file.get(), buffer.data(), buffer.size());
    int status = Z_OK;
    gzerror(file.get(), &status);
    if (status != Z_OK) {
      throw InputError("{}: the gzip file is {}; copy or download it again", path.string(),
                       status == Z_BUF_ERROR ? "truncated" : "damaged");
    }
    return static_cast<size_t>(count);
  });
}

}  // namespace

FileBytes load_file(const std::filesystem::path& path) {
  const auto file = std::make_shared<const MappedFile>(path);
  if (file->bytes().starts_with("\x1f\x8b")) return gunzip(path);
  return {file, file->bytes()};
}

FileBytes unpack_to_scratch(const std::string& origin,
                            const std::function<size_t(std::span<char>)>& read) {
  ScratchFile file(origin + ": cannot unpack into", "store the data uncompressed");
  std::vector<char> buffer(kChunkBytes);
  while (const size_t count = read(buffer)) file.append({buffer.data(), count});
  if (file.size() == 0) return {};
  const std::shared_ptr<const char> bytes = file.map(0, file.size());
  return {bytes, {bytes.get(), file.size()}};
}

std::string lowercase_extension(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = std::tolower(static_cast<unsigned char>(letter));
  return extension;
}

}  // namespace wring
