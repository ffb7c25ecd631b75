#pragma once

#include <vector>

#include "quant/pack/packing_plan.h"

// The order in which layers are solved, and what each aims at.
namespace wring {

inline bool is_solved(const LayerToPack& layer) {
  return layer.settings.rounding != RoundingMethod::kNearest;
}

// Places among the layers.
using Round = std::vector<size_t>;

// Layers of one round do not depend on each other. A block's experts may take several rounds, since
// each input has a Gram matrix.
std::vector<Round> find_rounds(const Graph& graph, const std::vector<LayerToPack>& layers);

// Whether the float model goes along beside the packed one. Rounding to 8 bits leaves later layers
// too little to make up for to repay that.
bool needs_reference(const std::vector<LayerToPack>& layers);

enum class LayerAim : uint8_t {
  kNone,   // at what its float weights make of its own input
  kInput,  // at what they make of the reference's
  kSum,    // at the reference's sum, so that it makes up for the other operand's error too
};

// If there is a reference.
LayerAim aim_of(const LayerToPack& layer);

}  // namespace wring
