#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/graph/quantizer.h"
#include "quant/formats/grid.h"
#include "quant/qat/training.h"

namespace wring {

// What a method starts from, and must keep to.
struct RangeSetup {
  Quantizer calibrated;
  Interval bounds = Interval::everything();  // which an activation's grid may not leave
  QatOptions options;
};

// How one grid moves in training. Several quantizers may share it.
class RangeMethod {
 public:
  virtual ~RangeMethod() = default;

  // The starting value of what the optimizer learns for it; undefined if nothing.
  virtual Tensor initial_parameter() const { return {}; }

  // Whether follow() is to be called: after each step that saw a finite value other than zero, with
  // the extremes of the step's values. They include zero, and are centred on it if the grid is.
  virtual bool follows_extremes() const { return false; }
  virtual void follow(Interval /*seen*/) {}

  // What follow() has made of it, for a checkpoint, or to go back to.
  virtual std::vector<double> state() const { return {}; }
  virtual void restore(std::span<const double> /*state*/) {}

  // `x` on the grid, with gradients for it and the parameter.
  virtual Tensor round(Tensor x, const Tensor& parameter) const = 0;

  // The grid that round() would use now. `x` is defined only for a weight.
  virtual Quantizer grid(const Tensor& x, const Tensor& parameter) const = 0;
};

// How much faster than the weights a method's parameter is to be learned.
inline constexpr double kRangeRateMultiplier = 100;

// By the options' `weight_ranges` and `activation_ranges`. Null for a grid that does not move.
std::unique_ptr<RangeMethod> make_weight_method(const RangeSetup& setup);
std::unique_ptr<RangeMethod> make_activation_method(const RangeSetup& setup);

// Whether an activation's grid has to reach as far below zero as above.
bool is_centred(const Quantizer& quantizer);

// `x` on the grid. Its gradient passes unchanged, also where it is clipped.
Tensor round_straight_through(const Tensor& x, const Quantizer& quantizer);

}  // namespace wring
