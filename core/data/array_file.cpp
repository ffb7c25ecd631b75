#include "core/data/array_file.h"

#include "core/base/error.h"

namespace wring {
namespace {

constexpr std::string_view kNpySuffix = ".npy";
constexpr const char* kOnlyName = "array";

Array make_array(const std::string& origin, const ArrayHeader& header, const FileBytes& bytes) {
  return {origin, header.format, bytes.part(header.size)};
}

}  // namespace

bool is_array_file(const std::filesystem::path& path, std::string_view bytes) {
  const std::string extension = lowercase_extension(path);
  return is_npy(bytes) || is_zip(bytes) || is_idx(bytes) || extension == ".npy" ||
         extension == ".npz" || extension == ".idx";
}

ArrayFile::ArrayFile(const std::filesystem::path& path, const FileBytes& bytes) : path_(path) {
  if (is_npy(bytes.view)) {
    only_ = make_array(path_, parse_npy_header(bytes.view, path_), bytes);
  } else if (is_idx(bytes.view)) {
    only_ = make_array(path_, parse_idx_header(bytes.view, path_), bytes);
  } else if (is_zip(bytes.view)) {
    archive_ = std::make_unique<ZipArchive>(path_, bytes);
    for (const ZipArchive::Member& member : archive_->members()) {
      if (!member.name.ends_with(kNpySuffix) || member.name.starts_with("__MACOSX/")) continue;
      members_.emplace(member.name.substr(0, member.name.size() - kNpySuffix.size()), member);
    }
    if (members_.empty()) {
      throw InputError(
          "{}: the archive holds no NumPy arrays; write it with numpy.savez, or unzip it if it "
          "holds images",
          path_);
    }
  } else {
    throw InputError("{}: the file is {}; write it with numpy.save or numpy.savez", path_,
                     bytes.view.empty() ? "empty" : "not in the .npy, .npz or IDX format");
  }
}

std::vector<std::string> ArrayFile::names() const {
  if (only_) return {kOnlyName};
  std::vector<std::string> result;
  result.reserve(members_.size());
  for (const auto& [name, member] : members_) result.push_back(name);
  return result;
}

bool ArrayFile::contains(const std::string& name) const {
  return only_ ? name == kOnlyName : members_.contains(name);
}

std::string ArrayFile::origin(const std::string& name) const {
  return only_ ? path_ : path_ + ": " + name;
}

ArrayFormat ArrayFile::format(const std::string& name) const {
  if (only_) return {only_->dtype(), only_->shape()};
  const ZipArchive::Member& member = members_.at(name);
  ArrayHeader header = parse_npy_header(archive_->head(member, kMaxHeaderBytes), origin(name));
  check_data_size(header.format, member.size - header.size, origin(name));
  return std::move(header.format);
}

Array ArrayFile::open(const std::string& name) const {
  if (only_) return *only_;
  const FileBytes bytes = archive_->load(members_.at(name));
  return make_array(origin(name), parse_npy_header(bytes.view, origin(name)), bytes);
}

}  // namespace wring
