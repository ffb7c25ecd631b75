#pragma once

#include <optional>
#include <vector>

#include "core/data/sample_set.h"

namespace wring {

// Whether the data must feed tokens to the model. What is not arrays is then text, and not images.
bool takes_tokens(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

// Whether `options.path` is there, and is text for this model.
bool is_text(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

// The sequences of tokens in `options.path`, or nothing if that is not text for this model. Throws
// InputError, also if the options that only text has are given for something else.
std::optional<SampleSet> open_text(const DatasetOptions& options,
                                   const std::vector<InputSpec>& inputs);

}  // namespace wring
