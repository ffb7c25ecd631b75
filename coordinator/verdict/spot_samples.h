#pragma once

#include <memory>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

// Samples on which to measure a result when the recipe has no evaluation data.
namespace wring {

// About `count` samples, spread over `data`, which must outlive the result. Where that is under two
// batches, they are parts of two, without their labels.
std::unique_ptr<Dataset> spot_samples(const Model& model, const Dataset& data, int64_t count);

// Seeded inputs of the model's types, for a recipe with no data at all. The model may refuse them.
// Null if an input's rank is unknown, or the inputs would be large.
std::unique_ptr<Dataset> made_up_samples(const Model& model);

}  // namespace wring
