#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/graph/index.h"
#include "core/graph/selection.h"
#include "quant/formats/weights.h"
#include "quant/layer.h"
#include "quant/options.h"
#include "quant/target.h"

namespace wring {

// An operator that could run in integers.
struct PlacedNode {
  const Node* node;
  std::string left_float;               // the reason, or "" if it is quantized
  std::optional<Layer> layer;           // if it is quantized and has weights
  NumberType type = NumberType::kInt8;  // of such a layer's input, which its other readers share
};

// An activation, or a constant that is used as one, that gets a quantizer.
struct PlacedTensor {
  LayerSettings settings;
  // Whether its producer runs in integers, so that no float value is left for anyone to read.
  bool replaces_float = false;
  std::set<std::string> readers;  // otherwise, the nodes that read the quantized value
  // The tensor that it is a pooled or rearranged copy of, whose grid it shares.
  std::string copy_of;
  std::string maker;        // the integer node whose result it is, if any
  bool is_dynamic = false;  // every reader asks for that, and nothing needs a fixed grid
};

// Where the quantizers go. It points into the graph.
struct Placement {
  std::vector<PlacedNode> nodes;  // in execution order
  std::map<std::string, PlacedTensor> tensors;
};

struct PlacementInput {
  const Model& model;
  const GraphIndex& index;
  const Selection<LayerSettings>& selection;
  const QuantizeOptions& options;
  const Target& target;
  // Tensors that calibration found unfit to quantize, and why. Their layers stay float.
  const std::map<std::string, std::string>& unfit;
};

// Quantizes the chosen layers' operands, and whatever else the target needs to run them in
// integers. An operator without weights joins them if the recipe asks, or if it stands between
// quantizers that are there anyway.
Placement place_quantizers(const PlacementInput& input);

// Of a layer that is quantized.
NumberFormat weight_format(const PlacedNode& placed, const PlacementInput& input);

}  // namespace wring
