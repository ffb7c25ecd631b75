#include "core/data/image_sources.h"

#include <algorithm>

#include "core/base/context.h"
#include "core/base/error.h"
#include "core/base/mapped_file.h"
#include "core/base/text.h"
#include "core/data/coco.h"
#include "core/data/image_transform.h"
#include "core/data/labels.h"
#include "core/data/upright.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRemedyForMissingImage =
    "a list's line is `image label`, with the path relative to the list; a first line may name "
    "other columns, and a comment starts with `# `";

const InputSpec& image_input(const InputBinding& binding, const DatasetOptions& options) {
  const std::string path = options.path.string();
  if (binding.fed().size() > 1) {
    std::vector<std::string> names;
    for (const InputSpec& input : binding.fed()) names.push_back(input.name);
    throw InputError(
        "{}: images feed one input, but the model has several ({}); give the others constants "
        "under `inputs:`",
        path, join(names));
  }
  if (!options.mask.empty() || options.inputs.contains(binding.fed()[0].name)) {
    throw InputError("{}: `{}:` names an array, but images have none; remove it", path,
                     options.mask.empty() ? "inputs" : "mask");
  }
  return binding.fed()[0];
}

// Preprocessing and labels, for images from anywhere.
class ImageSource : public SampleSource {
 public:
  std::map<std::string, std::optional<int64_t>> sample_sizes() const final {
    std::optional<ImageSize> size = transform_.fixed_size();
    if (!size && count() > 0 && (has_one_size() || model_has_one_size()))
      size = place(0, {}).output;
    if (!size) return {{input_.name, std::nullopt}};
    return {{input_.name, size->width * size->height * transform_.channels()}};
  }

  void check(SampleIndices samples) const final {
    for (const int64_t sample : samples) {
      check_present(sample);
      if (labels_) labels_->check(sample);
    }
    if (!transform_.fixed_size()) place_together(samples, {});
  }

  bool places_images() const final { return true; }

  NamedTensors read_inputs(SampleIndices samples, Jitters jitters) const final {
    const std::vector<ImagePlacement> placements = place_together(samples, jitters);
    const auto [width, height] = placements.at(0).output;
    const int64_t values = height * width * transform_.channels();
    Tensor painted =
        Tensor::empty({std::ssize(samples), height, width, transform_.channels()}, DType::kFloat32);
    for (size_t row = 0; row < samples.size(); ++row) {
      Image image = decode(samples[row]);
      if (image.size != placements[row].original) {
        throw Error("{}: the file changed while it was being read", name(samples[row]));
      }
      transform_.paint(std::move(image), placements[row],
                       painted.mutable_values<float>().subspan(row * values, values));
    }
    return {{input_.name, transform_.to_input(painted)}};
  }

  bool has_labels(const std::string& array) const final {
    return array == kImageGeometry || (array == kLabels && labels_);
  }

  NamedTensors read_labels(SampleIndices samples, Jitters jitters) const final {
    std::vector<double> geometry;
    for (const ImagePlacement& at : place_together(samples, jitters)) {
      const double width = at.original.width;
      const double height = at.original.height;
      const double scale_x = (at.mirrored ? -at.resized.width : at.resized.width) / width;
      const double offset_x = at.mirrored ? at.output.width - at.left : at.left;
      geometry.insert(geometry.end(), {width, height, scale_x, at.resized.height / height, offset_x,
                                       static_cast<double>(at.top)});
    }
    NamedTensors tensors{{kImageGeometry, Tensor::of({std::ssize(samples), 6}, geometry)}};
    if (labels_) tensors[kLabels] = labels_->read_moved(samples, jitters);
    return tensors;
  }

  std::string locate_label(int64_t sample) const final {
    return labels_ ? labels_->locate(sample) : name(sample);
  }

  // The placements of images that must come out at one size.
  std::vector<ImagePlacement> place_together(SampleIndices samples, Jitters jitters) const {
    std::vector<ImagePlacement> placements;
    for (const int64_t sample : samples) {
      placements.push_back(place(sample, jitters.empty() ? Jitter() : jitters[placements.size()]));
      if (placements.back().output == placements[0].output) continue;
      throw InputError(
          "{}: the image comes out {}, but {} in its batch comes out {}; add `crop` or `resize: "
          "[H, W]`, or set batch_size to 1",
          name(sample), to_string(placements.back().output), name(samples[0]),
          to_string(placements[0].output));
    }
    return placements;
  }

 protected:
  ImageSource(const InputBinding& binding, const DatasetOptions& options, bool gray)
      : input_(image_input(binding, options)),
        transform_(options.preprocess, input_, gray, options.path.string()) {}

  void set_labels(std::unique_ptr<Labels> labels) { labels_ = std::move(labels); }

  virtual bool has_one_size() const = 0;
  virtual std::string name(int64_t sample) const = 0;  // for messages
  virtual void check_present(int64_t /*sample*/) const {}
  virtual ImageSize measure(int64_t sample) const = 0;
  virtual Image decode(int64_t sample) const = 0;

 private:
  bool model_has_one_size() const {
    return input_.shape && std::count(input_.shape->begin() + 1, input_.shape->end(), -1) == 0;
  }

  ImagePlacement place(int64_t sample, const Jitter& jitter) const {
    const ImageSize original = measure(sample);
    try {
      return transform_.place(original, jitter);
    } catch (const InputError& error) {
      throw InputError("{}: {}", name(sample), error.what());
    }
  }

  InputSpec input_;
  ImageTransform transform_;
  std::unique_ptr<Labels> labels_;
};

class PixelSource final : public ImageSource {
 public:
  PixelSource(Array pixels, const InputBinding& binding, const DatasetOptions& options)
      : ImageSource(binding, options, channels_of(pixels) == 1), pixels_(std::move(pixels)) {
    if (!options.labels.empty()) set_labels(open_label_file(options, count()));
  }

  int64_t count() const override { return pixels_.shape()[0]; }

 private:
  static int64_t channels_of(const Array& pixels) {
    return pixels.shape().size() == 4 ? pixels.shape()[3] : 1;
  }

  bool has_one_size() const override { return true; }
  std::string name(int64_t sample) const override {
    return fmt::format("{}[{}]", pixels_.origin(), sample);
  }
  ImageSize measure(int64_t /*sample*/) const override {
    return {pixels_.shape()[2], pixels_.shape()[1]};
  }
  Image decode(int64_t sample) const override {
    const Tensor row = pixels_.rows({&sample, 1});
    const std::span<const uint8_t> levels = row.values<uint8_t>();
    return {measure(sample), channels_of(pixels_), {levels.begin(), levels.end()}};
  }

  Array pixels_;
};

// A file that belongs to entry `index`, with its line if it has one: "val.txt:17: images/a.jpg".
std::string name_file(const ImageFiles& files, int64_t index, const fs::path& file) {
  const std::string line = files.locate(index);
  return line.empty() ? file.string() : line + ": " + file.string();
}

void require_file(const ImageFiles& files, int64_t index, const fs::path& file,
                  std::string_view remedy) {
  std::error_code ignored;
  if (fs::is_regular_file(file, ignored)) return;
  throw InputError("{}: there is no such file; {}", name_file(files, index, file), remedy);
}

// Applies one of image.h's functions to a file, and names the file in its errors.
template <typename Parse>
auto parse_file(const ImageFiles& files, int64_t index, const fs::path& file, const Parse& parse) {
  const MappedFile mapped(file);
  try {
    return parse(mapped.bytes());
  } catch (const InputError& error) {
    throw InputError("{}: {}", name_file(files, index, file), error.what());
  }
}

ImageHeader header_of(const ImageFiles& files, int64_t index) {
  const fs::path image = files.entry(index).image;
  require_file(files, index, image, kRemedyForMissingImage);
  return parse_file(files, index, image, read_image_header);
}

class ListedLabels final : public Labels {
 public:
  explicit ListedLabels(const ImageFiles& files) : files_(files) {}

  Tensor read(SampleIndices samples) const override {
    std::vector<double> values;
    for (const int64_t sample : samples) values.push_back(*files_.entry(sample).label);
    return written_labels(values, files_.label_kind() == ListedLabel::kInteger);
  }

  std::string locate(int64_t sample) const override {
    const std::string line = files_.locate(sample);
    return line.empty() ? files_.entry(sample).image.string() : line;
  }

 private:
  const ImageFiles& files_;
};

class BoxLabels final : public Labels {
 public:
  BoxLabels(const ImageFiles& files, const fs::path& path, Upright upright)
      : files_(files), path_(path), annotations_(path), upright_(upright) {}

  void check(int64_t sample) const override { annotations_.find(files_.entry(sample).image); }

  Tensor read(SampleIndices samples) const override {
    constexpr int64_t kColumns = 8;
    std::vector<double> values;
    for (size_t row = 0; row < samples.size(); ++row) {
      for (const CocoBox& box : boxes_of(samples[row])) {
        values.insert(values.end(),
                      {static_cast<double>(row), box.x, box.y, box.width, box.height,
                       static_cast<double>(box.class_index), box.is_crowd ? 1.0 : 0.0, box.area});
      }
    }
    return Tensor::of({std::ssize(values) / kColumns, kColumns}, values);
  }

  std::string locate(int64_t sample) const override {
    return path_ + ": " + files_.entry(sample).image.filename().string();
  }

 private:
  std::vector<CocoBox> boxes_of(int64_t sample) const {
    const AnnotatedImage& annotated = annotations_.find(files_.entry(sample).image);
    const ImageHeader image = header_of(files_, sample);
    std::vector<CocoBox> boxes;
    in_context(locate(sample), [&] { boxes = upright_.boxes(annotated, image); });
    return boxes;
  }

  const ImageFiles& files_;
  std::string path_;
  CocoAnnotations annotations_;
  Upright upright_;
};

// With no `folder`, the list names the masks, if there are any.
fs::path mask_path(const ImageEntry& entry, const fs::path& folder) {
  return folder.empty() ? entry.mask : folder / entry.image.filename().replace_extension(".png");
}

class MaskLabels final : public Labels {
 public:
  MaskLabels(const ImageSource& source, const ImageFiles& files, fs::path folder, Upright upright)
      : source_(source), files_(files), folder_(std::move(folder)), upright_(upright) {}

  void check(int64_t sample) const override {
    require_file(files_, sample, mask_of(sample),
                 folder_.empty() ? "a mask's path is relative to the list"
                                 : "each image needs a PNG mask of the same stem");
  }

  Tensor read(SampleIndices samples) const override { return read_moved(samples, {}); }

  Tensor read_moved(SampleIndices samples, Jitters jitters) const override {
    const std::vector<ImagePlacement> placements = source_.place_together(samples, jitters);
    const auto [width, height] = placements.at(0).output;
    Tensor classes = Tensor::empty({std::ssize(samples), height, width}, DType::kInt64);
    for (size_t row = 0; row < samples.size(); ++row) {
      const int64_t sample = samples[row];
      const ImageHeader image = header_of(files_, sample);
      const ClassMap mask =
          parse_file(files_, sample, mask_of(sample),
                     [&](std::string_view bytes) { return upright_.mask(bytes, image); });
      if (mask.size != placements[row].original) {
        throw Error("{}: its image changed while it was being read", locate(sample));
      }
      paint_classes(
          mask, placements[row],
          classes.mutable_values<int64_t>().subspan(row * height * width, height * width));
    }
    return classes;
  }

  std::string locate(int64_t sample) const override {
    return name_file(files_, sample, mask_of(sample));
  }

 private:
  fs::path mask_of(int64_t sample) const { return mask_path(files_.entry(sample), folder_); }

  const ImageSource& source_;
  const ImageFiles& files_;
  fs::path folder_;
  Upright upright_;
};

class FileSource final : public ImageSource {
 public:
  FileSource(std::unique_ptr<const ImageFiles> files, const InputBinding& binding,
             const DatasetOptions& options)
      : ImageSource(binding, options, false),
        files_(std::move(files)),
        mask_folder_(fs::is_directory(options.labels) ? options.labels : ""),
        upright_(options.preprocess.exif) {
    set_labels(open_labels(options));
  }

  int64_t count() const override { return files_->count(); }

  // COCO's boxes go by an image's name.
  void for_each_file(int64_t sample, const FileVisitor& visit) const override {
    const ImageEntry entry = files_->entry(sample);
    std::string role =
        fmt::format("{} {}", entry.image.filename().string(), entry.label.value_or(0));
    if (!label_rows_.empty()) role += fmt::format(" row {}", label_rows_[sample]);
    visit(entry.image, role);
    if (const fs::path mask = mask_path(entry, mask_folder_); !mask.empty()) visit(mask, "mask");
  }

 private:
  // A separate file takes the place of the list's or the folder's labels.
  std::unique_ptr<Labels> open_labels(const DatasetOptions& options) {
    const fs::path& path = options.labels;
    if (path.empty()) {
      if (files_->label_kind() == ListedLabel::kNone) return nullptr;
      if (files_->label_kind() != ListedLabel::kMask)
        return std::make_unique<ListedLabels>(*files_);
    }
    if (path.empty() || fs::is_directory(path)) {
      return std::make_unique<MaskLabels>(*this, *files_, path, upright_);
    }
    if (lowercase_extension(path) == ".json") {
      return std::make_unique<BoxLabels>(*files_, path, upright_);
    }
    PairedLabels paired = open_label_file(options, *files_);
    label_rows_ = std::move(paired.rows);
    return std::move(paired.labels);
  }

  bool has_one_size() const override { return false; }
  std::string name(int64_t sample) const override {
    return name_file(*files_, sample, files_->entry(sample).image);
  }
  void check_present(int64_t sample) const override {
    require_file(*files_, sample, files_->entry(sample).image, kRemedyForMissingImage);
  }
  ImageSize measure(int64_t sample) const override {
    return upright_.size(header_of(*files_, sample));
  }
  Image decode(int64_t sample) const override {
    return parse_file(*files_, sample, files_->entry(sample).image,
                      [&](std::string_view bytes) { return upright_.image(bytes); });
  }

  std::unique_ptr<const ImageFiles> files_;
  fs::path mask_folder_;
  Upright upright_;
  std::vector<int64_t> label_rows_;  // as PairedLabels::rows
};

}  // namespace

std::unique_ptr<SampleSource> open_image_source(std::unique_ptr<const ImageFiles> files,
                                                const InputBinding& binding,
                                                const DatasetOptions& options) {
  return std::make_unique<FileSource>(std::move(files), binding, options);
}

bool holds_pixels(const Array& array) {
  const Shape& shape = array.shape();
  const bool has_channels = shape.size() == 4 && (shape[3] == 1 || shape[3] == 3);
  return array.dtype() == DType::kUInt8 && (shape.size() == 3 || has_channels) &&
         element_count(shape) > 0;
}

std::unique_ptr<SampleSource> open_pixel_source(Array pixels, const InputBinding& binding,
                                                const DatasetOptions& options) {
  return std::make_unique<PixelSource>(std::move(pixels), binding, options);
}

}  // namespace wring
