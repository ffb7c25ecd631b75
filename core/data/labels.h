#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/data/array.h"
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

// Opens an .npy, .npz, IDX or text file, which must hold `count` labels.
std::unique_ptr<Labels> open_label_file(const std::filesystem::path& path, int64_t count);

}  // namespace wring
