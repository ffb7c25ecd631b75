#pragma once

#include <set>

#include "worker/worker.h"

namespace wring {

// By their positions in the data. Neither kind is over a quarter of it.
struct OddSamples {
  // One, or one in 64 at most, whose greatest magnitude in some input is far beyond all the
  // others'.
  std::set<int64_t> strays;
  // With NaN or infinity in an input, if the model is not usually given those.
  std::set<int64_t> not_finite;
};

// A collective, which reads the data and runs no model.
OddSamples find_odd_samples(const Dataset& data, Worker& worker);

}  // namespace wring
