#include "core/data/coco.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/base/error.h"
#include "core/data/file_bytes.h"

namespace wring {
namespace {

// The fields that matter of an image, an annotation or a category. An id may be a number or text.
struct Record {
  using Id = std::pair<double, std::string>;
  std::optional<Id> id, image_id, category_id;
  std::string file_name;
  std::vector<double> bbox;
  std::optional<double> area;
  double width = 0, height = 0;
  bool is_crowd = false;
};

// Reads events instead of building a tree, since outlines make up most of a file and go unused.
class RecordCollector final : public nlohmann::json::json_sax_t {
 public:
  explicit RecordCollector(std::string path) : path_(std::move(path)) {}

  std::map<std::string, std::vector<Record>> sections;

  bool null() override { return true; }
  bool boolean(bool value) override { return number(value ? 1 : 0); }
  bool number_integer(number_integer_t value) override { return number(value); }
  bool number_unsigned(number_unsigned_t value) override { return number(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override {
    return number(value);
  }
  bool binary(binary_t& /*value*/) override { return true; }

  bool string(string_t& value) override {
    if (record_ == nullptr || depth_ != kRecordDepth) return true;
    if (field_ == "file_name") record_->file_name = value;
    set_id({0, value});
    return true;
  }

  bool key(string_t& name) override {
    if (depth_ == 1) section_ = &sections[name];
    if (depth_ == kRecordDepth) field_ = name;
    return true;
  }

  bool start_object(size_t /*size*/) override {
    if (++depth_ == kRecordDepth && section_ != nullptr) record_ = &section_->emplace_back();
    return true;
  }
  bool end_object() override {
    if (depth_-- == kRecordDepth) record_ = nullptr;
    return true;
  }
  bool start_array(size_t /*size*/) override {
    ++depth_;
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    throw InputError("{}: the JSON is truncated or damaged ({}); export it again", path_,
                     error.what());
  }

 private:
  static constexpr int kRecordDepth = 3;  // {"images": [{...

  bool number(double value) {
    if (record_ == nullptr) return true;
    if (field_ == "bbox") record_->bbox.push_back(value);
    if (depth_ != kRecordDepth) return true;
    if (field_ == "area") record_->area = value;
    if (field_ == "width") record_->width = value;
    if (field_ == "height") record_->height = value;
    if (field_ == "iscrowd") record_->is_crowd = value != 0;
    set_id({value, ""});
    return true;
  }

  void set_id(const Record::Id& id) {
    if (field_ == "id") record_->id = id;
    if (field_ == "image_id") record_->image_id = id;
    if (field_ == "category_id") record_->category_id = id;
  }

  std::string path_;
  int depth_ = 0;
  std::vector<Record>* section_ = nullptr;
  Record* record_ = nullptr;
  std::string field_;
};

// Exporters that do not know a size write 0 or -1.
std::optional<ImageSize> stated_size(const Record& image) {
  const auto is_side = [](double side) { return side >= 1 && side <= kMaxPixels; };
  if (!is_side(image.width) || !is_side(image.height)) return std::nullopt;
  return ImageSize{static_cast<int64_t>(image.width), static_cast<int64_t>(image.height)};
}

std::map<std::string, std::vector<Record>> read_sections(const std::string& path) {
  RecordCollector collector(path);
  const FileBytes bytes = load_file(path);
  nlohmann::json::sax_parse(bytes.view, &collector);
  for (const char* section : {"images", "annotations", "categories"}) {
    if (collector.sections.contains(section)) continue;
    throw InputError("{}: there is no \"{}\" list; give annotations in COCO's detection format",
                     path, section);
  }
  return std::move(collector.sections);
}

}  // namespace

CocoAnnotations::CocoAnnotations(const std::filesystem::path& path) : path_(path) {
  auto sections = read_sections(path_);
  const auto require = [&](bool holds, const char* section, const Record& record,
                           std::string_view need) {
    if (holds) return;
    throw InputError("{}: {}[{}] needs {}; correct or remove it", path_, section,
                     &record - sections[section].data(), need);
  };

  std::map<std::optional<Record::Id>, int64_t> classes;
  for (const Record& category : sections["categories"]) {
    require(category.id && classes.emplace(category.id, 0).second, "categories", category,
            "an id of its own");
  }
  for (int64_t position = 0; auto& [id, class_index] : classes) class_index = position++;

  std::map<std::optional<Record::Id>, AnnotatedImage*> by_id;
  for (Record& image : sections["images"]) {
    require(image.id && !by_id.contains(image.id), "images", image, "an id of its own");
    require(!image.file_name.empty(), "images", image, "a file_name");
    std::ranges::replace(image.file_name, '\\', '/');
    const std::string name = std::filesystem::path(image.file_name).filename();
    by_id[image.id] =
        &images_.emplace(name, AnnotatedImage{image.file_name, stated_size(image), {}})->second;
  }

  for (const Record& box : sections["annotations"]) {
    require(by_id.contains(box.image_id), "annotations", box, "an image_id that \"images\" lists");
    require(classes.contains(box.category_id), "annotations", box,
            "a category_id that \"categories\" lists");
    require(box.bbox.size() == 4, "annotations", box, "a bbox of [x, y, width, height]");
    by_id[box.image_id]->boxes.push_back({box.bbox[0], box.bbox[1], box.bbox[2], box.bbox[3],
                                          classes[box.category_id], box.is_crowd,
                                          box.area.value_or(box.bbox[2] * box.bbox[3])});
  }
}

const AnnotatedImage& CocoAnnotations::find(const std::filesystem::path& image) const {
  const auto [first, end] = images_.equal_range(image.filename());
  if (first == end) {
    throw InputError(
        "{}: no entry of \"images\" has the file_name of {}; add one, or leave the image out",
        path_, image.string());
  }
  if (std::next(first) == end) return first->second;

  const std::string whole = "/" + image.string();
  const auto has_same_folders = [&](const auto& entry) {
    return whole.ends_with("/" + entry.second.file_name);
  };
  if (std::count_if(first, end, has_same_folders) != 1) {
    throw InputError("{}: several entries of \"images\" could be {}; give each its own file_name",
                     path_, image.string());
  }
  return std::find_if(first, end, has_same_folders)->second;
}

}  // namespace wring
