#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "quant/ptq/post_training.h"

// The roundings that a step has put into a model, and models that show what each one does.
namespace wring {

// An activation's quantizer, or those of one node's weights.
struct RoundingSite {
  std::string tensor;             // "" for weights
  std::set<std::string> readers;  // the nodes that need it rounded; for weights, one
  std::string maker;              // the node that gives it rounded, if one does
  bool replaces_float = false;    // as in PlacedTensor
  bool is_copy = false;           // of another site's values, whose readers include these
  bool could_be_dynamic = false;
  bool has_channels_first = false;
  // If not 0, the runtime rounds the activation in blocks of so many, and it has no quantizer.
  int64_t runtime_block = 0;
  std::map<size_t, Quantizer> quantizers;  // for weights, by input; otherwise one
  Tensor bias_change;                      // that corrects the weights' mean error, if one does

  bool is_weight() const { return tensor.empty(); }
  const Quantizer& quantizer() const { return quantizers.begin()->second; }
};

// What a site adds to the noise in the judged tensors.
struct SiteEffect {
  double noise = 0;
  // If the activation were ranged at inference time, or if the weights' bias were not corrected.
  double other_noise = 0;
};

// Those that `quantized.float_model` lacks.
std::vector<RoundingSite> find_rounding_sites(const QuantizedModel& quantized);

struct TappedSites {
  Model model;  // which computes what the float model does
  std::vector<std::string> taps;
  std::vector<size_t> sites;  // of each tap
};

// A tap on each activation, which shows only that.
TappedSites tap_values(const Model& floats, const std::vector<RoundingSite>& sites);

// A tap on each activation but copies, and on each result of a node with weights. Its second input
// is what that site alone makes of the first; a third is the activation on a dynamic grid.
TappedSites tap_errors(const Model& floats, const std::vector<RoundingSite>& sites);

// The model with those roundings.
Model with_sites(const Model& floats, const std::vector<RoundingSite>& sites);

// A batch's estimate of the effect, from a tap's errors (its other inputs less its first) and the
// gradient there of a projection of the judged tensors on random signs. The square of the errors'
// product with that gradient has the effect as its mean. Samples and channels are squared apart,
// since their errors are unrelated, which spares the estimate most of its variance.
SiteEffect estimate_effect(const RoundingSite& site, const Tensors& errors, const Tensor& gradient,
                           int64_t rows);

}  // namespace wring
