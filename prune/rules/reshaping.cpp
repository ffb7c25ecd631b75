// Operators that move, merge, split or make whole axes.
#include <algorithm>
#include <span>

#include "core/runtime/operators/shapes.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

Size total(std::span<const Axis> axes) {
  Size product;
  for (const Axis& axis : axes) product = product * axis.size;
  return product;
}

// A part of a lane that falls in one axis of a new shape, whose size is outer * length * inner.
struct Factor {
  size_t axis;
  Size outer;
  int64_t length;
  Size inner;
  int64_t stride;  // in the lane
};

// Where a lane falls in `shape`, if the axes before it in the old shape hold `before` elements.
// Empty if its bounds do not line up with those of the axes.
std::vector<Factor> factorize(Symbols& symbols, const Size& before, int64_t length,
                              const Axes& shape) {
  const Size after = before * Size{length};
  std::vector<Factor> factors;
  Size start;
  for (size_t axis = 0; axis < shape.size() && length > 1; ++axis) {
    const Size end = start * shape[axis].size;
    if (!symbols.divide(before, end)) {
      const Size& low = symbols.divide(before, start) ? before : start;
      const Size& high = symbols.divide(end, after) ? after : end;
      const std::optional<Size> outer = symbols.divide(low, start);
      const std::optional<Size> part = symbols.divide(high, low);
      const std::optional<Size> inner = symbols.divide(end, high);
      if (!outer || !part || !inner || !part->is_fixed() || length % part->factor != 0) return {};
      if (!symbols.divide(low, before)) return {};
      length /= part->factor;
      if (part->factor > 1) factors.push_back({axis, *outer, part->factor, *inner, length});
    }
    start = end;
  }
  return length == 1 ? factors : std::vector<Factor>();
}

// Dynamic sizes may go by other names in the new shape, so it counts from either end.
std::vector<Factor> locate(Flow& flow, const Axes& from, size_t axis, const Axes& to) {
  Symbols& symbols = flow.symbols();
  const Size length{std::ssize(flow.labels(from[axis].lane))};
  const Size covered = length * flow.stretch_of(from[axis].lane);
  const Size leading = total(std::span(from).first(axis + 1));
  const Size trailing = total(std::span(from).subspan(axis + 1));
  for (const auto& before :
       {symbols.divide(leading, covered), symbols.divide(total(to), covered * trailing)}) {
    if (!before) continue;
    std::vector<Factor> factors = factorize(symbols, *before, length.factor, to);
    if (!factors.empty()) return factors;
  }
  return {};
}

// Whether the labels only repeat along it, as over a fixed batch that was merged with heads.
bool is_repetition(const Labels& labels, const Factor& factor) {
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    if (i / factor.stride % factor.length > 0 && labels[i] != labels[i - factor.stride])
      return false;
  }
  return true;
}

// Ties the labels that share an index in `factor`, and returns one for each such index.
Lane keep_one_factor(Flow& flow, Lane lane, const Factor& factor) {
  const int64_t length = factor.length;
  const int64_t stride = factor.stride;
  const Labels& labels = flow.labels(lane);
  if (length == std::ssize(labels)) return lane;
  Labels kept(length);
  for (int64_t i = 0; i < length; ++i) kept[i] = labels[i * stride];
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    flow.trace().ties.merge(kept[i / stride % length], labels[i]);
  }
  return flow.add_lane(std::move(kept));
}

// Gives the lane of from[axis] to one axis of `to`. False if none can take it.
bool carry_lane(Flow& flow, const Axes& from, size_t axis, Axes& to) {
  const Lane old = from[axis].lane;
  std::vector<Factor> factors = locate(flow, from, axis, to);
  if (factors.size() > 1) {
    std::erase_if(factors,
                  [&](const Factor& each) { return is_repetition(flow.labels(old), each); });
  }
  if (factors.empty()) return false;
  const size_t chosen = std::min(flow.times_refuted(), factors.size() - 1);
  const Factor& factor = factors[chosen];
  const int64_t times = factor.outer.is_fixed() ? factor.outer.factor : 1;
  Axis& target = to[factor.axis];
  if (target.has_lane() || target.size.factor > kLongestLane) return false;

  // A channel shuffle merges again what it split, the other way round.
  const Flow::Choice* earlier = flow.choice_of(old);
  if (earlier != nullptr && times > 1 && earlier->axis == factor.axis &&
      target.size.is(static_cast<int64_t>(earlier->length))) {
    flow.refute(old);
  }
  const Lane repeated = flow.repeat(keep_one_factor(flow, old, factor), factor.inner.factor, times);
  target.lane = flow.stretch(repeated, {1, factor.inner.symbols});
  target.source = from[axis].source;
  target.is_zeroed = from[axis].is_zeroed;
  if (chosen + 1 < factors.size()) {
    flow.offer(target.lane, {&flow.node(), axis, flow.labels(old).size()});
  }
  return true;
}

Axes rearrange(Flow& flow, const Axes& from, Axes to) {
  flow.refine(to);
  for (size_t axis = 0; axis < from.size(); ++axis) {
    if (from[axis].has_lane() && !carry_lane(flow, from, axis, to)) {
      flow.pin(from[axis], "mixes them with another axis");
    }
  }
  flow.give(to);
  return to;
}

// The sizes of a Reshape's result. `present` has zeros replaced by the sizes that they copy.
Axes resolve_target(Flow& flow, const std::optional<Axes>& x, const Sizes& present) {
  Axes to;
  for (const Size& size : present)
    to.push_back(flow.plain(size.is(-1) ? Size() : size.following()));
  const auto rest = std::ranges::find_if(present, [](const Size& size) { return size.is(-1); });
  if (rest == present.end()) return to;
  const std::optional<Size> size = x ? flow.symbols().divide(total(*x), total(to)) : std::nullopt;
  to[rest - present.begin()].size = size ? *size : flow.symbols().unknown();
  return to;
}

bool reshape(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  const Sizes* target = flow.sizes(1);
  if (target == nullptr) return false;
  Sizes present = *target;
  for (size_t i = 0; i < present.size(); ++i) {
    if (!present[i].is(0)) continue;
    if (!x || i >= x->size() || flow.node().integer("allowzero", 0) != 0) return false;
    present[i] = (*x)[i].size.following((*x)[i].lane);
  }
  const Axes to = rearrange(flow, x.value_or(Axes()), resolve_target(flow, x, present));
  Sizes wanted;
  for (size_t i = 0; i < to.size(); ++i) {
    wanted.push_back(present[i].is(-1) ? Size{-1} : to[i].size.following(to[i].lane));
    // A zero cannot be scaled.
    if ((*target)[i].is(0) && !wanted[i].is_fixed() && wanted[i].lanes != present[i].lanes) {
      flow.pin(to[i]);
      for (const Lane lane : present[i].lanes) flow.pin({.lane = lane});
    }
  }
  flow.rewrite({.input = 1, .present = std::move(present), .wanted = std::move(wanted)});
  return true;
}

bool flatten(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  int64_t axis = flow.node().integer("axis", 1);
  if (axis < 0) axis += std::ssize(*x);
  if (axis < 0 || axis > std::ssize(*x)) return false;
  const std::span axes(*x);
  rearrange(flow, *x, {flow.plain(total(axes.first(axis))), flow.plain(total(axes.subspan(axis)))});
  return true;
}

// A Squeeze without axes would also drop one that is cut to a single unit, so a cut names them.
std::optional<std::vector<size_t>> axes_of_size_one(Flow& flow, const Axes& x) {
  if (!total(x).is_fixed()) return std::nullopt;
  Size any_cut{.is_irregular = true};
  for (const Axis& axis : x) any_cut = any_cut * Size().following(axis.lane);
  std::vector<size_t> axes;
  Trace::Rewrite rewrite{.input = 1};
  for (size_t axis = 0; axis < x.size(); ++axis) {
    if (!x[axis].size.is(1)) continue;
    axes.push_back(axis);
    rewrite.wanted.push_back({static_cast<int64_t>(axis)});
    rewrite.present.push_back(rewrite.wanted.back() * any_cut);
  }
  if (axes.empty()) return std::nullopt;
  flow.rewrite(std::move(rewrite));
  return axes;
}

bool squeeze(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  std::optional<std::vector<size_t>> axes = flow.listed_axes(1, x->size());
  if (flow.node().input(1).empty()) axes = axes_of_size_one(flow, *x);
  if (!axes || axes->empty()) return false;
  std::ranges::sort(*axes, std::greater());
  for (const size_t axis : *axes) x->erase(x->begin() + static_cast<int64_t>(axis));
  flow.give(*std::move(x));
  return true;
}

bool unsqueeze(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  const Sizes* listed = flow.sizes(1);
  if (!x || listed == nullptr) return false;
  std::optional<std::vector<size_t>> axes = flow.listed_axes(1, x->size() + listed->size());
  if (!axes) return false;
  std::ranges::sort(*axes);
  for (const size_t axis : *axes) x->insert(x->begin() + static_cast<int64_t>(axis), Axis());
  flow.give(*std::move(x));
  return true;
}

bool transpose(Flow& flow) {
  const std::vector<int64_t> order = flow.node().integers("perm");
  const std::optional<Axes> x = order.empty() ? flow.take(0) : flow.take(0, order.size());
  if (!x) return false;
  Axes y(x->rbegin(), x->rend());
  for (size_t i = 0; i < order.size(); ++i) {
    const std::optional<size_t> axis = axis_within(order[i], order.size());
    if (!axis) return false;
    y[i] = (*x)[*axis];
  }
  flow.give(std::move(y));
  return true;
}

// An axis that is made by broadcasting can lose any indices, so it gets labels of its own.
bool expand_to(Flow& flow, Axes x, size_t input) {
  const Sizes* target = flow.sizes(input);
  if (target == nullptr) return false;
  if (x.size() < target->size()) x.insert(x.begin(), target->size() - x.size(), Axis());
  Sizes wanted;
  for (size_t i = 0; i < target->size(); ++i) {
    const Size size = (*target)[i].following();
    Axis& axis = x[x.size() - target->size() + i];
    if (axis.size.is(1) && !size.is(1)) {
      axis = flow.plain(size);
      if (size.is_fixed() && size.factor > 1 && size.factor <= kLongestLane) {
        axis.lane = flow.new_lane(size.factor);
      }
    } else if (!axis.has_lane() && !size.is(1)) {
      axis.size = flow.tie(axis, flow.plain(size)).size;
    }
    const bool is_kept = size.is(1) || !flow.is_indexable(axis);
    wanted.push_back(is_kept ? size : axis.size.following(axis.lane));
  }
  flow.rewrite(input, std::move(wanted));
  flow.give(std::move(x));
  return true;
}

bool expand(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  return x && expand_to(flow, *x, 1);
}

bool constant_of_shape(Flow& flow) { return expand_to(flow, {}, 0); }

bool tile(Flow& flow) {
  const Sizes* repeats = flow.sizes(1);
  if (repeats == nullptr) return false;
  Axes x = flow.take(0, repeats->size());
  for (size_t i = 0; i < x.size(); ++i) {
    const Size times = (*repeats)[i].following();
    if (times.is(1)) continue;
    const Size size = x[i].size * times;
    if (size.is_fixed() && size.factor > 0 && size.factor <= kLongestLane &&
        flow.is_indexable(x[i])) {
      x[i].lane = flow.repeat(x[i].lane, 1, times.factor);
      x[i].size = size;
    } else {
      flow.pin(x[i]);
      x[i] = flow.plain(size);
    }
  }
  flow.give(computed(std::move(x)));
  return true;
}

bool shape(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  const SliceRange range =
      slice_range(flow.node().integer("start", 0), flow.node().integer("end", std::ssize(*x)), 1,
                  std::ssize(*x));
  Sizes sizes;
  for (const Axis& axis : std::span(*x).subspan(range.first, range.count)) {
    sizes.push_back(axis.size.following(axis.lane));
  }
  flow.give_sizes(std::move(sizes));
  return true;
}

}  // namespace

Rules reshaping_rules() {
  return {
      {"Reshape", reshape},     {"Flatten", flatten},
      {"Squeeze", squeeze},     {"Unsqueeze", unsqueeze},
      {"Transpose", transpose}, {"Expand", expand},
      {"Tile", tile},           {"ConstantOfShape", constant_of_shape},
      {"Shape", shape},
  };
}

}  // namespace wring
