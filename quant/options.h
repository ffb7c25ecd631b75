#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/selection.h"
#include "quant/formats/grid.h"

namespace wring {

enum class RoundingMethod : uint8_t { kNearest, kGptq, kAdaRound };

// Where the ranges of a layer's activations come from. With none, those stay float.
enum class Ranges : uint8_t { kCalibrated, kDynamic, kNone };

// What a layer computes in. With kInt16 its weights stay 8-bit integers.
enum class NumberType : uint8_t { kInt8, kInt16, kFp8, kNvfp4 };
inline constexpr std::array<const char*, 4> kNumberTypeNames{"int8", "int16", "fp8", "nvfp4"};
inline const char* name_of(NumberType type) { return kNumberTypeNames[static_cast<size_t>(type)]; }

// As a calibrator's name: the range that does least harm to the model's outputs.
inline constexpr const char* kMeasuredCalibrator = "auto";

// Only a layer with float activations can have weights of so many bits.
inline constexpr int kWideWeightBits = 16;

// What the user gave, and so a repair may not change.
struct GivenKeys {
  bool weight_bits = false;
  bool rounding = false;
  bool activations = false;  // their kind, their bits or their calibrator

  bool operator==(const GivenKeys&) const = default;
};

// How one layer's weights, and the activations that it reads, are quantized.
struct LayerSettings {
  int weight_bits = 8;
  bool per_channel = true;
  bool clip_weights = false;  // to the range of least squared error, not the greatest magnitude
  int activation_bits = 8;
  bool symmetric = false;
  std::string calibrator = kMeasuredCalibrator;
  double percentile = 99.999;
  RoundingMethod rounding = RoundingMethod::kNearest;
  Ranges ranges = Ranges::kCalibrated;
  GivenKeys given;
  // But for kInt8, it decides the activations' bits and ranges, and a float's the weights' too.
  NumberType type = NumberType::kInt8;

  bool has_small_floats() const { return type >= NumberType::kFp8; }

  bool operator==(const LayerSettings&) const = default;
};

inline int bits_of_activations(const LayerSettings& settings) {
  if (settings.type == NumberType::kInt16) return 16;
  return settings.type == NumberType::kNvfp4 ? 4 : settings.activation_bits;
}

using Override = OverrideOf<LayerSettings>;

// A grid that the user chose, for an activation or a weight.
struct GivenScale {
  Mention tensor;
  std::vector<float> scales;  // one, or for a weight one an output channel; empty with `range`
  std::optional<int64_t> zero_point;
  std::optional<Interval> range;
};

// For the roundings that are solved layer by layer, from passes over the data.
struct SolverOptions {
  int64_t layers_per_round = 4;
  double damping = 0.01;  // added to a Gram matrix's diagonal, as a share of that diagonal's mean
  double shrinkage = 0;   // added to each entry of that diagonal, as a share of itself
  int64_t adaround_iterations = 40;
};

enum class Equalization : uint8_t {
  kNone,
  kExact,
  kCalibrated,  // also across a Clip, and moving biases, as far as a pass over the data allows
};

// Whose inputs may be smoothed.
enum class Smoothing : uint8_t { kNone, kProducts, kLayers };

struct SmoothingOptions {
  Smoothing scope = Smoothing::kNone;
  // Without one, each tensor gets the alpha of least estimated error, or is left as it is.
  std::optional<double> alpha;
  bool is_given = false;  // by the user
};

struct QuantizeOptions {
  LayerSettings settings;
  std::vector<Override> overrides;  // the last that matches a node decides

  std::vector<std::string> ops;
  bool full = false;       // adds every operator without weights that the target runs in integers
  bool attention = false;  // adds products of two activations
  std::vector<Mention> exclude;
  std::vector<Mention> exclude_after;

  std::vector<GivenScale> scales;
  std::vector<std::vector<Mention>> ties;
  bool bias_correction = true;
  SolverOptions solver;
  Equalization equalize = Equalization::kNone;
  SmoothingOptions smooth{Smoothing::kProducts};
  // Every layer has Ranges::kDynamic, and nothing is calibrated.
  bool dynamic = false;
  // Weights ignore the target's limit on their codes. Only for a trial of what that costs.
  bool full_weight_range = false;
};

}  // namespace wring
