#pragma once

#include <cstdint>
#include <memory>

#include "core/data/training_data.h"

namespace wring {

// Training data in two parts. A single sample, or a single file of a folder, is in both.
struct PartedData {
  std::unique_ptr<TrainingData> rest;
  std::unique_ptr<Dataset> aside;  // not augmented
  bool are_apart = true;
};

// Sets about `wanted` samples aside, or fewer of a small data set. They come from all over it, and
// depend only on the arguments.
PartedData set_aside(const TrainingData& data, int64_t wanted, uint64_t seed);

}  // namespace wring
