#include "core/base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/base/error.h"

namespace wring {
namespace {

[[noreturn]] void refuse(const std::filesystem::path& path, std::error_code cause) {
  throw InputError("{}: cannot read the file ({}); check the path and its permissions",
                   path.string(), cause.message());
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  std::error_code failure;
  size_ = std::filesystem::file_size(path, failure);
  if (failure) refuse(path, failure);
  if (size_ == 0) return;

  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) refuse(path, {errno, std::generic_category()});
  data_ = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
  failure = {errno, std::generic_category()};
  close(descriptor);
  if (data_ == MAP_FAILED) refuse(path, failure);
}

MappedFile::~MappedFile() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace wring
