#pragma once

#include <string>
#include <vector>

#include "compression/quantize/layer_sensitivity.h"
#include "quant/place/fewest_changes.h"

namespace wring {

// The ways to raise one layer's precision, ranked by the noise that each removes for what it costs.
// Changes are positions on it.
class PrecisionLadder {
 public:
  // `model` is the float model that was calibrated, whose multiply-adds are counted on the first
  // batch of `data`. It must outlive the ladder.
  PrecisionLadder(const Model& model, QuantizeOptions options, const Dataset& data);

  // Appends a rung for each layer of fewer than 8 bits, at the cost of its weights.
  void add_wider(const std::vector<LayerSensitivity>& layers);
  // Appends rungs that make a layer float, at the cost of its multiply-adds: as many as stay within
  // `most_share` of those, and leave a layer with weights quantized.
  void add_float(const std::vector<LayerSensitivity>& layers, double most_share);

  size_t size() const { return rungs_.size(); }
  // Adds the best `count` rungs that `raised` lacks. False if it has all.
  bool add_next(Changes& raised, size_t count) const;

  QuantizeOptions options(const Changes& raised) const;
  // "2 layers raised to float (3.1% of the multiply-adds)"
  std::string describe(const Changes& raised) const;
  OutcomeTable table(const Changes& raised) const;

 private:
  struct Rung {
    std::string layer;
    std::optional<size_t> widens;  // which of the options' layer settings; absent for float
    double share;                  // of the weights, or for float of the multiply-adds
    double noise;
  };
  static void rank(std::vector<Rung>& rungs);

  const Model& model_;
  QuantizeOptions options_;
  std::map<std::string, double> multiply_add_shares_;
  std::vector<Rung> rungs_;
};

}  // namespace wring
