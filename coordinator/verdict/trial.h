#pragma once

#include <cstdint>
#include <optional>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

// Small runs of a model, which show that it fits its data and what it costs.
namespace wring {

// The first few samples of a data set.
struct Trial {
  NamedTensors inputs;
  int64_t rows = 1;
  Tensors outputs;            // mapped, if they are large
  bool is_part = false;       // of a batch
  NamedTensors whole_sample;  // if `inputs` are only the start of a language model's sequences

  // Whether it shows that a batch's samples can be run apart.
  bool shows_separate_rows() const;
};

// Absent if the batch is that small already, or if some input's first axis does not count samples.
std::optional<NamedTensors> first_rows(const Model& model, const Batch& batch, int64_t count);

// Reads the first batch and runs the model on as little of it as proves the point. Of a language
// model that has an architecture, only the outputs' shapes mean anything. Throws InputError.
Trial run_trial(const Model& model, Device& device, const Dataset& data);

// Throws InputError unless `other` takes the inputs of the `original`'s trial, and gives its
// outputs.
void require_same_outputs(const Model& other, const Model& original, Device& device,
                          const Trial& trial);

// From shapes alone where they suffice. Otherwise by running `trial`, or, without one, with every
// dynamic axis at 1.
int64_t multiply_adds_per_sample(const Model& model, const std::optional<Trial>& trial);

struct ModelCost {
  int64_t weight_bytes = 0;   // of its constants, as a file stores them
  int64_t multiply_adds = 0;  // of one sample
};

ModelCost cost_of(const Model& model, const std::optional<Trial>& trial);

}  // namespace wring
