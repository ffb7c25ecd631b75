// Operators that work on each element, or along some axes and apart on the others.
#include <algorithm>
#include <numeric>

#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

using enum MemberRole;

// When a result is zero: which of its operands must be.
enum class Zeros : uint8_t { kNever, kIfFirst, kIfAny, kIfAll };
using enum Zeros;

// `operands` are the inputs' axes at one place of the result.
Axis combine_axis(Flow& flow, Axes operands, Zeros zeros, MemberRole role) {
  const auto is_activation = [](const Axis& axis) {
    return axis.has_lane() && axis.source == kNoLane;
  };
  if (role != kOther && std::ranges::any_of(operands, is_activation)) {
    for (Axis& operand : operands) flow.use(operand, role);
  }
  Axis result = flow.plain({});
  for (const Axis& operand : operands) result = flow.broadcast(result, operand);
  const auto is_zeroed = [](const Axis& axis) { return axis.is_zeroed && !axis.size.is(1); };
  result.is_zeroed = (zeros == kIfFirst && is_zeroed(operands[0])) ||
                     (zeros == kIfAny && std::ranges::any_of(operands, is_zeroed)) ||
                     (zeros == kIfAll && std::ranges::all_of(operands, is_zeroed));
  return result;
}

// Broadcasts the first `count` inputs. Constants among them play `role`.
bool combine(Flow& flow, size_t count, Zeros zeros, MemberRole role = kOther) {
  std::vector<Axes> inputs;
  size_t rank = 0;
  for (size_t input = 0; input < count; ++input) {
    std::optional<Axes> axes = flow.take(input);
    if (!axes) return false;
    rank = std::max(rank, axes->size());
    inputs.push_back(*std::move(axes));
  }
  for (Axes& input : inputs) input.insert(input.begin(), rank - input.size(), Axis());
  Axes result;
  for (size_t axis = 0; axis < rank; ++axis) {
    Axes operands;
    for (const Axes& input : inputs) operands.push_back(input[axis]);
    result.push_back(combine_axis(flow, std::move(operands), zeros, role));
  }
  flow.give(std::move(result));
  return true;
}

template <Zeros zeros, MemberRole role = kOther>
bool elementwise(Flow& flow) {
  return combine(flow, flow.node().inputs.size(), zeros, role);
}

// A zeroed unit would give an infinity there, which no later zero could undo.
void pin_if_zeroed(Flow& flow, size_t input) {
  for (const Axis& axis : flow.take(input).value_or(Axes())) {
    if (axis.is_zeroed) flow.pin(axis, "has no value where they are zero");
  }
}

bool divide(Flow& flow) {
  pin_if_zeroed(flow, 1);
  return combine(flow, 2, kIfFirst);
}

bool singular_at_zero(Flow& flow) {
  pin_if_zeroed(flow, 0);
  return elementwise<kNever>(flow);
}

bool power(Flow& flow) {
  return flow.scalar(1).value_or(0) > 0 ? combine(flow, 2, kIfFirst) : singular_at_zero(flow);
}

bool clip(Flow& flow) {
  const bool keeps_zeros = (flow.node().input(1).empty() || flow.scalar(1).value_or(1) <= 0) &&
                           (flow.node().input(2).empty() || flow.scalar(2).value_or(-1) >= 0);
  return combine(flow, 1, keeps_zeros ? kIfFirst : kNever);
}

// A view of a constant stays one.
bool copy(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x || !flow.has_one_result()) return false;
  flow.give(*std::move(x));
  return true;
}

bool cast_like(Flow& flow) {
  flow.take(1);
  return copy(flow);
}

// `grid` has the shape of `x`, but along `blocked`.
void tie_blocks(Flow& flow, const Axes& x, const Axes& grid, size_t blocked) {
  for (size_t axis = 0; axis < x.size(); ++axis) {
    if (axis != blocked) {
      flow.tie(x[axis], grid[axis]);
      continue;
    }
    for (const Axis& whole : {x[axis], grid[axis]}) {
      flow.pin(whole, "rounds them in blocks; put `prune` before `quantize_weights`");
    }
  }
}

bool quantizer(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  for (const size_t input : {1, 2}) {
    const std::optional<Axes> grid = flow.take(input);
    if (!grid) return false;
    if (grid->empty() || (grid->size() == 1 && grid->front().size.is(1))) continue;
    const std::optional<size_t> axis = axis_within(flow.node().integer("axis", 0), x->size());
    if (!axis) return false;
    if (grid->size() == 1) {
      flow.tie((*x)[*axis], grid->front());
    } else {
      tie_blocks(flow, *x, *grid, *axis);
    }
  }
  // A range that is fitted to the input always holds zero, and so only zeros leave it alone.
  for (const Axis& axis : *x) {
    if (ranging_of(flow.node()) == Ranging::kDynamic && !axis.is_zeroed) {
      flow.pin(axis, "fits its range to all of them");
    }
  }
  flow.give(*x);
  return true;
}

// The node mixes the indices of this axis, so that zeroing one is not the same as removing it.
void mix(Flow& flow, const Axis& axis, std::string_view does) {
  flow.pin(axis, does);
  flow.refute(axis.lane);
}

constexpr std::string_view kNormalizes = "normalizes across them";

template <int64_t default_axis, bool to_the_end = false>
bool normalize(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x || !flow.has_one_result()) return false;
  const auto first = axis_within(flow.node().integer("axis", default_axis), x->size());
  if (!first) return false;
  for (size_t axis = *first; axis < (to_the_end ? x->size() : *first + 1); ++axis) {
    mix(flow, (*x)[axis], kNormalizes);
  }
  // A gain or bias may be broadcast from the other axes too.
  for (size_t input = 1; input < flow.node().inputs.size(); ++input) {
    if (flow.node().inputs[input].empty()) continue;
    const std::optional<Axes> weight = flow.take(input);
    if (!weight || weight->size() > x->size()) return false;
    for (size_t i = 0; i < weight->size(); ++i) {
      flow.broadcast((*x)[x->size() - weight->size() + i], (*weight)[i]);
    }
  }
  flow.give(computed(*x, false));
  return true;
}

void give_reduced(Flow& flow, Axes x, std::vector<size_t> reduced, bool keeps_zeros) {
  std::ranges::sort(reduced, std::greater());
  for (const size_t axis : reduced) {
    mix(flow, x[axis], "reduces across them");
    x[axis] = flow.plain({});
    if (flow.node().integer("keepdims", 1) == 0) x.erase(x.begin() + static_cast<int64_t>(axis));
  }
  flow.give(computed(std::move(x), keeps_zeros));
}

template <bool keeps_zeros>
bool reduce(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  std::optional<std::vector<size_t>> reduced = flow.listed_axes(1, x->size());
  if (!reduced) return false;
  if (reduced->empty() && flow.node().integer("noop_with_empty_axes", 0) == 0) {
    reduced->resize(x->size());
    std::iota(reduced->begin(), reduced->end(), 0);
  }
  give_reduced(flow, *x, *reduced, keeps_zeros);
  return true;
}

bool find_extreme(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  const std::optional<size_t> axis = axis_within(flow.node().integer("axis", 0), x->size());
  if (axis) give_reduced(flow, *x, {*axis}, false);
  return axis.has_value();
}

}  // namespace

Rules elementwise_rules() {
  Rules rules{
      {"Add", elementwise<kIfAll, kBias>},
      {"Sub", elementwise<kIfAll, kBias>},
      {"Sum", elementwise<kIfAll, kBias>},
      {"Mul", elementwise<kIfAny, kScale>},
      {"Div", divide},
      {"Pow", power},
      {"Log", singular_at_zero},
      {"Reciprocal", singular_at_zero},
      {"Clip", clip},
      {"Identity", copy},
      {"Cast", copy},
      {"Dropout", copy},
      {"CastLike", cast_like},
      {std::string(kWringDomain) + "." + kQuantizerOp, quantizer},
      {std::string(kWringDomain) + "." + kRowRoundingOp, copy},
      {"Softmax", normalize<-1>},
      {"LogSoftmax", normalize<-1>},
      {"Hardmax", normalize<-1>},
      {"LpNormalization", normalize<-1>},
      {"LRN", normalize<1>},
      {"LayerNormalization", normalize<-1, true>},
      {"RMSNormalization", normalize<-1, true>},
      {"ArgMax", find_extreme},
      {"ArgMin", find_extreme},
      {"ReduceLogSumExp", reduce<false>},
  };
  const auto add = [&](Rule rule, std::initializer_list<const char*> operators) {
    for (const char* op : operators) rules[op] = rule;
  };
  add(elementwise<kIfFirst>,
      {"Abs",  "Asinh", "Atan", "Ceil", "Celu",     "Elu",       "Erf",       "Floor",
       "Gelu", "Mish",  "Neg",  "Relu", "PRelu",    "HardSwish", "LeakyRelu", "Round",
       "Selu", "Sign",  "Sin",  "Sinh", "Softsign", "Sqrt",      "Swish",     "Tanh"});
  add(elementwise<kIfAll>, {"Max", "Mean", "Min"});
  add(elementwise<kNever>, {"And",
                            "Cos",
                            "Cosh",
                            "Equal",
                            "Exp",
                            "Greater",
                            "GreaterOrEqual",
                            "HardSigmoid",
                            "IsInf",
                            "IsNaN",
                            "Less",
                            "LessOrEqual",
                            "Not",
                            "Or",
                            "Shrink",
                            "Sigmoid",
                            "Softplus",
                            "ThresholdedRelu",
                            "Where",
                            "Xor"});
  add(reduce<true>, {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd",
                     "ReduceSum", "ReduceSumSquare"});
  return rules;
}

}  // namespace wring
