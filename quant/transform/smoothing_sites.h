#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "quant/options.h"
#include "quant/transform/channel_paths.h"

namespace wring {

// What a step is about to quantize. It points into the graph.
struct SmoothingProblem {
  // A tensor that gets a quantizer, or that one of the layers reads.
  struct Activation {
    size_t readers = 0;           // of its quantized value
    bool replaces_float = false;  // as in PlacedTensor
    // Absent if it stays float. Otherwise, `kept` gives the range that is worth keeping of it, if
    // it had that many more bits.
    std::optional<NumberFormat> format;
    std::function<Interval(int extra_bits)> kept;
  };

  const Model& model;
  const GraphIndex& index;
  const Exclusions& exclusions;
  SmoothingOptions options;
  bool corrects_bias = false;
  std::set<std::string> pinned;                // tensors whose values must stay as they are
  std::map<const Node*, NumberFormat> layers;  // with the formats of their weights
  std::map<std::string, Activation> activations;
};

// A tensor that can be smoothed.
struct SmoothingSite {
  std::string tensor;
  int64_t axis = 0;
  std::vector<const Node*> readers;
  std::optional<ChannelPath> fold;  // without one, it takes a Mul
};

// In the order of their tensors' names. Smoothing needs each one's spread by channel.
std::vector<SmoothingSite> find_smoothing_sites(const SmoothingProblem& problem);

}  // namespace wring
