#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// What a front end makes of one sound.
struct Features {
  Tensor values;            // float32 [positions] or [positions, width]
  int64_t real_length = 0;  // the positions after these only fill it up
};

// Turns a sound into a model's input, as one of the feature extractors of `transformers` does.
// Threads may share it.
struct FrontEnd {
  std::string title;  // for the log
  int64_t sample_rate = 0;
  int64_t width = 0;  // of a position; 0 for a waveform
  bool is_time_last = false;
  double padding_value = 0;
  int64_t fewest_samples = 1;
  // If it cuts and pads every sound to one length: the samples that it reads.
  std::optional<int64_t> window;
  // The positions that a sound of so many samples gives.
  std::function<int64_t(int64_t samples)> length;
  std::function<Features(std::vector<float> sound)> extract;
  std::filesystem::path config;  // empty if there is none
};

// The recipe's, or else one beside the model that is for sound; empty if there is none.
std::filesystem::path find_sound_config(const DatasetOptions& options);

// Throws InputError for a config that wring cannot follow, or if nothing gives the sample rate.
FrontEnd make_front_end(const DatasetOptions& options);

}  // namespace wring
