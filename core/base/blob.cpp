#include "core/base/blob.h"

#include <utility>

#include "core/base/error.h"

namespace wring {

Blob::Blob(std::string bytes) {
  const auto held = std::make_shared<const std::string>(std::move(bytes));
  *this = Blob(held, *held);
}

void BlobWriter::append(std::string_view bytes) {
  const bool is_large = pending_.size() + bytes.size() > kPieceBytes;
  try {
    if (is_large && !file_ && !has_no_file_) {
      file_.emplace("a checkpoint cannot pass through", "set `checkpoint: false`");
    }
  } catch (const Error&) {
    has_no_file_ = true;
  }
  if (!is_large || !file_) {
    pending_ += bytes;
    return;
  }
  file_->append(std::exchange(pending_, {}));
  file_->append(bytes);
}

Blob BlobWriter::finish() && {
  if (!file_) return std::move(pending_);
  file_->append(pending_);
  const std::shared_ptr<const char> mapped = file_->map(0, file_->size());
  return {mapped, {mapped.get(), file_->size()}};
}

std::streamsize BlobWriter::xsputn(const char* bytes, std::streamsize count) {
  append({bytes, static_cast<size_t>(count)});
  return count;
}

}  // namespace wring
