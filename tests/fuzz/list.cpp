// Lists of images, and text files of labels.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "core/data/image_files.h"
#include "core/data/labels.h"
#include "core/data/text_lines.h"
#include "tests/fuzz/fuzzing.h"

namespace {

void read_images(std::string_view bytes) {
  const auto list = wring::open_image_list({.path = "no-such-folder/list.txt"}, {nullptr, bytes});
  for (int64_t index = 0; index < list->count(); ++index) list->entry(index);
  list->locate(list->count() - 1);
}

// Label files are opened by their path.
void read_labels(std::string_view bytes, int64_t count) {
  static const int file = memfd_create("labels", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, bytes.data(), bytes.size(), 0) != std::ssize(bytes)) {
    std::abort();
  }
  const auto labels =
      wring::open_label_file({.labels = fmt::format("/proc/self/fd/{}", file)}, count);
  const int64_t samples[] = {count - 1, 0};
  labels->read(samples);
  labels->locate(count - 1);
}

}  // namespace

// The first byte chooses the reader, and whether the labels have a header.
void read_input(std::string_view bytes) {
  if (bytes.empty()) return;
  const auto choice = static_cast<unsigned char>(bytes[0]) % 4;
  bytes.remove_prefix(1);
  if (choice < 2) return read_images(bytes);
  const int64_t count = wring::TextLines("labels", {nullptr, bytes}).count() - choice % 2;
  if (count > 0) read_labels(bytes, count);
}
