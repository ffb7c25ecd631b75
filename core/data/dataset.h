#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/data/sound/sound_options.h"
#include "core/data/text/text_options.h"
#include "core/tensor/tensor.h"

namespace wring {

enum class Fit : uint8_t { kStretch, kLetterbox };
enum class Interpolation : uint8_t { kBilinear, kBicubic, kLanczos, kNearest };
enum class Channels : uint8_t { kRgb, kBgr, kGray };
enum class ImageLayout : uint8_t { kNchw, kNhwc };

// Turns an image into (pixel * scale - mean) / std. What is absent follows the model's input.
struct Preprocess {
  // The short side, or {height, width}. With neither this nor a crop, the model's size, if fixed.
  std::variant<std::monostate, int64_t, std::array<int64_t, 2>> resize;
  Fit fit = Fit::kStretch;
  double pad_value = 0;  // of a letterbox's border, as a pixel value
  Interpolation interpolation = Interpolation::kBilinear;
  std::optional<std::array<int64_t, 2>> crop;  // {height, width}, from the centre
  std::optional<Channels> channels;
  std::optional<ImageLayout> layout;
  std::optional<double> scale;  // 1/255, or 1 for a model that takes integers
  std::vector<double> mean;     // none, one value, or one a channel in the order of `channels`
  std::vector<double> std;
  // Whether to stand images upright by their EXIF orientation. Absent: yes, but refuse masks and
  // boxes that may have been drawn on the pixels as stored.
  std::optional<bool> exif;

  SoundOptions sound;  // in the place of all the above
};

// Of names: "2" goes after "10" bytewise, and before it numerically.
enum class NameOrder : uint8_t { kBytewise, kNumeric };

// How classes that the data know by name get their numbers. By default, a folder's own sub-folders
// are counted in bytewise order, and a name in a text file is an error.
struct ClassOptions {
  // At most one of these is the user's word.
  std::vector<std::string> names;  // in the order of the model's outputs
  std::filesystem::path file;      // of those
  std::optional<NameOrder> order;  // of class folders; if numeric, each is named by its number

  // The class folders of this split and its companions, in bytewise order, if it lacks some.
  std::vector<std::string> folders;
  bool are_unused = false;  // nothing reads the labels, so a list may have any, or any columns
};

struct DatasetOptions {
  std::filesystem::path path;
  std::filesystem::path labels;  // a separate label file, if any
  // The order of a folder's files that its rows follow. Absent: the two must agree.
  std::optional<NameOrder> label_order;
  ClassOptions classes;
  // Absent: the model's fixed batch size, or a size that depends only on the size of a sample.
  std::optional<int64_t> batch_size;
  std::optional<int64_t> limit;  // a sample of this many, chosen by `seed`, kept in file order
  int64_t skip = 0;              // leaves out the samples that a `limit` of this many would choose
  uint64_t seed = 0;
  Preprocess preprocess;
  // A model input's array, if it has another name, or a constant: a scalar is broadcast to the
  // input's shape, and anything else is passed as it is.
  std::map<std::string, std::variant<std::string, Tensor>> inputs;
  std::string mask;         // the array that is zero at padding, if any
  bool finds_masks = true;  // by their names, unless `mask` is an array that feeds no input
  // Arrays to deliver in Batch::labels, beside "labels".
  std::vector<std::string> label_arrays;
  TextOptions text;
};

// What a model takes.
struct InputSpec {
  std::string name;
  DType dtype;
  std::optional<Shape> shape;  // -1 for a dynamic axis; absent if the rank is unknown
};

// Host tensors, converted to the model's types.
struct Batch {
  int64_t index = 0;
  int64_t first_sample = 0;  // its position among the data set's samples
  int64_t samples = 0;
  // More than `samples` only if a model's fixed batch size made the last batch repeat a sample.
  // Those rows of `inputs` and `mask` must count in no statistic or metric; `labels` lacks them.
  int64_t rows = 0;
  NamedTensors inputs;
  // Arrays of labels are int64, float32 or float64, with a row for each sample, and [N, 1] is made
  // [N]. Images add "image_geometry", float64 [samples, 6]: original width and height, scale_x,
  // scale_y, offset_x and offset_y, with input = original * scale + offset. Their "labels" may be
  // masks, int64 [samples, H, W], or COCO boxes, float64 [boxes, 8]: row in the batch, x, y, width
  // and height in original pixels, class index, iscrowd and area.
  // Sounds add "sound_seconds", float64 [samples]. Their "labels" may be transcripts, uint8
  // [samples, bytes], with what a CTC model's classes spell in "vocabulary", uint8 [samples,
  // classes, bytes]: both are UTF-8, filled up with zeros.
  NamedTensors labels;
  Tensor mask;  // bool, false at padding; undefined if there is none. Of several, the labels' one.
  // For each input that holds the rows along axis 0, its own mask, [rows, positions...], or an
  // undefined one. If this is empty, `mask` serves every input that it fits.
  NamedTensors input_masks;
};

// Is given a file, and what else its samples depend on, such as the label that its folder gives.
using FileVisitor = std::function<void(const std::filesystem::path& file, const std::string& role)>;

// Samples in numbered batches. The numbering depends only on the options and the files, and reading
// a batch touches only that batch's data. Threads may read at once.
class Dataset {
 public:
  virtual ~Dataset() = default;

  virtual int64_t sample_count() const = 0;
  virtual int64_t batch_count() const = 0;
  virtual int64_t batch_size() const = 0;  // of the largest batch
  virtual bool has_labels(const std::string& array) const = 0;

  // Throws InputError for a file that is damaged or does not fit the model.
  virtual Batch read(int64_t batch) const = 0;
  // A batch's labels alone, which decodes no image but a mask: for checking them before the long
  // work.
  virtual NamedTensors read_labels(int64_t batch) const = 0;

  // Where a sample's label is written, for messages: "val.txt:17", "eval.npz: labels[16]".
  virtual std::string locate_label(int64_t sample) const = 0;

  // Visits, in order, the files that it reads beside those that its options name.
  virtual void for_each_file(const FileVisitor& /*visit*/) const {}
};

// Finds the kind of source from the path, and checks all that headers and listings can show: that
// files exist, are whole, and fit `inputs`. Throws InputError.
std::unique_ptr<Dataset> open_dataset(const DatasetOptions& options,
                                      const std::vector<InputSpec>& inputs);

}  // namespace wring
