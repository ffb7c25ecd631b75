#include <algorithm>
#include <array>
#include <span>

#include "core/base/context.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/base/text.h"
#include "core/data/class_numbers.h"
#include "core/data/image.h"
#include "core/data/image_files.h"
#include "core/data/name_order.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSupportedExtensions[] = {".jpg",  ".jpeg", ".jpe", ".jfif", ".png",
                                                     ".webp", ".bmp",  ".dib", ".tif",  ".tiff"};
constexpr std::string_view kUnsupportedExtensions[] = {
    ".gif",  ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jxl", ".heic", ".heif",
    ".avif", ".dcm", ".tga", ".exr", ".psd", ".dng", ".cr2", ".cr3", ".nef",  ".arw"};

// GIF, JPEG 2000, HEIF and AVIF, which are what an image without an extension may well be.
bool is_unsupported_image(std::string_view bytes) {
  if (bytes.starts_with("GIF87a") || bytes.starts_with("GIF89a")) return true;
  bytes.remove_prefix(std::min<size_t>(bytes.size(), 4));
  return std::ranges::any_of(std::array{"jP  ", "ftyphei", "ftypmif1", "ftypavi"},
                             [&](const char* brand) { return bytes.starts_with(brand); });
}

bool is_folder(const fs::directory_entry& entry) {
  std::error_code ignored;
  return entry.is_directory(ignored);
}

ImageName classify_file(const fs::directory_entry& entry) {
  std::error_code ignored;
  if (entry.path().has_extension() || !entry.is_regular_file(ignored)) {
    return classify_name(entry.path());
  }
  const MappedFile file(entry.path());
  if (is_readable_image(file.bytes())) return ImageName::kSupported;
  return is_unsupported_image(file.bytes()) ? ImageName::kUnsupported : ImageName::kNotImage;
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
  explicit ImageFolder(const DatasetOptions& options) {
    const fs::path& root = options.path;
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
    require_readable_images(root.string());
    if (in_classes == 0 || !options.labels.empty() || options.classes.are_unused) return;
    const ClassNumbers numbers(options.classes);
    for (Group& group : groups_) {
      in_context(root.string(), [&] {
        group.label = numbers.of_folder(classes[group.class_folder]).value_or(group.class_folder);
      });
    }
    if (numbers.are_listed() || options.classes.order) return;
    if (!empty_classes.empty()) {
      log_warning(fmt::format("{}: these sub-folders hold no images, but count as classes: {}",
                              root.string(), join(empty_classes, 5)));
    }
    if (classes.size() == 1 && options.classes.folders.empty()) {
      log_warning(fmt::format("{}: '{}' is the only sub-folder, so every image is of class 0",
                              root.string(), classes[0]));
    }
  }

  int64_t count() const override { return std::ssize(name_starts_); }

  ListedLabel label_kind() const override {
    return groups_[0].label ? ListedLabel::kInteger : ListedLabel::kNone;
  }

  ImageEntry entry(int64_t index) const override {
    const Group& group = group_of(index);
    return {group.folder / &names_[name_starts_.at(index)], group.label, {}};
  }

  std::string locate(int64_t /*index*/) const override { return ""; }

  // Zero bytes make the names sort as the images are: by class, by folder, and then by file.
  std::vector<int64_t> numeric_places() const override {
    return find_numeric_places(count(), [&](int64_t index) {
      const Group& group = group_of(index);
      std::string name = group.folder;
      if (group.end_of_class < name.size()) name[group.end_of_class] = '\0';
      return name.append(2, '\0').append(&names_[name_starts_[index]]);
    });
  }

 private:
  // The images of one folder.
  struct Group {
    fs::path folder;
    std::optional<double> label;
    int64_t first;
    int64_t class_folder = 0;                 // its place among the root's
    size_t end_of_class = std::string::npos;  // the length of that folder's path
  };

  const Group& group_of(int64_t index) const {
    return *std::prev(std::ranges::upper_bound(groups_, index, {}, &Group::first));
  }

  void add_class(const fs::path& root, const fs::path& folder, int64_t label) {
    std::vector<std::string> folders;
    find_folders(folder, {fs::canonical(root)}, folders);
    std::ranges::sort(folders);
    const size_t first_group = groups_.size();
    for (const std::string& inner : folders) add_images(inner, label);
    for (Group& group : std::span(groups_).subspan(first_group)) {
      group.class_folder = label;
      group.end_of_class = folder.native().size();
    }
  }

  void add_images(const fs::path& folder, std::optional<double> label) {
    const int64_t first = count();
    for (const fs::directory_entry& entry : list_folder(folder)) {
      if (is_folder(entry)) continue;
      const ImageName kind = classify_file(entry);
      if (kind == ImageName::kUnsupported) unsupported_.push_back(entry.path());
      if (kind != ImageName::kSupported) continue;
      name_starts_.push_back(names_.size());
      names_.append(entry.path().filename()).push_back('\0');
    }
    if (count() > first) groups_.push_back({folder, label, first});
  }

  void require_readable_images(const std::string& root) const {
    if (!unsupported_.empty()) {
      throw InputError(
          "{}: {} in a format that cannot be read ({}); convert to {}, or name only the others in "
          "a list",
          root, count_of(std::ssize(unsupported_), "image is", "images are"), join(unsupported_, 3),
          kImageFormats);
    }
    if (count() > 0) return;
    throw InputError("{}: the folder holds no {} images, and no .npz files; check the path", root,
                     kImageFormats);
  }

  std::vector<Group> groups_;
  std::string names_;  // each ends in a zero byte; one block keeps a million of them small
  std::vector<size_t> name_starts_;
  std::vector<std::string> unsupported_;
};

}  // namespace

ImageName classify_name(const fs::path& path) {
  const std::string extension = lowercase_extension(path);
  if (std::ranges::count(kSupportedExtensions, extension) > 0) return ImageName::kSupported;
  if (std::ranges::count(kUnsupportedExtensions, extension) > 0) return ImageName::kUnsupported;
  return ImageName::kNotImage;
}

bool has_image_extension(std::string_view name) {
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos &&
         classify_name("x" + std::string(name.substr(dot))) != ImageName::kNotImage;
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

std::unique_ptr<ImageFiles> open_image_folder(const DatasetOptions& options) {
  return std::make_unique<ImageFolder>(options);
}

std::vector<std::string> find_class_folders(const fs::path& path) {
  std::vector<std::string> names;
  try {
    for (const fs::directory_entry& entry : list_folder(path)) {
      if (is_folder(entry)) {
        names.push_back(entry.path().filename());
      } else if (classify_file(entry) != ImageName::kNotImage ||
                 lowercase_extension(entry.path()) == ".npz") {
        return {};
      }
    }
  } catch (const InputError&) {  // it is reported if something reads the samples
    return {};
  }
  return names;
}

}  // namespace wring
