#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/files/huggingface/config.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/block_scheme.h"
#include "core/text/pattern.h"

// The `quantization_config` of a folder in compressed-tensors' form.

namespace wring::huggingface {

inline constexpr const char* kQuantizationKey = "quantization_config";

struct WeightScheme {
  bool is_float = false;
  int bits = 8;
  bool has_zero_points = false;
  FactorSpan span;                // of one scale
  bool has_global_scale = false;  // by which those are divided

  bool operator==(const WeightScheme&) const = default;

  // `scheme` has an element.
  static WeightScheme of(const BlockScheme& scheme);
  Shape shape_of_scales(const Shape& weights) const;
};

struct LayerScheme {
  WeightScheme weights;
  std::optional<ActivationRounding> inputs;  // with no scale of its own

  bool operator==(const LayerScheme&) const = default;

  // Whether integers are in a `weight` of int8, and not packed into int32.
  bool has_whole_bytes() const { return weights.bits == 8 && (weights.is_float || inputs); }
};

class QuantizationConfig {
 public:
  // Throws InputError for another method, or a scheme that wring cannot compute.
  explicit QuantizationConfig(const Config& keys);

  // Of a module that has scales. Throws InputError if no group has it as a target.
  const LayerScheme& scheme_of(const std::string& module, bool is_table) const;
  const std::optional<ActivationRounding>& cache() const { return cache_; }

 private:
  std::vector<LayerScheme> schemes_;
  std::map<std::string, size_t> named_;  // modules and classes
  std::vector<std::pair<TextPattern, size_t>> patterns_;
  std::optional<ActivationRounding> cache_;
};

struct SchemeGroup {
  LayerScheme scheme;
  std::vector<std::string> targets;
};

// `ignored` are the Linear modules that stay float.
Json write_quantization(const std::vector<SchemeGroup>& groups,
                        const std::vector<std::string>& ignored,
                        const std::optional<ActivationRounding>& cache);

}  // namespace wring::huggingface
