#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/stats/tensor_stats.h"

namespace wring {

// An element-wise sum of tensors that is the same in any order and grouping, in 16 bytes an
// element. Each term is cut off at least 32 bits below the greatest magnitude of any element of any
// term, so elements of very different scales belong in different sums.
class TensorSum {
 public:
  explicit TensorSum(Shape shape = {0});

  // `term` has the sum's shape and a floating type, on any device. If any of its elements is not
  // finite, the whole sum becomes NaN.
  void add(const Tensor& term);

  // On the host.
  Tensor value(DType dtype) const;

  // Adds to each sum its counterpart on every other rank.
  friend void merge_across_ranks(std::span<TensorSum> sums, const IntegerAllReduce& all_reduce);

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(shape_, place_, digits_);
  }

 private:
  void raise_to(int64_t place);

  // Terms are written in base 2^32, and the digits at `place_` and the place below are added up.
  // No carry passes between them, so a digit that is dropped leaves no trace.
  Shape shape_;
  int64_t place_;
  std::vector<int64_t> digits_;  // for each element, the upper and then the lower
};

}  // namespace wring
