#pragma once

#include <string>
#include <vector>

#include "compression/step.h"
#include "quant/options.h"
#include "quant/round/reconstruction.h"

// The roundings that need data, for every step that quantizes weights.
namespace wring {

struct LayerToRound {
  SolvableLayer layer;
  RoundingMethod method;  // not the nearest
  NumberFormat format;
  Grids grids;  // [groups, outputs, blocks]; if they are undefined, they are fitted to the data
  bool has_rounded_input = false;
};

struct RoundedLayer {
  Tensor weight;  // on the grids, in the shape and type of the layer's
  Grids grids;
  std::string remark;  // the end of its detail in the report
};

// A collective, which treats `model` and `reference` as solve_layers() does.
std::vector<RoundedLayer> round_layers(Model& model, const Model* reference,
                                       const std::vector<LayerToRound>& layers,
                                       const SolverOptions& options, const StepContext& context);

// For a plan: "GPTQ", "AdaRound" or both.
std::string describe_methods(const std::vector<RoundingMethod>& methods);

}  // namespace wring
