#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace wring {

inline constexpr int64_t kLowestSampleRate = 1000;
inline constexpr int64_t kHighestSampleRate = 768000;

// What is absent comes from the files beside the model.
struct SoundOptions {
  std::optional<int64_t> sample_rate;
  std::optional<bool> normalize;
  std::filesystem::path config;      // a preprocessor_config.json
  std::filesystem::path vocabulary;  // of a CTC model

  bool any() const { return sample_rate || normalize || !config.empty() || !vocabulary.empty(); }
};

}  // namespace wring
