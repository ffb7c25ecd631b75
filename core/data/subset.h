#pragma once

#include <memory>

#include "core/data/dataset.h"

namespace wring {

// Evenly spaced whole batches of `data`, at least one, that hold about `samples` samples. They are
// numbered anew, and their samples keep their positions. `data` must outlive the result.
std::unique_ptr<Dataset> spread_subset(const Dataset& data, int64_t samples);

}  // namespace wring
