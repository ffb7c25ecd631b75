#pragma once

#include <memory>
#include <set>

#include "core/data/dataset.h"

// Data sets that are made of another's samples. That must outlive them. They have no labels.
namespace wring {

// About `samples` samples from all over `data`, in batches of at most `most_rows`. Batches stay
// whole unless a model with these inputs plainly takes any number of rows.
std::unique_ptr<Dataset> spread_pieces(const Dataset& data, const std::vector<InputSpec>& inputs,
                                       int64_t samples, int64_t most_rows);

// `data` with a neighbour in the place of each of these samples, which are not all that it has.
std::unique_ptr<Dataset> without_samples(const Dataset& data, std::set<int64_t> samples);

}  // namespace wring
