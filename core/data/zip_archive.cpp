#include "core/data/zip_archive.h"

#include <zip.h>

#include "core/base/error.h"

namespace wring {
namespace {

struct ZipError : zip_error_t {
  ZipError() { zip_error_init(this); }
  ~ZipError() { zip_error_fini(this); }
  ZipError(const ZipError&) = delete;
  ZipError& operator=(const ZipError&) = delete;
};

[[noreturn]] void refuse(const std::string& origin, std::string_view cause) {
  throw InputError("{}: the archive is truncated or damaged ({}); copy or save it again", origin,
                   cause);
}

bool add_member(zip_t* archive, const NewZipMember& member) {
  std::vector<zip_buffer_fragment_t> fragments;
  for (const std::string_view piece : member.pieces) {
    auto* data = reinterpret_cast<zip_uint8_t*>(const_cast<char*>(piece.data()));
    if (!piece.empty()) fragments.push_back({data, piece.size()});
  }
  zip_source_t* source = zip_source_buffer_fragment(archive, fragments.data(), fragments.size(), 0);
  if (source == nullptr) return false;
  const zip_int64_t index = zip_file_add(archive, member.name.c_str(), source, ZIP_FL_ENC_UTF_8);
  if (index < 0) {
    zip_source_free(source);
    return false;
  }
  // With a fixed date, equal contents give equal bytes.
  constexpr zip_uint16_t kFirstOfJanuary1980 = 0x21;
  return zip_set_file_compression(archive, index, ZIP_CM_STORE, 0) == 0 &&
         zip_file_set_dostime(archive, index, 0, kFirstOfJanuary1980, 0) == 0;
}

}  // namespace

// libzip has no call that says where a member's data lie. Serving its reads from the mapped file
// shows the place, which lets a stored member be used with no copy.
struct ZipArchive::Cursor {
  FileBytes bytes;
  size_t position = 0;
  ZipError error;

  static zip_int64_t serve(void* self, void* data, zip_uint64_t length, zip_source_cmd_t command) {
    auto& [bytes, position, error] = *static_cast<Cursor*>(self);
    switch (command) {
      case ZIP_SOURCE_SUPPORTS:
        return ZIP_SOURCE_SUPPORTS_SEEKABLE;
      case ZIP_SOURCE_OPEN:
        position = 0;
        return 0;
      case ZIP_SOURCE_READ: {
        const size_t count = bytes.view.copy(static_cast<char*>(data), length, position);
        position += count;
        return count;
      }
      case ZIP_SOURCE_SEEK: {
        const zip_int64_t target =
            zip_source_seek_compute_offset(position, bytes.view.size(), data, length, &error);
        if (target < 0) return -1;
        position = target;
        return 0;
      }
      case ZIP_SOURCE_TELL:
        return position;
      case ZIP_SOURCE_STAT: {
        auto* status = static_cast<zip_stat_t*>(data);
        zip_stat_init(status);
        status->size = bytes.view.size();
        status->valid = ZIP_STAT_SIZE;
        return sizeof(zip_stat_t);
      }
      case ZIP_SOURCE_ERROR:
        return zip_error_to_data(&error, data, length);
      default:
        return 0;
    }
  }
};

class ZipArchive::MemberReader {
 public:
  MemberReader(const ZipArchive& archive, const Member& member)
      : origin_(archive.origin_),
        file_(zip_fopen_index(archive.archive_, member.index, 0), zip_fclose) {
    if (!file_) refuse(origin_, zip_strerror(archive.archive_));
  }

  size_t read(std::span<char> buffer) {
    const zip_int64_t count = zip_fread(file_.get(), buffer.data(), buffer.size());
    if (count < 0) refuse(origin_, zip_file_strerror(file_.get()));
    return count;
  }

 private:
  const std::string& origin_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_;
};

bool is_zip(std::string_view bytes) {
  return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6");
}

ZipArchive::ZipArchive(std::string origin, FileBytes bytes)
    : origin_(std::move(origin)), cursor_(std::make_unique<Cursor>()) {
  cursor_->bytes = std::move(bytes);
  ZipError error;
  zip_source_t* source = zip_source_function_create(Cursor::serve, cursor_.get(), &error);
  if (source != nullptr) archive_ = zip_open_from_source(source, ZIP_RDONLY, &error);
  if (archive_ == nullptr) {
    zip_source_free(source);
    refuse(origin_, zip_error_strerror(&error));
  }
}

ZipArchive::~ZipArchive() { zip_discard(archive_); }

std::vector<ZipArchive::Member> ZipArchive::members() const {
  std::vector<Member> result;
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive_, 0); ++index) {
    zip_stat_t status;
    if (zip_stat_index(archive_, index, 0, &status) != 0) refuse(origin_, zip_strerror(archive_));
    result.push_back({status.name, status.index, status.size, status.comp_method == ZIP_CM_STORE});
  }
  return result;
}

std::string ZipArchive::head(const Member& member, size_t count) const {
  std::string bytes(std::min<uint64_t>(count, member.size), '\0');
  bytes.resize(MemberReader(*this, member).read(bytes));
  return bytes;
}

FileBytes ZipArchive::load(const Member& member) const {
  if (member.stored) {
    constexpr size_t kProbeBytes = 64;
    const std::string start = head(member, kProbeBytes);
    FileBytes bytes = cursor_->bytes.part(cursor_->position - start.size(), member.size);
    if (bytes.view.size() == member.size && bytes.view.starts_with(start)) return bytes;
  }
  MemberReader reader(*this, member);
  return unpack_to_scratch(origin_, [&](std::span<char> buffer) { return reader.read(buffer); });
}

void write_zip(const std::filesystem::path& path, const std::vector<NewZipMember>& members) {
  const auto cannot_write = [&](std::string_view cause) {
    return InputError("{}: cannot write the file ({}); check that its folder exists and has room",
                      path.string(), cause);
  };
  int code = 0;
  std::unique_ptr<zip_t, void (*)(zip_t*)> archive(
      zip_open(path.c_str(), ZIP_CREATE | ZIP_TRUNCATE, &code), zip_discard);
  if (!archive) {
    ZipError error;
    zip_error_init_with_code(&error, code);
    throw cannot_write(zip_error_strerror(&error));
  }
  for (const NewZipMember& member : members) {
    if (!add_member(archive.get(), member)) throw cannot_write(zip_strerror(archive.get()));
  }
  // Closing writes a temporary file and renames it. It frees the archive only if it succeeds.
  zip_t* closing = archive.release();
  if (zip_close(closing) != 0) {
    archive.reset(closing);
    throw cannot_write(zip_strerror(closing));
  }
}

}  // namespace wring
