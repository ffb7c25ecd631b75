#include <algorithm>

#include "core/base/error.h"
#include "core/data/image_files.h"
#include "core/data/label_reader.h"

namespace wring {
namespace {

std::filesystem::path resolve_listed(const std::filesystem::path& folder, std::string name) {
  std::ranges::replace(name, '\\', '/');
  return folder / name;
}

// A separate label file takes the place of the list's labels.
bool needs_listed_labels(const DatasetOptions& options) {
  return !options.classes.are_unused && options.labels.empty();
}

Table read_list(const DatasetOptions& options, FileBytes bytes) {
  const auto is_file = [folder = options.path.parent_path()](const std::string& name) {
    std::error_code ignored;
    return std::filesystem::is_regular_file(resolve_listed(folder, name), ignored);
  };
  return {options.path, std::move(bytes),
          needs_listed_labels(options) ? TableUse::kImages : TableUse::kUnlabelledImages,
          options.classes, is_file};
}

std::string_view describe_listed(const std::string& label) {
  if (label.empty()) return "no label";
  return has_image_extension(label) ? "a mask" : "a label";
}

class ImageList final : public ImageFiles {
 public:
  ImageList(const DatasetOptions& options, FileBytes bytes)
      : folder_(options.path.parent_path()),
        table_(read_list(options, std::move(bytes))),
        labels_(options.classes) {
    if (count() == 0) {
      throw InputError("{}: the list names no images; write one `image label` a line",
                       options.path.string());
    }
    for (int64_t line = 0; line < count(); ++line) {
      if (!table_.row(line).name.empty()) continue;
      throw InputError("{}: the row names no image; remove it", table_.locate(line));
    }
    try {
      kind_ = survey_labels();
    } catch (const InputError&) {
      if (needs_listed_labels(options)) throw;
    }
  }

  int64_t count() const override { return table_.count(); }
  ListedLabel label_kind() const override { return kind_; }

  ImageEntry entry(int64_t index) const override {
    const Table::Row row = table_.row(index);
    ImageEntry entry{.image = resolve_listed(folder_, row.name)};
    if (kind_ == ListedLabel::kMask) {
      entry.mask = resolve_listed(folder_, row.label);
    } else if (kind_ != ListedLabel::kNone) {
      entry.label = labels_.value(row.label);
    }
    return entry;
  }

  std::string locate(int64_t index) const override { return table_.locate(index); }

 private:
  ListedLabel survey_labels() {
    const std::string first = table_.row(0).label;
    for (int64_t line = 1; line < count(); ++line) {
      const std::string_view kind = describe_listed(table_.row(line).label);
      if (kind == describe_listed(first)) continue;
      throw InputError("{}: the line has {}, but {} has {}; label every line alike, or none",
                       locate(line), kind, locate(0), describe_listed(first));
    }
    if (first.empty()) return ListedLabel::kNone;
    if (has_image_extension(first)) return ListedLabel::kMask;
    labels_.survey(table_,
                   "follow the image with one class index, one value or one PNG mask, or name the "
                   "columns in a first line, as in `image,label,note`");
    return labels_.are_all_whole() ? ListedLabel::kInteger : ListedLabel::kReal;
  }

  std::filesystem::path folder_;
  Table table_;
  LabelReader labels_;
  ListedLabel kind_ = ListedLabel::kNone;
};

}  // namespace

std::unique_ptr<ImageFiles> open_image_list(const DatasetOptions& options, FileBytes bytes) {
  return std::make_unique<ImageList>(options, std::move(bytes));
}

}  // namespace wring
