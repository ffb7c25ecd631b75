#include "core/data/array_sources.h"

#include <algorithm>
#include <numeric>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/data/array_roles.h"
#include "core/data/labels.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

class ArraySource final : public SampleSource {
 public:
  ArraySource(const ArrayFile& file, const InputBinding& binding, const DatasetOptions& options)
      : path_(file.path()) {
    const ArrayRoles roles = assign_roles(file, ArrayUse::kSliced, binding, options);
    warn_of_raw_pixels(file, roles, binding);
    count_ = roles.samples;

    // An array with several roles is unpacked once.
    std::map<std::string, Array> opened;
    const auto open = [&](const std::string& name) -> const Array& {
      if (!opened.contains(name)) opened.emplace(name, file.open(name));
      return opened.at(name);
    };
    for (const auto& [input, name] : roles.inputs) {
      inputs_.emplace_back(binding.input(input), open(name));
    }
    if (!binding.mask_array().empty()) mask_ = open(binding.mask_array());
    for (const std::string& name : roles.labels) labels_[name] = array_labels(open(name));
    if (!options.labels.empty()) labels_[kLabels] = open_label_file(options, count_);
  }

  int64_t count() const override { return count_; }

  std::map<std::string, std::optional<int64_t>> sample_sizes() const override {
    std::map<std::string, std::optional<int64_t>> sizes;
    for (const auto& [input, array] : inputs_) {
      if (!array.shape().empty()) sizes[input.name] = element_count(array.shape()) / count_;
    }
    return sizes;
  }

  NamedTensors read_inputs(SampleIndices samples, Jitters /*jitters*/) const override {
    NamedTensors tensors;
    for (const auto& [input, array] : inputs_) {
      const Tensor values = array.shape().empty() ? array.whole() : array.rows(samples);
      tensors[input.name] = convert_for_input(values, input.dtype, array.origin(), input.name);
    }
    return tensors;
  }

  Tensor read_mask(SampleIndices samples) const override {
    return mask_ ? mask_->rows(samples) : Tensor();
  }

  bool has_labels(const std::string& array) const override { return labels_.contains(array); }

  NamedTensors read_labels(SampleIndices samples, Jitters /*jitters*/) const override {
    NamedTensors tensors;
    for (const auto& [name, labels] : labels_) tensors[name] = labels->read(samples);
    return tensors;
  }

  std::string locate_label(int64_t sample) const override {
    if (has_labels(kLabels)) return labels_.at(kLabels)->locate(sample);
    if (labels_.size() == 1) return labels_.begin()->second->locate(sample);
    return fmt::format("{}: sample {}", path_, sample);
  }

 private:
  std::string path_;
  int64_t count_ = 0;
  std::vector<std::pair<InputSpec, Array>> inputs_;
  std::optional<Array> mask_;
  std::map<std::string, std::unique_ptr<Labels>> labels_;
};

class BatchFiles final : public BatchFolder {
 public:
  BatchFiles(const std::vector<std::filesystem::path>& paths, InputBinding binding,
             DatasetOptions options)
      : binding_(std::move(binding)), options_(std::move(options)) {
    if (options_.batch_size) {
      log_info(fmt::format("{}: each file is one batch, so batch_size has no effect",
                           options_.path.string()));
    }
    int64_t total = 0;
    for (const std::filesystem::path& path : paths) {
      files_.push_back({path, survey(ArrayFile(path)), total});
      total += files_.back().samples;
    }
    if (!options_.labels.empty()) label_file_ = open_label_file(options_, total);
    if (options_.limit || options_.skip > 0) keep_sample(options_.limit.value_or(total));
    for (File& file : files_) {
      file.first_sample = count_;
      count_ += file.samples;
    }
  }

  int64_t sample_count() const override { return count_; }
  int64_t batch_count() const override { return std::ssize(files_); }
  int64_t batch_size() const override {
    return std::ranges::max_element(files_, {}, &File::samples)->samples;
  }

  bool has_labels(const std::string& array) const override {
    return (array == kLabels && label_file_) || std::ranges::count(label_arrays_, array) > 0;
  }

  void for_each_file(const FileVisitor& visit) const override {
    for (const File& file : files_) visit(file.path, "");
  }

  int64_t first_sample(int64_t batch) const override { return files_.at(batch).first_sample; }
  int64_t samples_in(int64_t batch) const override { return files_.at(batch).samples; }
  std::string why_indivisible() const override { return why_indivisible_; }

  Batch read(int64_t batch) const override { return read_rows(batch, 0, samples_in(batch), {}); }

  Batch read_rows(int64_t batch, int64_t first, int64_t count, Jitters jitters) const override {
    const File& entry = files_.at(batch);
    const bool is_part = count < entry.samples;
    if (is_part && !why_indivisible_.empty()) throw InputError("{}", why_indivisible_);
    const auto rows = [&](const Tensor& whole) {
      return is_part && whole.rank() > 0 ? slice(whole, 0, first, count) : whole;
    };
    const ArrayFile file(entry.path);
    Batch result{.index = batch,
                 .first_sample = entry.first_sample + first,
                 .samples = count,
                 .rows = count};
    for (const auto& [name, labels] : labels_of(entry, file)) result.labels[name] = rows(labels);
    const ArrayRoles roles = assign_roles(file, ArrayUse::kWhole, binding_, options_);
    for (const auto& [input, name] : roles.inputs) {
      result.inputs[input] = convert_for_input(
          rows(file.open(name).whole()), binding_.input(input).dtype, file.origin(name), input);
    }
    const std::string& mask = binding_.mask_array();
    if (!mask.empty()) result.mask = rows(file.open(mask).whole());
    if (!jitters.empty()) jitter_arrays(result, jitters, options_.preprocess.layout, entry.path);
    binding_.complete(result);
    return result;
  }

  NamedTensors read_labels(int64_t batch) const override {
    return labels_of(files_.at(batch), ArrayFile(files_.at(batch).path));
  }

  std::string locate_label(int64_t sample) const override {
    const File& file =
        *std::prev(std::ranges::upper_bound(files_, sample, {}, &File::first_sample));
    const int64_t row = sample - file.first_sample;
    if (label_file_) return label_file_->locate(file.first_in_folder + row);
    if (label_arrays_.empty()) return fmt::format("{}: sample {}", file.path, row);
    const std::string array = label_arrays_.size() == 1 ? label_arrays_[0] : kLabels;
    return fmt::format("{}: {}[{}]", file.path, array, row);
  }

 private:
  struct File {
    std::string path;
    int64_t samples;
    int64_t first_in_folder;  // counts the files that a limit leaves out, too
    int64_t first_sample = 0;
  };

  // Checks a file's headers, and returns its number of samples.
  int64_t survey(const ArrayFile& file) {
    const ArrayRoles roles = assign_roles(file, ArrayUse::kWhole, binding_, options_);
    if (files_.empty()) {
      warn_of_raw_pixels(file, roles, binding_);
      label_arrays_ = roles.labels;
    } else if (roles.labels != label_arrays_) {
      throw InputError("{}: its label arrays are not those of {}; save the same in every file",
                       file.path(), files_[0].path);
    }
    if (why_indivisible_.empty()) why_indivisible_ = objection_to_dividing(file, roles);
    return roles.samples;
  }

  std::string objection_to_dividing(const ArrayFile& file, const ArrayRoles& roles) const {
    for (const auto& [input, name] : roles.inputs) {
      const Shape shape = file.format(name).shape;
      if (roles.samples == 1 || shape.empty()) continue;
      const std::optional<Shape>& taken = binding_.input(input).shape;
      if (shape[0] == roles.samples && !(taken && taken->at(0) > 0)) continue;
      return fmt::format(
          "{}: the file's {} samples cannot be divided, since axis 0 of this array {} {}; train on "
          "one rank with whole batches, or give the input a dynamic sample axis or a constant "
          "under "
          "`inputs:`",
          file.origin(name), roles.samples, to_string(shape),
          shape[0] == roles.samples ? "is fixed in the model" : "does not count them");
    }
    return "";
  }

  // Draws files until they hold at least `limit` samples, after those that hold the skipped ones.
  void keep_sample(int64_t limit) {
    std::vector<File> kept;
    int64_t to_skip = options_.skip;
    for (const int64_t index : draw(batch_count(), batch_count(), options_.seed)) {
      if (limit <= 0) break;
      if (to_skip > 0) {
        to_skip -= files_[index].samples;
        continue;
      }
      limit -= files_[index].samples;
      kept.push_back(std::move(files_[index]));
    }
    if (options_.skip > 0) require_rest(options_, std::ssize(kept));
    std::ranges::sort(kept, {}, &File::first_in_folder);
    files_ = std::move(kept);
  }

  NamedTensors labels_of(const File& entry, const ArrayFile& file) const {
    NamedTensors tensors;
    for (const std::string& name : label_arrays_)
      tensors[name] = as_labels(file.open(name).whole());
    if (label_file_) {
      std::vector<int64_t> samples(entry.samples);
      std::iota(samples.begin(), samples.end(), entry.first_in_folder);
      tensors[kLabels] = label_file_->read(samples);
    }
    return tensors;
  }

  InputBinding binding_;
  DatasetOptions options_;
  std::vector<File> files_;
  std::vector<std::string> label_arrays_;
  std::unique_ptr<Labels> label_file_;
  std::string why_indivisible_;
  int64_t count_ = 0;
};

}  // namespace

std::unique_ptr<SampleSource> open_array_source(const ArrayFile& file, const InputBinding& binding,
                                                const DatasetOptions& options) {
  return std::make_unique<ArraySource>(file, binding, options);
}

std::unique_ptr<BatchFolder> open_batch_files(const std::vector<std::filesystem::path>& files,
                                              InputBinding binding, const DatasetOptions& options) {
  return std::make_unique<BatchFiles>(files, std::move(binding), options);
}

}  // namespace wring
