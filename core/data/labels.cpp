#include "core/data/labels.h"

#include <cmath>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/data/array_file.h"
#include "core/data/source.h"
#include "core/data/text_lines.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

void check_count(const std::string& origin, int64_t labels, int64_t samples) {
  if (labels == samples) return;
  throw InputError("{}: there are {} labels for {} samples; give one for each, in the same order",
                   origin, labels, samples);
}

class ArrayLabels final : public Labels {
 public:
  explicit ArrayLabels(Array array) : array_(std::move(array)) {}

  Tensor read(SampleIndices samples) const override { return as_labels(array_.rows(samples)); }
  std::string locate(int64_t sample) const override {
    return fmt::format("{}[{}]", array_.origin(), sample);
  }

 private:
  Array array_;
};

class TextLabels final : public Labels {
 public:
  TextLabels(const std::filesystem::path& path, FileBytes bytes, int64_t count)
      : lines_(path, std::move(bytes)) {
    int64_t headers = 0;
    while (headers < lines_.count() && !number(headers)) ++headers;
    for (int64_t line = headers; line < lines_.count(); ++line) {
      const std::optional<double> label = number(line);
      if (!label) refuse(line);
      all_whole_ = all_whole_ && is_whole(*label);
    }
    if (headers > 0 && headers == lines_.count()) refuse(0);
    // Only a line too many can be a header; otherwise it is a label that is written wrongly.
    const int64_t spare = lines_.count() - count;
    if (spare >= 0 && spare < headers) refuse(spare);
    check_count(path.string(), lines_.count() - headers, count);
    for (; headers > 0; --headers) lines_.drop_header();
  }

  Tensor read(SampleIndices samples) const override {
    std::vector<double> values;
    for (const int64_t sample : samples) values.push_back(*number(sample));
    return written_labels(values, all_whole_);
  }

  std::string locate(int64_t sample) const override { return lines_.locate(sample); }

 private:
  std::optional<double> number(int64_t line) const { return parse_number(unquote(lines_[line])); }

  [[noreturn]] void refuse(int64_t line) const {
    throw InputError(
        "{}: {:?} is not a number; write one class index or value a line (a list of `image "
        "label` lines belongs under `path:`)",
        lines_.locate(line), lines_[line].substr(0, 80));
  }

  TextLines lines_;
  bool all_whole_ = true;
};

Array find_labels(const ArrayFile& file) {
  if (file.contains(kLabels)) return file.open(kLabels);
  if (file.names().size() == 1) return file.open(file.names()[0]);
  throw InputError("{}: none of the arrays ({}) is named 'labels'; save the labels under that name",
                   file.path(), join(file.names()));
}

}  // namespace

Tensor as_labels(const Tensor& values) {
  Tensor shaped = values.rank() == 2 && values.dim(1) == 1 ? squeeze(values, 1) : values;
  if (values.dtype() == DType::kFloat64) return shaped;
  return cast(shaped, is_floating(values.dtype()) ? DType::kFloat32 : DType::kInt64);
}

bool is_whole(double label) { return label == std::floor(label) && std::abs(label) < 0x1p53; }

Tensor written_labels(const std::vector<double>& values, bool all_whole) {
  return cast(Tensor::of(values), all_whole ? DType::kInt64 : DType::kFloat64);
}

std::unique_ptr<Labels> array_labels(Array array) {
  return std::make_unique<ArrayLabels>(std::move(array));
}

std::unique_ptr<Labels> open_label_file(const std::filesystem::path& path, int64_t count) {
  if (std::filesystem::is_directory(path) || lowercase_extension(path) == ".json") {
    throw InputError(
        "{}: COCO annotations and folders of masks can label only image files; give an .npy, IDX "
        "or text file",
        path.string());
  }
  FileBytes bytes = load_file(path);
  if (!is_array_file(path, bytes.view)) {
    return std::make_unique<TextLabels>(path, std::move(bytes), count);
  }
  Array array = find_labels(ArrayFile(path, bytes));
  check_count(array.origin(), array.shape().empty() ? 0 : array.shape()[0], count);
  return array_labels(std::move(array));
}

}  // namespace wring
