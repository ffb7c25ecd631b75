#pragma once

#include <vector>

#include "core/tensor/tensor.h"

namespace wring {

// How much an error in a tensor's value harms the model's outputs, by the size of that value. A
// peak that a max-pool keeps weighs far more than the rest; what an activation flattens, less.
class ValueWeights {
 public:
  // Those of terms().
  static std::vector<Shape> term_shapes();

  // What one batch adds to the totals. `x` is the tensor, with zeros for padding; `gradient` is
  // that of a random projection of the outputs; `magnitude` is the greatest in all the data.
  static Tensors terms(const Tensor& x, const Tensor& gradient, double magnitude);

  // With no gradient in the totals, all values weigh the same.
  ValueWeights(const Tensors& totals, double magnitude);

  // Over that of the average value.
  double weight_of(double value) const;

 private:
  double magnitude_;
  std::vector<double> weights_;  // by bin
};

}  // namespace wring
