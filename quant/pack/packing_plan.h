#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/graph/outcome.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/packed_format.h"
#include "quant/options.h"
#include "quant/place/language_layers.h"
#include "quant/target.h"

// Which of a language model's matrices are packed, and in which type.
namespace wring {

struct PackingSettings {
  const PackedFormat* format = nullptr;  // if null, it is left open
  RoundingMethod rounding = RoundingMethod::kGptq;
  bool is_usual = false;  // the format is the whole step's, so a head or table may get a finer one
  Ranges activations = Ranges::kNone;  // how the server is to round the layer's input
};

struct PackingOptions {
  PackingSettings settings;
  std::vector<OverrideOf<PackingSettings>> overrides;  // the last that matches a node decides
  std::vector<Mention> exclude;
  std::vector<Mention> exclude_after;
  bool takes_only_tables = false;  // with a head that is tied to one
  SolverOptions solver;
};

struct LayerToPack {
  std::string name;  // of its node
  LayerRole role;
  Tensor weight;     // a view, [outputs, columns], in any floating type
  std::string tied;  // of a head: the Gather that reads the same matrix, or ""
  std::string sum;   // as in LanguageLayer, or ""
  PackingSettings settings;
  size_t outcome;        // its place among the outcomes
  bool is_open = false;  // its type is still to be chosen, and the smallest stands in
  std::string input;     // that it reads, before any rounding
  std::string fused;     // equal for the layers that must have one type
  int64_t unit = 0;      // divides the columns of all those
};

struct PackingPlan {
  std::vector<LayerToPack> layers;  // in execution order
  // For every matrix. For those that will be packed, the detail does not yet say how.
  std::vector<LayerOutcome> outcomes;
};

// A pattern for a layer; or for an expert's, and the same matrix of the block's other experts.
std::string pattern_of(const LayerToPack& layer);

// The types for a budget whose blocks divide so many columns, from the smallest.
std::vector<const PackedFormat*> fitting_types(const Target& target, int64_t columns);
// The smallest of the target's best that has at least so many bits, and fits. Or else, the largest
// that fits; or null.
const PackedFormat* best_type(const Target& target, double bits, int64_t columns);

// How servers round the inputs of weights of this type; absent if they do not, in that way.
std::optional<ActivationRounding> rounding_beside(const PackedFormat& format, Ranges ranges);

// Throws InputError if the options name what the model lacks.
PackingPlan plan_packing(const Model& model, const PackingOptions& options, const Target& target);

// Makes the layers, and the tables that they are tied to, read `bytes`, which are in their order.
void apply_packing(Model& model, const std::vector<LayerToPack>& layers, const Tensors& bytes);

// Zeros, which take no memory, for each layer.
Tensors placeholder_bytes(const std::vector<LayerToPack>& layers);

}  // namespace wring
