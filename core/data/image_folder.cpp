#include <algorithm>
#include <map>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/text.h"
#include "core/data/image.h"
#include "core/data/image_files.h"
#include "core/data/text_lines.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSupportedExtensions[] = {".jpg", ".jpeg", ".jpe", ".jfif", ".png"};
constexpr std::string_view kUnsupportedExtensions[] = {".webp", ".bmp",  ".gif",  ".tif", ".tiff",
                                                       ".ppm",  ".pgm",  ".pbm",  ".jp2", ".jxl",
                                                       ".heic", ".heif", ".avif", ".dcm"};

bool is_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

ImageName classify_file(const fs::directory_entry& entry) {
  std::error_code ignored;
  if (entry.path().has_extension() || !entry.is_regular_file(ignored)) {
    return classify_name(entry.path());
  }
  return is_jpeg_or_png(MappedFile(entry.path()).bytes()) ? ImageName::kSupported
                                                          : ImageName::kNotImage;
}

// `folder` and all below it, following links. `ancestors` are real paths.
void find_folders(const fs::path& folder, std::vector<fs::path> ancestors,
                  std::vector<std::string>& found) {
  const fs::path real = fs::canonical(folder);
  if (std::ranges::count(ancestors, real) > 0) {
    throw InputError("{}: the link leads back to a folder above it; remove it", folder.string());
  }
  ancestors.push_back(real);
  found.push_back(folder);
  for (const fs::directory_entry& entry : list_folder(folder)) {
    if (is_folder(entry)) find_folders(entry.path(), ancestors, found);
  }
}

// Classes and files are in the order of torchvision's ImageFolder.
class ImageFolder final : public ImageFiles {
 public:
  explicit ImageFolder(const fs::path& root) {
    std::vector<std::string> classes;
    std::vector<std::string> empty_classes;
    for (const fs::directory_entry& entry : list_folder(root)) {
      if (!is_folder(entry)) continue;
      classes.push_back(entry.path().filename());
      const int64_t before = count();
      add_class(root, entry.path(), std::ssize(classes) - 1);
      if (count() == before) empty_classes.push_back(classes.back());
    }
    const int64_t in_classes = count();
    add_images(root, std::nullopt);
    if (in_classes > 0 && count() > in_classes) {
      throw InputError(
          "{}: there are images both in the folder ({}) and in its sub-folders ({}); keep them all "
          "in one place, or list them in a file",
          root.string(), entry(in_classes).image.filename().string(),
          entry(0).image.lexically_relative(root).string());
    }
    report_skipped(root.string());
    if (in_classes > 0) warn_of_classes(root.string(), classes, empty_classes);
  }

  int64_t count() const override { return std::ssize(name_starts_); }

  ListedLabel label_kind() const override {
    return groups_[0].label ? ListedLabel::kInteger : ListedLabel::kNone;
  }

  ImageEntry entry(int64_t index) const override {
    const Group& group = *std::prev(std::ranges::upper_bound(groups_, index, {}, &Group::first));
    return {group.folder / &names_[name_starts_.at(index)], group.label, {}};
  }

  std::string locate(int64_t /*index*/) const override { return ""; }

 private:
  // The images of one folder.
  struct Group {
    fs::path folder;
    std::optional<double> label;
    int64_t first;
  };

  void add_class(const fs::path& root, const fs::path& folder, int64_t label) {
    std::vector<std::string> folders;
    find_folders(folder, {fs::canonical(root)}, folders);
    std::ranges::sort(folders);
    for (const std::string& inner : folders) add_images(inner, label);
  }

  void add_images(const fs::path& folder, std::optional<double> label) {
    const int64_t first = count();
    for (const fs::directory_entry& entry : list_folder(folder)) {
      if (is_folder(entry)) continue;
      const ImageName kind = classify_file(entry);
      if (kind == ImageName::kUnsupported) ++skipped_[lowercase_extension(entry.path())];
      if (kind != ImageName::kSupported) continue;
      name_starts_.push_back(names_.size());
      names_.append(entry.path().filename()).push_back('\0');
    }
    if (count() > first) groups_.push_back({folder, label, first});
  }

  void report_skipped(const std::string& root) const {
    std::vector<std::string> counts;
    counts.reserve(skipped_.size());
    for (const auto& [extension, files] : skipped_) {
      counts.push_back(fmt::format("{} {}", files, extension));
    }
    const std::string skipped = fmt::format(
        "{}: skipping images in formats that cannot be read ({}); convert them to JPEG or PNG",
        root, join(counts));
    if (count() == 0) {
      if (!counts.empty()) throw InputError(skipped);
      throw InputError("{}: the folder holds no JPEG, PNG or .npz files; check the path", root);
    }
    if (!counts.empty()) log_warning(skipped);
  }

  // The ways in which sub-folders give other labels than their owner expects.
  static void warn_of_classes(const std::string& root, const std::vector<std::string>& classes,
                              const std::vector<std::string>& empty_classes) {
    if (!empty_classes.empty()) {
      log_warning(fmt::format("{}: these sub-folders hold no images, but count as classes: {}",
                              root, join(empty_classes, 5)));
    }
    if (classes.size() == 1) {
      log_warning(fmt::format("{}: '{}' is the only sub-folder, so every image is of class 0", root,
                              classes[0]));
    }
    const auto is_number = [](const std::string& name) { return parse_number(name).has_value(); };
    if (!std::ranges::all_of(classes, is_number)) return;
    for (int64_t label = 0; label < std::ssize(classes); ++label) {
      if (parse_number(classes[label]) == static_cast<double>(label)) continue;
      log_warning(fmt::format(
          "{}: classes go by the sorted names of sub-folders, so '{}' is class {}; to give other "
          "numbers, list the images in a file",
          root, classes[label], label));
      return;
    }
  }

  std::vector<Group> groups_;
  std::string names_;  // each ends in a zero byte; one block keeps a million of them small
  std::vector<size_t> name_starts_;
  std::map<std::string, int64_t> skipped_;  // counts by extension
};

}  // namespace

ImageName classify_name(const fs::path& path) {
  const std::string extension = lowercase_extension(path);
  if (std::ranges::count(kSupportedExtensions, extension) > 0) return ImageName::kSupported;
  if (std::ranges::count(kUnsupportedExtensions, extension) > 0) return ImageName::kUnsupported;
  return ImageName::kNotImage;
}

std::vector<fs::directory_entry> list_folder(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code failure;
  for (fs::directory_iterator at(folder, failure); !failure && at != fs::directory_iterator();
       at.increment(failure)) {
    const std::string name = at->path().filename();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(*at);
  }
  if (failure) {
    throw InputError("{}: cannot list the folder ({}); check its permissions", folder.string(),
                     failure.message());
  }
  std::ranges::sort(entries, [](const fs::directory_entry& a, const fs::directory_entry& b) {
    return a.path().native() < b.path().native();
  });
  return entries;
}

std::unique_ptr<ImageFiles> open_image_folder(const fs::path& path) {
  return std::make_unique<ImageFolder>(path);
}

}  // namespace wring
