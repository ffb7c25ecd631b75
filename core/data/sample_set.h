#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/data/array_sources.h"

namespace wring {

// The samples of a source that `limit` keeps, numbered from zero, in the form that the model takes.
// Threads may read at once.
class SampleSet {
 public:
  // Throws InputError if there is no sample.
  SampleSet(std::unique_ptr<const SampleSource> source, InputBinding binding,
            const DatasetOptions& options);

  int64_t count() const { return count_; }
  // The model's batch size, if it is fixed.
  std::optional<int64_t> fixed_rows() const { return fixed_rows_; }
  // A size that depends only on the size of a sample.
  int64_t default_batch_size() const;

  // Finds what is cheap to find of the faults that reading `samples` together would meet.
  void check(std::vector<int64_t> samples) const;
  // All of a batch but its index and first sample. `jitters` is empty, or has one a sample.
  Batch read(std::vector<int64_t> samples, std::vector<Jitter> jitters = {}) const;

  bool has_labels(const std::string& array) const { return source_->has_labels(array); }
  NamedTensors read_labels(std::vector<int64_t> samples) const;
  std::string locate_label(int64_t sample) const;
  void for_each_file(const FileVisitor& visit) const;

 private:
  std::vector<int64_t> in_source(std::vector<int64_t> samples) const;

  std::shared_ptr<const SampleSource> source_;
  InputBinding binding_;
  std::string origin_;
  std::optional<ImageLayout> layout_;
  std::optional<int64_t> fixed_rows_;
  int64_t count_;
  std::vector<int64_t> chosen_;  // empty if every sample is used
};

// In batches of the options' size, or the model's.
std::unique_ptr<Dataset> make_batches(SampleSet samples, const DatasetOptions& options);

// What a path holds: one of the two.
struct OpenedData {
  std::optional<SampleSet> samples;
  std::unique_ptr<BatchFolder> folder;
};

// Whether a file is of arrays, or a folder has such files. Throws InputError.
bool holds_arrays(const std::filesystem::path& path);
// Whether it is an IDX file of images, which `preprocess` applies to. Throws InputError.
bool holds_idx_images(const std::filesystem::path& path);

// Those of the file, or of a folder's first; none if the path holds no arrays. Throws InputError.
std::vector<std::string> array_names(const DatasetOptions& options);

// Finds the kind of source from the path. Throws InputError.
OpenedData open_data(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

}  // namespace wring
