#pragma once

#include <map>
#include <string>
#include <vector>

#include "quant/activation_grids.h"
#include "quant/placement.h"

namespace wring {

struct LayerReport {
  std::string name;
  std::string op;
  bool quantized;
  std::string detail;  // what was done, or why nothing was
};

struct QuantizedModel {
  Model model;  // float weights, with quantizers
  std::vector<LayerReport> layers;
  std::map<std::string, Grid> activations;
};

// Quantizes a model from one pass of statistics: construct it, run calibration_model() to gather
// requests(), and pass the result to finish().
class PostTrainingQuantization {
 public:
  // Throws InputError if the options name what the model lacks, or leave nothing to quantize. The
  // options must outlive this object.
  PostTrainingQuantization(Model model, const QuantizeOptions& options, const Target& target);
  PostTrainingQuantization(const PostTrainingQuantization&) = delete;
  PostTrainingQuantization& operator=(const PostTrainingQuantization&) = delete;

  const Model& calibration_model() const { return model_; }
  std::vector<StatsRequest> requests() const;
  QuantizedModel finish(const StatsByTensor& stats) const;

  // As finish(), but quickly and with no data: the right structure, and meaningless scales.
  QuantizedModel sketch() const;

 private:
  PlacementInput placement_input(const std::map<std::string, std::string>& unfit) const;
  void check_mentions() const;
  QuantizedModel build(const Placement& placement, const StatsByTensor& stats,
                       bool fits_weights) const;

  const QuantizeOptions& options_;
  const Target target_;
  const Selection selection_;
  const Model model_;
  const GraphIndex index_;
  const Placement placement_;
};

}  // namespace wring
