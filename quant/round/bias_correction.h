#pragma once

#include <optional>

#include "core/graph/quantizer.h"
#include "core/stats/tensor_stats.h"
#include "quant/layer.h"

namespace wring {

// Rounding the weights shifts each output channel's mean by the rounding errors times the input's
// means. Taking that off the bias costs nothing at run time (Nagel et al., arXiv 1906.04721).
class BiasCorrection {
 public:
  // Absent if the layer has no bias to correct and can be given none.
  static std::optional<BiasCorrection> find(const Layer& layer, const GraphIndex& index);

  // The node that reads the bias, the layer or an Add after it, and as which input.
  const Node& reader() const { return *reader_; }
  size_t reader_input() const { return reader_input_; }

  // The new bias; undefined if the input's means, along Layer::data_axis(), are not known.
  Tensor correct(const Quantizer& weights, const TensorStats& input) const;

 private:
  Layer layer_;
  const Node* reader_ = nullptr;
  size_t reader_input_ = 2;
  Tensor bias_;
};

}  // namespace wring
