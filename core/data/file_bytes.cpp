#include "core/data/file_bytes.h"

#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <vector>

#include "core/base/error.h"
#include "core/base/mapped_file.h"

namespace wring {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 18U;

// Has no name, so that nothing is left behind however the process ends.
class ScratchFile {
 public:
  explicit ScratchFile(std::string origin) : origin_(std::move(origin)) {
    std::error_code failure;
    std::string name = std::filesystem::temp_directory_path(failure) / "wring-XXXXXX";
    if (failure) fail(failure.value());
    descriptor_ = mkstemp(name.data());
    if (descriptor_ < 0) fail(errno);
    unlink(name.c_str());
  }
  ~ScratchFile() { close(descriptor_); }
  ScratchFile(const ScratchFile&) = delete;
  ScratchFile& operator=(const ScratchFile&) = delete;

  void append(std::span<const char> bytes) {
    size_ += bytes.size();
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      if (written >= 0) {
        bytes = bytes.subspan(written);
      } else if (errno != EINTR) {
        fail(errno);
      }
    }
  }

  FileBytes map() const {
    if (size_ == 0) return {};
    void* data = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor_, 0);
    if (data == MAP_FAILED) fail(errno);
    return {std::shared_ptr<void>(data, [size = size_](void* block) { munmap(block, size); }),
            {static_cast<const char*>(data), size_}};
  }

 private:
  [[noreturn]] void fail(int cause) const {
    throw Error(
        "{}: cannot unpack into the temporary folder ({}); set TMPDIR to a folder with room, or "
        "store the data uncompressed",
        origin_, std::generic_category().message(cause));
  }

  std::string origin_;
  int descriptor_ = -1;
  size_t size_ = 0;
};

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
  ScratchFile file(origin);
  std::vector<char> buffer(kChunkBytes);
  while (const size_t count = read(buffer)) file.append({buffer.data(), count});
  return file.map();
}

std::string lowercase_extension(const std::filesystem::path& path) {
  std::string extension = path.extension();
  for (char& letter : extension) letter = std::tolower(static_cast<unsigned char>(letter));
  return extension;
}

}  // namespace wring
