#pragma once

#include <memory>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// About so many tokens from all over `text`, whose sequences may differ in length: at least four
// batches, of 512 tokens or of one longer sequence. Batches stay whole if one of the model's
// `inputs` has a fixed number of rows. `text` must outlive the result, which has no labels.
std::unique_ptr<Dataset> spread_tokens(const Dataset& text, const std::vector<InputSpec>& inputs,
                                       int64_t tokens);

}  // namespace wring
