#pragma once

#include <cstdint>
#include <memory>

#include "core/data/training_data.h"
#include "core/graph/graph.h"

// Opens data for a model. A decoder's cache needs none: it starts empty, and the model as it is now
// fills it. These throw InputError, and their results hold no reference to the model.
namespace wring {

enum class DecoderCalls : uint8_t {
  kFirst,  // each sequence at once, with an empty cache
  kAll,    // and after all those, some single tokens of each, with the cache of the tokens before
};

// Each call counts its samples anew.
std::unique_ptr<Dataset> open_dataset_for(const Model& model, const DatasetOptions& options,
                                          DecoderCalls calls);

// Has first calls only.
std::unique_ptr<TrainingData> open_training_data_for(const Model& model,
                                                     const TrainingDataOptions& options);

}  // namespace wring
