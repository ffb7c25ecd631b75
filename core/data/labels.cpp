#include "core/data/labels.h"

#include <cmath>
#include <unordered_set>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/data/array_file.h"
#include "core/data/image_files.h"
#include "core/data/label_reader.h"
#include "core/data/name_order.h"
#include "core/data/named_rows.h"
#include "core/data/source.h"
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
  // `count` is that of the samples.
  TextLabels(const DatasetOptions& options, Table table, int64_t count)
      : table_(std::move(table)), reader_(options.classes) {
    if (table_.has_one_column()) drop_headers(count);
    reader_.survey(table_, table_.has_one_column() ? kRemedyForColumn : kRemedyForTable);
  }

  const Table& table() const { return table_; }

  void require_row_for_each(const std::string& path, int64_t count) const {
    if (table_.has_one_column() && table_.count() == count + 1 && table_.row(0).label == "0") {
      throw InputError(
          "{}: there are {} labels for {} samples; if the first 0 is the name that pandas gave the "
          "column, change it to `label`",
          path, count + 1, count);
    }
    check_count(path, table_.count(), count);
  }

  Tensor read(SampleIndices samples) const override {
    std::vector<double> values;
    for (const int64_t sample : samples) values.push_back(reader_.value(table_.row(sample).label));
    return written_labels(values, reader_.are_all_whole());
  }

  std::string locate(int64_t sample) const override { return table_.locate(sample); }

 private:
  static constexpr std::string_view kRemedyForColumn =
      "write one class index or value a line, or name the columns in a first line, as in "
      "`image,label`";
  static constexpr std::string_view kRemedyForTable = "give each row one class index or value";

  // Only a line too many can be a header; otherwise it is a label that is written wrongly.
  void drop_headers(int64_t count) {
    const int64_t spare = table_.count() - count;
    const int64_t most = spare >= 0 ? spare : table_.count() - 1;
    int64_t headers = 0;
    while (headers < std::min(most, Table::kMostHeaderLines) &&
           !reader_.accepts(table_.row(headers).label)) {
      ++headers;
    }
    table_.drop_headers(headers);
  }

  Table table_;
  LabelReader reader_;
};

class ReorderedLabels final : public Labels {
 public:
  ReorderedLabels(std::unique_ptr<Labels> by_row, std::vector<int64_t> rows)
      : by_row_(std::move(by_row)), rows_(std::move(rows)) {}

  Tensor read(SampleIndices samples) const override {
    std::vector<int64_t> rows;
    for (const int64_t sample : samples) rows.push_back(rows_.at(sample));
    return by_row_->read(rows);
  }
  std::string locate(int64_t sample) const override { return by_row_->locate(rows_.at(sample)); }

 private:
  std::unique_ptr<Labels> by_row_;
  std::vector<int64_t> rows_;
};

Array find_labels(const ArrayFile& file) {
  if (file.contains(kLabels)) return file.open(kLabels);
  if (file.names().size() == 1) return file.open(file.names()[0]);
  throw InputError("{}: none of the arrays ({}) is named 'labels'; save the labels under that name",
                   file.path(), join(file.names()));
}

FileBytes load_label_file(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path) || lowercase_extension(path) == ".json") {
    throw InputError(
        "{}: COCO annotations and folders of masks can label only image files; give an .npy, IDX "
        "or text file",
        path.string());
  }
  return load_file(path);
}

std::unique_ptr<Labels> open_label_array(const std::filesystem::path& path, const FileBytes& bytes,
                                         int64_t count) {
  Array array = find_labels(ArrayFile(path, bytes));
  check_count(array.origin(), array.shape().empty() ? 0 : array.shape()[0], count);
  return array_labels(std::move(array));
}

std::unique_ptr<TextLabels> open_label_text(const DatasetOptions& options, FileBytes bytes,
                                            int64_t count, const Table::NameTest& is_sample) {
  Table table(options.labels, std::move(bytes), Table::Use::kLabels, options.classes, is_sample);
  return std::make_unique<TextLabels>(options, std::move(table), count);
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

std::unique_ptr<Labels> open_label_file(const DatasetOptions& options, int64_t count) {
  FileBytes bytes = load_label_file(options.labels);
  if (is_array_file(options.labels, bytes.view)) {
    return open_label_array(options.labels, bytes, count);
  }
  auto text = open_label_text(options, std::move(bytes), count,
                              [](const std::string& name) { return name.ends_with(".npz"); });
  text->require_row_for_each(options.labels, count);
  if (std::filesystem::is_directory(options.path) && text->table().row(0).name.ends_with(".npz")) {
    throw InputError(
        "{}: labels are not matched to .npz files by name; save them in each file as `labels`, or "
        "remove the column of names",
        text->locate(0));
  }
  return text;
}

PairedLabels open_label_file(const DatasetOptions& options, const ImageFiles& images) {
  FileBytes bytes = load_label_file(options.labels);
  PairedLabels paired;
  if (is_array_file(options.labels, bytes.view)) {
    paired.labels = open_label_array(options.labels, bytes, images.count());
  } else {
    std::unordered_set<std::string> stems;
    const auto is_stem = [&](const std::string& name) {
      if (stems.empty()) {
        for (int64_t at = 0; at < images.count(); ++at) stems.insert(images.entry(at).image.stem());
      }
      return stems.contains(name);
    };
    auto text = open_label_text(options, std::move(bytes), images.count(), is_stem);
    paired.rows = find_named_rows(text->table(), images);
    if (paired.rows.empty()) text->require_row_for_each(options.labels, images.count());
    paired.labels = std::move(text);
  }
  if (paired.rows.empty()) {
    const auto name_of = [&](int64_t index) {
      return images.entry(index).image.lexically_relative(options.path).string();
    };
    paired.rows = places_of_labels(images.numeric_places(), name_of, options);
  }
  if (!paired.rows.empty()) {
    paired.labels = std::make_unique<ReorderedLabels>(std::move(paired.labels), paired.rows);
  }
  return paired;
}

}  // namespace wring
