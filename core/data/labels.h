#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/data/array.h"
#include "core/data/dataset.h"
#include "core/data/jitter.h"

namespace wring {

// The labels of a source's samples. Threads may read at once. Faults are InputErrors.
class Labels {
 public:
  virtual ~Labels() = default;

  // Finds what is cheap to find of the faults that reading a sample's label would meet.
  virtual void check(int64_t /*sample*/) const {}
  virtual Tensor read(SampleIndices samples) const = 0;
  // For images that augmentation moves, which labels that lie on their pixels must follow.
  virtual Tensor read_moved(SampleIndices samples, Jitters /*jitters*/) const {
    return read(samples);
  }
  // Where a label is written: "val.txt:17", "eval.npz: labels[16]".
  virtual std::string locate(int64_t sample) const = 0;
};

// Integers become int64, float16 becomes float32, and a column [N, 1] becomes a vector.
Tensor as_labels(const Tensor& values);

// Labels written as text are int64 if every one in their file `is_whole`, and otherwise float64.
bool is_whole(double label);
Tensor written_labels(const std::vector<double>& values, bool all_whole);

std::unique_ptr<Labels> array_labels(Array array);

// Opens `options.labels`: an .npy, .npz, IDX or text file, which must hold `count` labels, in the
// order of the samples.
std::unique_ptr<Labels> open_label_file(const DatasetOptions& options, int64_t count);

class ImageFiles;

struct PairedLabels {
  std::unique_ptr<Labels> labels;  // by sample
  std::vector<int64_t> rows;       // of the file, for each sample; empty if they are in step
};

// The same for image files, whose labels a text file may give by name, in any order.
PairedLabels open_label_file(const DatasetOptions& options, const ImageFiles& images);

}  // namespace wring
