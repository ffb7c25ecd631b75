#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/data/array.h"
#include "core/data/dataset.h"
#include "core/data/input_binding.h"
#include "core/data/jitter.h"

namespace wring {

// The key of a data set's own labels in Batch::labels.
inline constexpr const char* kLabels = "labels";

// Numbered samples that can be read in any order, with no notion of batches. Threads may read at
// once. Faults in the files are InputErrors.
class SampleSource {
 public:
  virtual ~SampleSource() = default;

  virtual int64_t count() const = 0;

  // For each model input that takes samples along axis 0, the elements in one sample; absent
  // where samples may differ in size.
  virtual std::map<std::string, std::optional<int64_t>> sample_sizes() const = 0;

  // Finds what is cheap to find of the faults that reading `samples` together would meet.
  virtual void check(SampleIndices /*samples*/) const {}

  // Whether it applies jitters as it places its images. Any other source is given none.
  virtual bool places_images() const { return false; }

  // One tensor for each of InputBinding::fed(), in its type.
  virtual NamedTensors read_inputs(SampleIndices samples, Jitters jitters) const = 0;
  virtual Tensor read_mask(SampleIndices /*samples*/) const { return {}; }

  virtual bool has_labels(const std::string& array) const = 0;
  virtual NamedTensors read_labels(SampleIndices samples, Jitters jitters) const = 0;
  virtual std::string locate_label(int64_t sample) const = 0;

  // For a sample that has files of its own.
  virtual void for_each_file(int64_t /*sample*/, const FileVisitor& /*visit*/) const {}
};

// `wanted` of the numbers below `count`, in an order that depends only on `seed`. A longer draw
// begins with a shorter one.
std::vector<int64_t> draw(int64_t count, int64_t wanted, uint64_t seed);

// Throws InputError unless some samples are `left` after the options' `skip`.
void require_rest(const DatasetOptions& options, int64_t left);

}  // namespace wring
