#pragma once

#include <vector>

#include "compression/step.h"
#include "quant/pack/packing_plan.h"

// Packs a language model's matrices in one sweep. The float model goes along beside the packed one,
// and each layer aims at what that gives, so it makes up for the errors of the layers before it.
namespace wring {

// Of the activations that cross a cut; the rest go to the temporary folder.
inline constexpr int64_t kStreamBytesInMemory = int64_t{192} << 20U;

// The passes that pack_layers() makes with data.
int count_packing_rounds(const Model& model, const std::vector<LayerToPack>& layers);

// A collective. Packs the layers in `model`, corrects their biases, and completes their outcomes.
// With no `data`, all are rounded to the nearest.
void pack_layers(Model& model, PackingPlan& plan, const Dataset* data, const SolverOptions& options,
                 const StepContext& context);

}  // namespace wring
