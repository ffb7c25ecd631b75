// Operators that join, divide, pad or resample an axis.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/runtime/operators/shapes.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

// Exporters end a slice at least this far out to mean "all the rest".
constexpr int64_t kFarEnd = std::numeric_limits<int32_t>::max();

// The axes end to end. Those without a lane get one that stays whole.
Axis join(Flow& flow, Axes parts) {
  Size size{0};
  bool has_lane = false;
  for (Axis& part : parts) {
    has_lane |= flow.is_indexable(part);
    size = size.is_fixed() && part.size.is_fixed() ? Size{size.factor + part.size.factor}
                                                   : flow.symbols().unknown();
  }
  if (!has_lane || !size.is_fixed() || size.factor > kLongestLane) {
    for (const Axis& part : parts) flow.pin(part, "joins them to a dynamic or very long axis");
    Axis result = flow.plain(size);
    result.input = parts[0].input;
    return result;
  }
  Labels labels;
  bool is_zeroed = true;
  for (Axis& part : parts) {
    is_zeroed &= part.is_zeroed || !part.has_lane();
    if (!part.has_lane()) {
      const Lane whole = flow.new_lane(part.size.factor);
      flow.tie({part.size, whole}, part);
      part.lane = whole;
    }
    labels.insert(labels.end(), flow.labels(part.lane).begin(), flow.labels(part.lane).end());
  }
  return {.size = size, .lane = flow.add_lane(std::move(labels)), .is_zeroed = is_zeroed};
}

// `count` indices from `first`, of an axis that is indexable or has no lane.
Axis part_of(Flow& flow, Axis axis, int64_t first, int64_t count) {
  if (axis.has_lane() && !axis.size.is(count)) {
    const auto begin = flow.labels(axis.lane).begin() + first;
    axis.lane = count > 0 ? flow.add_lane({begin, begin + count}) : kNoLane;
    if (count == 0) axis.source = kNoLane;
  }
  axis.size = {count};
  return axis;
}

Size size_of(const Axis& axis) { return axis.size.following(axis.lane); }

Sizes unchanged(Sizes sizes) {
  for (Size& size : sizes) size = size.following();
  return sizes;
}

bool concat(Flow& flow) {
  std::optional<Axes> y = flow.take(0);
  if (!y) return false;
  const std::optional<size_t> along = axis_within(flow.node().integer("axis", 0), y->size());
  if (!along) return false;
  Axes parts{(*y)[*along]};
  for (size_t input = 1; input < flow.node().inputs.size(); ++input) {
    const Axes x = flow.take(input, y->size());
    parts.push_back(x[*along]);
    for (size_t axis = 0; axis < x.size(); ++axis) {
      if (axis != *along) (*y)[axis] = flow.tie((*y)[axis], x[axis]);
    }
  }
  (*y)[*along] = join(flow, std::move(parts));
  flow.give(computed(*std::move(y)));
  return true;
}

// Without sizes, the parts are equal but for a shorter last one.
Sizes split_sizes(Flow& flow, const Size& whole) {
  if (const Sizes* given = flow.sizes(1)) return *given;
  const int64_t count = std::ssize(flow.node().outputs);
  Sizes sizes;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t each = divide_up(whole.factor, count);
    const bool is_known = whole.is_fixed() && flow.node().input(1).empty();
    sizes.push_back(is_known ? Size{std::clamp<int64_t>(whole.factor - i * each, 0, each)}
                             : flow.symbols().unknown());
  }
  return sizes;
}

bool split(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x) return false;
  const std::optional<size_t> along = axis_within(flow.node().integer("axis", 0), x->size());
  if (!along) return false;
  Axis whole = (*x)[*along];
  flow.is_indexable(whole);
  const Sizes present = split_sizes(flow, whole.size);
  if (present.size() != flow.node().outputs.size()) return false;
  Sizes wanted;
  int64_t first = 0;
  for (const Size& size : present) {
    const bool fits =
        size.is_fixed() && size.factor >= 0 && size.factor <= whole.size.factor - first;
    if (whole.has_lane() && !fits) return false;
    if (size.is(1)) flow.refute(whole.lane);
    (*x)[*along] = fits ? part_of(flow, whole, first, size.factor) : flow.plain(size.following());
    flow.give(*x, wanted.size());
    wanted.push_back(size_of((*x)[*along]));
    if (fits) first += size.factor;
  }
  flow.rewrite({.input = 1, .attribute = "num_outputs", .present = present, .wanted = wanted});
  return true;
}

// What a bound of a slice must become, so that it stays between the same two units.
Size moved_bound(Flow& flow, const Axis& axis, int64_t bound) {
  const int64_t size = axis.size.factor;
  if (bound == 0 || bound >= size || bound <= -size) return {bound};
  const Axis passed = part_of(flow, axis, bound > 0 ? 0 : size + bound, std::abs(bound));
  return Size{bound}.following(passed.lane);
}

// Slices one axis, and changes `start` and `end` to what they must become.
Axis slice_axis(Flow& flow, Axis axis, Size& start, Size& end, int64_t step) {
  const bool has_bounds = start.is_fixed() && end.is_fixed();
  if (has_bounds && step == 1 && start.is(0) && end.factor >= kFarEnd) return axis;
  if (!has_bounds || !axis.size.is_fixed()) {
    flow.pin(axis, "slices them at dynamic bounds");
    return flow.unknown();
  }
  const SliceRange range = slice_range(start.factor, end.factor, step, axis.size.factor);
  if (step != 1 || !flow.is_indexable(axis)) {
    flow.pin(axis, "slices them in steps");
    return flow.plain({range.count});
  }
  if (range.count == 1) flow.refute(axis.lane);
  start = moved_bound(flow, axis, start.factor);
  end = moved_bound(flow, axis, end.factor);
  return part_of(flow, axis, range.first, range.count);
}

// The axes that an operator's settings are for, which by default are the first `count`.
std::optional<std::vector<size_t>> chosen_axes(Flow& flow, size_t input, size_t rank,
                                               size_t count) {
  std::optional<std::vector<size_t>> axes = flow.listed_axes(input, rank);
  if (axes && axes->empty() && count <= rank) {
    axes->resize(count);
    std::iota(axes->begin(), axes->end(), 0);
  }
  return axes && axes->size() == count ? axes : std::nullopt;
}

bool slice(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x || flow.sizes(1) == nullptr || flow.sizes(2) == nullptr) return false;
  Sizes starts = unchanged(*flow.sizes(1));
  Sizes ends = unchanged(*flow.sizes(2));
  const size_t count = starts.size();
  const auto axes = chosen_axes(flow, 3, x->size(), count);
  const auto steps = flow.node().input(4).empty() ? Shape(count, 1) : flow.numbers(4);
  if (!axes || !steps || ends.size() != count || steps->size() != count) return false;
  for (size_t i = 0; i < count; ++i) {
    Axis& axis = (*x)[(*axes)[i]];
    axis = slice_axis(flow, axis, starts[i], ends[i], (*steps)[i]);
  }
  flow.rewrite(1, std::move(starts));
  flow.rewrite(2, std::move(ends));
  flow.give(*std::move(x));
  return true;
}

// The columns of a table are made by it, as by a layer.
bool gather(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  const std::optional<Axes> indices = flow.take(1);
  if (!x || !indices) return false;
  const std::optional<size_t> along = axis_within(flow.node().integer("axis", 0), x->size());
  if (!along) return false;
  flow.pin((*x)[*along], "picks among them by index");
  flow.refute((*x)[*along].lane);
  const bool is_lookup = flow.index().constant(flow.node().input(1)) == nullptr;
  if (is_lookup && *along == 0 && x->size() == 2) flow.use(x->back(), MemberRole::kFilter);
  const Axes picked = computed(*indices, false);
  x->insert(x->erase(x->begin() + static_cast<int64_t>(*along)), picked.begin(), picked.end());
  flow.give(computed(*std::move(x)));
  return true;
}

// Padding with a constant makes channels that can go like any others. Updates the two amounts.
Axis pad_axis(Flow& flow, Axis axis, Size& before, Size& after) {
  const bool is_known = before.is_fixed() && after.is_fixed() && axis.size.is_fixed() &&
                        std::max(before.factor, after.factor) < kLongestLane &&
                        std::min(before.factor, after.factor) > -kFarEnd;
  const bool adds_channels = is_known && std::min(before.factor, after.factor) >= 0 &&
                             flow.node().text("mode", "constant") == "constant" &&
                             flow.is_indexable(axis);
  if (!adds_channels) {
    flow.pin(axis, "pads or crops them");
    return is_known ? flow.plain({before.factor + axis.size.factor + after.factor})
                    : flow.unknown();
  }
  const auto padding = [&](Size& amount) {
    Axis added{.size = amount, .is_zeroed = true};
    if (amount.factor > 0) added.lane = flow.new_lane(amount.factor);
    amount = size_of(added);
    return added;
  };
  return join(flow, {padding(before), axis, padding(after)});
}

bool pad(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x || flow.sizes(1) == nullptr) return false;
  Sizes pads = unchanged(*flow.sizes(1));
  const size_t count = pads.size() / 2;
  const auto axes = chosen_axes(flow, 3, x->size(), count);
  if (!axes) return false;
  for (size_t i = 0; i < count; ++i) {
    if (pads[i].is(0) && pads[count + i].is(0)) continue;
    (*x)[(*axes)[i]] = pad_axis(flow, (*x)[(*axes)[i]], pads[i], pads[count + i]);
  }
  flow.rewrite(1, std::move(pads));
  flow.give(computed(*std::move(x), flow.node().input(2).empty() || flow.scalar(2) == 0.0));
  return true;
}

Size scaled(Flow& flow, const Size& size, float scale) {
  const float product = static_cast<float>(size.factor) * scale;
  if (scale == 1) return size;
  const bool is_known = product >= 1 && product < static_cast<float>(kFarEnd) &&
                        (size.is_fixed() || scale == std::floor(scale));
  return is_known ? Size{static_cast<int64_t>(product), size.symbols} : flow.symbols().unknown();
}

bool resize(Flow& flow) {
  const Node& node = flow.node();
  std::optional<Axes> x = flow.take(0);
  const Sizes* sizes = flow.sizes(3);
  const Tensor* scales = flow.index().constant(node.input(2));
  if (!x || (sizes == nullptr && (scales == nullptr || scales->size() == 0)) ||
      node.text("coordinate_transformation_mode", "") == "tf_crop_and_resize" ||
      node.text("keep_aspect_ratio_policy", "stretch") != "stretch") {
    return false;
  }
  const std::vector<float> factors =
      sizes != nullptr ? std::vector<float>(sizes->size()) : scales->to_vector<float>();
  const auto axes = chosen_axes(flow, node.inputs.size(), x->size(), factors.size());
  if (!axes) return false;
  Sizes wanted;
  for (size_t i = 0; i < axes->size(); ++i) {
    Axis& axis = (*x)[(*axes)[i]];
    const Size size =
        sizes != nullptr ? (*sizes)[i].following() : scaled(flow, axis.size, factors[i]);
    if ((sizes == nullptr && factors[i] != 1) || !flow.symbols().are_equal(size, axis.size)) {
      flow.pin(axis, "resamples them");
      axis = flow.plain(size);
    }
    wanted.push_back(size_of(axis));
  }
  if (sizes != nullptr) flow.rewrite(3, std::move(wanted));
  flow.give(computed(*std::move(x)));
  return true;
}

// PixelShuffle and its reverse: each shallow channel is tied to the deep ones that it holds.
bool move_depth(Flow& flow) {
  const Node& node = flow.node();
  Axes x = flow.take(0, 4);
  const int64_t side = node.integer("blocksize", 0);
  if (side < 1 || side > kLongestLane || !x[1].size.is_fixed()) return false;
  const int64_t block = side * side;
  if (x[1].size.factor > kLongestLane / block) return false;
  const auto deepen = [&](Lane shallow) {
    return node.text("mode", "DCR") == "CRD" ? flow.repeat(shallow, block, 1)
                                             : flow.repeat(shallow, 1, block);
  };
  Axis& channels = x[1];
  flow.is_indexable(channels);
  if (node.op == "SpaceToDepth") {
    channels.lane = deepen(channels.lane);
    channels.size = channels.size * Size{block};
  } else {
    const Lane shallow = flow.new_lane(channels.size.factor / block);
    flow.tie(channels, {channels.size, deepen(shallow)});
    channels.lane = shallow;
    channels.size.factor /= block;
  }
  for (const size_t axis : {2, 3}) {
    flow.pin(x[axis]);
    const Size& old = x[axis].size;
    const std::optional<Size> size =
        node.op == "SpaceToDepth" ? flow.symbols().divide(old, {side}) : old * Size{side};
    x[axis] = size ? flow.plain(*size) : flow.unknown();
  }
  flow.give(computed(std::move(x)));
  return true;
}

}  // namespace

Rules indexing_rules() {
  return {
      {"Concat", concat},
      {"Split", split},
      {"Slice", slice},
      {"Gather", gather},
      {"Pad", pad},
      {"Resize", resize},
      {"DepthToSpace", move_depth},
      {"SpaceToDepth", move_depth},
  };
}

}  // namespace wring
