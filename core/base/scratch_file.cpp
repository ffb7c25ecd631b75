#include "core/base/scratch_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "core/base/error.h"

namespace wring {

ScratchFile::ScratchFile(std::string failure, std::string remedy)
    : failure_(std::move(failure)), remedy_(std::move(remedy)) {
  std::error_code cause;
  std::string name = std::filesystem::temp_directory_path(cause) / "wring-XXXXXX";
  if (cause) fail(cause.value());
  descriptor_ = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor_ < 0) fail(errno);
  unlink(name.c_str());
}

ScratchFile::~ScratchFile() { close(descriptor_); }

size_t ScratchFile::append(std::string_view bytes) {
  const size_t start = size_.fetch_add(bytes.size());
  for (size_t done = 0; done < bytes.size();) {
    const std::string_view rest = bytes.substr(done);
    const ssize_t written =
        pwrite(descriptor_, rest.data(), rest.size(), static_cast<off_t>(start + done));
    if (written >= 0) {
      done += written;
    } else if (errno != EINTR) {
      fail(errno);
    }
  }
  return start;
}

std::shared_ptr<const char> ScratchFile::map(size_t start, size_t count) const {
  const size_t lead = start % sysconf(_SC_PAGESIZE);
  const size_t length = lead + count;
  void* pages =
      mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_, static_cast<off_t>(start - lead));
  if (pages == MAP_FAILED) fail(errno);
  return {static_cast<const char*>(pages) + lead,
          [pages, length](const char* /*bytes*/) { munmap(pages, length); }};
}

void ScratchFile::fail(int cause) const {
  throw Error("{} the temporary folder ({}); set TMPDIR to a folder with room, or {}", failure_,
              std::generic_category().message(cause), remedy_);
}

}  // namespace wring
