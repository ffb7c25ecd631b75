#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/stats/tensor_stats.h"

namespace wring {

// Measures, for all layers in one pass, what rounding a layer's own operands does to its output
// when all before it is float. Run model() to gather requests(), and pass the result to noise().
class LayerErrorProbe {
 public:
  // `quantized` holds quantizers, and biases that were not corrected. Layers inside sub-graphs are
  // not measured.
  LayerErrorProbe(Model quantized, const std::set<std::string>& layers);

  const Model& model() const { return model_; }
  std::vector<StatsRequest> requests() const;
  // By layer: the squared error over the output's energy.
  std::map<std::string, double> noise(const std::map<std::string, TensorStats>& stats) const;

 private:
  struct Probe {
    std::string layer;
    std::string output;
    std::string error;
  };

  Model model_;
  std::vector<Probe> probes_;
};

}  // namespace wring
