#pragma once

#include <vector>

#include "core/data/sample_set.h"

namespace wring {

// Keys in Batch::labels; see dataset.h.
inline constexpr const char* kSoundSeconds = "sound_seconds";
inline constexpr const char* kVocabulary = "vocabulary";

// Whether `options.path` is there, and is sound files for this model. Throws InputError.
bool is_sound(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

// Throws InputError.
SampleSet open_sounds(const DatasetOptions& options, const std::vector<InputSpec>& inputs);

}  // namespace wring
