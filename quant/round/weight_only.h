#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/graph/outcome.h"
#include "core/graph/quantizer.h"
#include "quant/observations.h"
#include "quant/options.h"
#include "quant/target.h"

// Quantizes layers' weights, and leaves their activations float.
namespace wring {

struct WeightOnlySettings {
  NumberFormat format;
  RoundingMethod rounding = RoundingMethod::kNearest;
  bool has_own_bits = false;  // from an override
};

struct WeightOnlyOptions {
  WeightOnlySettings settings;
  NumberFormat head_format;  // of a language model's last layer, unless it has bits of its own
  std::vector<OverrideOf<WeightOnlySettings>> overrides;  // the last that matches a node decides
  std::vector<std::string> ops;
  std::vector<Mention> exclude;
  std::vector<Mention> exclude_after;
  SmoothingOptions smooth;
  SolverOptions solver;
};

// A layer that is to be quantized. It has a WeightMatrix.
struct WeightOnlyLayer {
  Node node;
  Tensor weight;
  NumberFormat format;
  RoundingMethod rounding;
  size_t outcome;  // its place among the outcomes
};

struct WeightOnlyPlan {
  Exclusions exclusions;
  std::vector<WeightOnlyLayer> layers;  // in execution order
  // For every layer with weights. For those that will be solved, the detail does not yet say how.
  std::vector<LayerOutcome> outcomes;
};

// Makes the chosen layers' weights plain constants, where they were behind a Transpose or Cast.
// Throws InputError if the options name what the model lacks.
WeightOnlyPlan plan_weight_only(Model& model, const WeightOnlyOptions& options,
                                const Target& target);

// Smooths the layers' inputs as `options` asks, in at most one pass, and brings `plan` up to date.
void smooth_weight_only(Model& model, WeightOnlyPlan& plan, const WeightOnlyOptions& options,
                        const Collect& collect, const Divide& divide);

// Puts a quantizer on the weights of each layer that `quantizers` names. Layers that share their
// weights and the storage of their scales share one.
void insert_weight_quantizers(Model& model, const std::map<std::string, Quantizer>& quantizers);

// Has those layers written so that no runtime fuses them with their quantized weights.
void keep_unfused(Model& model, const std::set<std::string>& layers);
inline constexpr const char* kUnfusedAttribute = "unfused";  // of their quantizers

// Turns those quantizers into integer constants behind DequantizeLinear, in the form that ONNX
// Runtime fuses into MatMulNBits as far as the target takes that, and raises the opset as far as
// that needs.
void lower_weight_only(Model& model, const Target& target);

}  // namespace wring
