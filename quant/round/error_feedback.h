#pragma once

#include <functional>

#include "core/tensor/tensor.h"

// What GPTQ and its kin share. With a layer's curvature H = L L^T, weights that are off by e have
// the error: sum over k of (sum over j >= k of L[j, k] * e[j])^2. Going from the last column to the
// first, each term is thus settled by one column, whose best value follows from the errors after
// it. That is the paper's update, with no inverse to compute.
namespace wring {

// Rounding in the sums can leave a curvature just short of positive definite. Calls `factor` with
// what to add to its diagonal, first 0 and then ever more, until that returns true.
void damp_until_factored(const std::function<bool(double extra)>& factor);

// The L of `curvature`, whose diagonal it raises by `damping`, and further if it must.
Tensor factor_with_damping(const Tensor& curvature, double damping);

// Float32 and row-major. All but `lower` are [columns, outputs].
struct ErrorFeedback {
  Tensor lower;
  Tensor aims;     // the weights that e is measured from
  Tensor owed;     // for each column k, the sum over the rounded columns j of L[j, k] * -e[j]
  Tensor rounded;  // `round` fills it in

  // Calls `round` for runs of at most `longest` columns, from the last to the first, and passes
  // their errors on by matrix products. A run is a whole number of `unit` columns.
  void run(int64_t unit, int64_t longest,
           const std::function<void(int64_t first, int64_t count)>& round) const;
};

}  // namespace wring
