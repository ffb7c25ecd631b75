#include <algorithm>

#include "core/base/error.h"
#include "core/data/image_files.h"
#include "core/data/labels.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool has_image_extension(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot != kNowhere &&
         classify_name("x" + std::string(name.substr(dot))) != ImageName::kNotImage;
}

size_t end_of_quoted(std::string_view line) {
  size_t quote = line.find('"', 1);
  while (quote != kNowhere && line.substr(quote, 2) == "\"\"") quote = line.find('"', quote + 2);
  return quote == kNowhere ? line.size() : quote + 1;
}

// Where the image's name ends. A name may hold any separator, so its extension is the best guide.
size_t end_of_name(std::string_view line) {
  if (line.starts_with('"')) return end_of_quoted(line);
  const size_t last = line.find_last_of(kSeparators);
  if (last == kNowhere) return line.size();
  const bool ends_in_number = parse_number(unquote(line.substr(last + 1))).has_value();
  if (ends_in_number && has_image_extension(trim_separators(line.substr(0, last)))) return last;
  for (size_t end = line.find_first_of(kSeparators); end != kNowhere;
       end = line.find_first_of(kSeparators, end + 1)) {
    if (has_image_extension(line.substr(0, end))) return end;
  }
  return ends_in_number ? last : std::min(line.find('\t'), line.size());
}

struct Fields {
  std::string image;
  std::string label;  // empty if there is none
};

Fields split(std::string_view line) {
  const size_t end = end_of_name(line);
  const std::string_view name = trim_separators(line.substr(0, end));
  const std::string_view rest = trim_separators(line.substr(end));
  return {name.starts_with('"') ? unquote(name) : std::string(name),
          rest.starts_with('#') ? "" : unquote(rest)};
}

std::string_view describe(ListedLabel kind) {
  if (kind == ListedLabel::kNone) return "no label";
  return kind == ListedLabel::kMask ? "a mask" : "a label";
}

class ImageList final : public ImageFiles {
 public:
  ImageList(const std::filesystem::path& path, FileBytes bytes)
      : folder_(path.parent_path()), lines_(path, std::move(bytes)) {
    for (int rows = 0; rows < kMaxHeaderRows && count() > 1 && is_header(lines_[0]); ++rows) {
      lines_.drop_header();
    }
    if (count() == 0) {
      throw InputError("{}: the list names no images; write one `image label` a line",
                       path.string());
    }
    kind_ = kind_of(0);
    for (int64_t line = 1; line < count(); ++line) {
      const ListedLabel kind = kind_of(line);
      if (describe(kind) != describe(kind_)) {
        throw InputError("{}: the line has {}, but {} has {}; label every line alike, or none",
                         locate(line), describe(kind), locate(0), describe(kind_));
      }
      if (kind == ListedLabel::kReal) kind_ = kind;
    }
  }

  int64_t count() const override { return lines_.count(); }
  ListedLabel label_kind() const override { return kind_; }

  ImageEntry entry(int64_t index) const override {
    const Fields fields = split(lines_[index]);
    if (kind_ == ListedLabel::kMask) return {resolve(fields.image), {}, resolve(fields.label)};
    return {resolve(fields.image), parse_number(fields.label), {}};
  }

  std::string locate(int64_t index) const override { return lines_.locate(index); }

 private:
  // Column names, and perhaps a title above them.
  static constexpr int kMaxHeaderRows = 3;

  std::filesystem::path resolve(std::string name) const {
    std::ranges::replace(name, '\\', '/');
    return folder_ / name;
  }

  bool is_header(std::string_view line) const {
    const Fields fields = split(line);
    std::error_code ignored;
    return !has_image_extension(fields.image) && !parse_number(fields.label) &&
           !std::filesystem::is_regular_file(resolve(fields.image), ignored);
  }

  ListedLabel kind_of(int64_t line) const {
    const std::string label = split(lines_[line]).label;
    if (label.empty()) return ListedLabel::kNone;
    if (const std::optional<double> number = parse_number(label)) {
      return is_whole(*number) ? ListedLabel::kInteger : ListedLabel::kReal;
    }
    if (has_image_extension(label)) return ListedLabel::kMask;
    throw InputError(
        "{}: the label {:?} is not a number; follow the image with one class index (not a name), "
        "one value or one PNG mask",
        locate(line), label.substr(0, 80));
  }

  std::filesystem::path folder_;
  TextLines lines_;
  ListedLabel kind_ = ListedLabel::kNone;
};

}  // namespace

std::unique_ptr<ImageFiles> open_image_list(const std::filesystem::path& path, FileBytes bytes) {
  return std::make_unique<ImageList>(path, std::move(bytes));
}

}  // namespace wring
