#include "quant/round/error_feedback.h"

#include "core/base/error.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"

namespace wring {

void damp_until_factored(const std::function<bool(double)>& factor) {
  constexpr double kFirstExtraDamping = 1e-3;
  constexpr double kLastExtraDamping = 1e6;
  for (double extra = 0; extra < kLastExtraDamping;) {
    if (factor(extra)) return;
    extra = 4 * extra + kFirstExtraDamping;
  }
  throw Error("a layer's Gram matrix could not be factored");
}

Tensor factor_with_damping(const Tensor& curvature, double damping) {
  const int64_t size = curvature.dim(0);
  const Tensor diagonal = slice(reshape(curvature, {-1}), 0, 0, size, size + 1);
  const Tensor damped = diagonal + damping;
  Tensor lower;
  damp_until_factored([&](double extra) {
    assign(diagonal, damped + extra);
    return (lower = cholesky(curvature)).defined();
  });
  return lower;
}

void ErrorFeedback::run(int64_t unit, int64_t longest,
                        const std::function<void(int64_t, int64_t)>& round) const {
  const std::function<void(int64_t, int64_t)> halve = [&](int64_t first, int64_t count) {
    if (count <= longest) return round(first, count);
    const int64_t early = count / unit / 2 * unit;
    const auto late = [&](const Tensor& x) { return slice(x, 0, first + early, count - early); };
    halve(first + early, count - early);
    const Tensor coupling = swap_axes(slice(late(lower), 1, first, early), 0, 1);
    const Tensor debts = slice(owed, 0, first, early);
    assign(debts, matmul(coupling, late(aims) - late(rounded)) + debts);
    halve(first, early);
  };
  halve(0, aims.dim(0));
}

}  // namespace wring
