#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace wring {

// Bytes of a mapped file, which cost no private memory. Copies share the mapping.
struct FileBytes {
  std::shared_ptr<const void> owner;
  std::string_view view;

  FileBytes part(size_t offset, size_t count = std::string_view::npos) const {
    return {owner, view.substr(offset, count)};
  }
};

// Maps a file, unpacking it first if it is gzipped. Throws InputError.
FileBytes load_file(const std::filesystem::path& path);

// Maps all that `read` yields, by way of an unlinked file in the temporary folder. `read` fills
// part of a buffer and returns how much, or 0 at the end. `origin` names the data in messages.
FileBytes unpack_to_scratch(const std::string& origin,
                            const std::function<size_t(std::span<char>)>& read);

// In lower case, with the dot: ".jpg" for "Photo.JPG".
std::string lowercase_extension(const std::filesystem::path& path);

}  // namespace wring
