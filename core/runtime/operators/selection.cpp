// Operators that choose elements by their values. The choosing is done on the host.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Indices = std::vector<int64_t>;

Tensor nonzero_positions(const Tensor& x) {
  const std::vector<uint8_t> flags = cast(x, DType::kBool).to_vector<uint8_t>();
  Indices positions;
  for (int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i] != 0) positions.push_back(i);
  }
  return Tensor::of(positions);
}

Kernel build_compress(NodeReader& node) {
  const auto axis = node.find<int64_t>("axis");
  return [=](Tensors& inputs) {
    const Tensor x = axis ? inputs[0] : reshape(inputs[0], {-1});
    return single(take(x, nonzero_positions(inputs[1]), axis.value_or(0)));
  };
}

Kernel build_non_zero(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const Tensor& x = inputs[0];
    Tensor positions = nonzero_positions(x);
    Tensor result = Tensor::empty({x.rank(), positions.size()}, DType::kInt64);
    for (int64_t axis = x.rank() - 1; axis >= 0; --axis) {
      const Tensor size = Tensor::scalar(x.dim(axis));
      assign(slice(result, 0, axis, 1), map(MapOp::kMod, positions, size));
      positions = std::move(positions) / size;
    }
    return single(std::move(result));
  };
}

// Integers that sort as the elements of `x` do, in row-major order. NaN is the greatest value.
std::vector<int64_t> sort_keys(const Tensor& x) {
  if (!is_floating(x.dtype())) {
    std::vector<int64_t> keys = x.to_vector<int64_t>();
    if (x.dtype() == DType::kUInt64) {
      for (int64_t& key : keys) key ^= INT64_MIN;
    }
    return keys;
  }
  std::vector<int64_t> keys;
  keys.reserve(x.size());
  for (const double value : x.to_vector<double>()) {
    const auto magnitude = std::isnan(value) ? INT64_MAX : std::bit_cast<int64_t>(std::abs(value));
    keys.push_back(value < 0 ? -magnitude : magnitude);
  }
  return keys;
}

// Along the last axis. Among equals, the lower index comes first.
Tensor top_indices(const Tensor& x, int64_t count, bool largest) {
  const int64_t length = x.dim(-1);
  if (count < 0 || count > length)
    throw InputError("cannot take the top {} of {} elements", count, length);
  Shape shape = x.shape();
  shape.back() = count;
  const std::vector<int64_t> keys = sort_keys(x);
  Indices top;
  Indices order(length);
  for (auto row = keys.begin(); row != keys.end(); row += length) {
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + count, order.end(), [&](int64_t a, int64_t b) {
      return row[a] == row[b] ? a < b : (row[a] > row[b]) == largest;
    });
    top.insert(top.end(), order.begin(), order.begin() + count);
  }
  return Tensor::of(std::move(shape), top);
}

Kernel build_top_k(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", -1);
  const bool largest = node.flag("largest", true);
  node.flag("sorted", true);  // if false, any order will do
  return [=](Tensors& inputs) {
    const Tensor top =
        top_indices(swap_axes(inputs[0], axis, -1), inputs[1].item<int64_t>(), largest);
    const Tensor indices = swap_axes(top, axis, -1);
    return Tensors{gather(inputs[0], indices, axis), indices};
  };
}

// The indices along `axis`, grouped by equal slices. Groups are in order of value.
std::vector<Indices> group_equal_slices(const Tensor& x, int64_t axis) {
  std::vector<int64_t> axes = all_axes(x);
  std::rotate(axes.begin(), axes.begin() + axis, axes.begin() + axis + 1);
  const std::vector<int64_t> keys = sort_keys(permute(x, axes));
  Indices order = iota(x.dim(axis)).to_vector<int64_t>();
  const size_t length = order.empty() ? 0 : keys.size() / order.size();
  const auto less = [&](int64_t a, int64_t b) {
    return std::ranges::lexicographical_compare(std::span(keys).subspan(a * length, length),
                                                std::span(keys).subspan(b * length, length));
  };
  std::stable_sort(order.begin(), order.end(), less);
  std::vector<Indices> groups;
  for (const int64_t index : order) {
    if (groups.empty() || less(groups.back().front(), index)) groups.emplace_back();
    groups.back().push_back(index);
  }
  return groups;
}

Kernel build_unique(NodeReader& node) {
  const auto given_axis = node.find<int64_t>("axis");
  const bool sorted = node.flag("sorted", true);
  return [=](Tensors& inputs) {
    const Tensor x = given_axis ? inputs[0] : reshape(inputs[0], {-1});
    const int64_t axis = normalize_axis(given_axis.value_or(0), x.rank());
    std::vector<Indices> groups = group_equal_slices(x, axis);
    if (!sorted) std::ranges::sort(groups);
    Indices firsts;
    Indices counts;
    Indices inverse(x.dim(axis));
    for (const Indices& group : groups) {
      for (const int64_t index : group) inverse[index] = std::ssize(firsts);
      firsts.push_back(group.front());
      counts.push_back(std::ssize(group));
    }
    return Tensors{take(x, Tensor::of(firsts), axis), Tensor::of(firsts), Tensor::of(inverse),
                   Tensor::of(counts)};
  };
}

struct Interval {
  float low;
  float high;
};

struct Box {
  Interval first;
  Interval second;
};

// Each box is given by two opposite corners, or by its centre and its size.
std::vector<Box> read_boxes(const Tensor& boxes, bool centred) {
  const auto interval = [=](float a, float b) {
    return centred ? Interval{a - b / 2, a + b / 2} : Interval{std::min(a, b), std::max(a, b)};
  };
  const std::vector<float> numbers = boxes.to_vector<float>();
  std::vector<Box> result;
  for (auto box = numbers.begin(); box != numbers.end(); box += 4) {
    result.push_back({interval(box[0], box[2]), interval(box[1], box[3])});
  }
  return result;
}

float shared_area(const Box& a, const Box& b) {
  const auto overlap = [](const Interval& x, const Interval& y) {
    return std::max(0.0F, std::min(x.high, y.high) - std::max(x.low, y.low));
  };
  return overlap(a.first, b.first) * overlap(a.second, b.second);
}

float intersection_over_union(const Box& a, const Box& b) {
  const float shared = shared_area(a, b);
  return shared > 0 ? shared / (shared_area(a, a) + shared_area(b, b) - shared) : 0;
}

struct Suppression {
  int64_t most_boxes;
  float most_overlap;
  float score_to_beat;
};

Indices surviving_boxes(const Box* boxes, const std::vector<float>& scores,
                        const Suppression& limits) {
  Indices candidates;
  for (int64_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] > limits.score_to_beat) candidates.push_back(i);
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [&](int64_t a, int64_t b) { return scores[a] > scores[b]; });
  Indices kept;
  for (const int64_t candidate : candidates) {
    if (std::ssize(kept) >= limits.most_boxes) break;
    const auto suppresses = [&](int64_t better) {
      return intersection_over_union(boxes[better], boxes[candidate]) > limits.most_overlap;
    };
    if (std::ranges::none_of(kept, suppresses)) kept.push_back(candidate);
  }
  return kept;
}

template <typename T>
T scalar_input(const Tensors& inputs, size_t index, T fallback) {
  const Tensor given = optional_input(inputs, index);
  return given.defined() ? given.item<T>() : fallback;
}

Kernel build_non_max_suppression(NodeReader& node) {
  const bool centred = node.flag("center_point_box", false);
  return [=](Tensors& inputs) {
    const Tensor& scores = inputs[1];
    if (scores.rank() != 3 || inputs[0].shape() != Shape{scores.dim(0), scores.dim(2), 4}) {
      throw InputError("expected boxes [batch, boxes, 4] and scores [batch, classes, boxes]");
    }
    const Suppression limits = {scalar_input<int64_t>(inputs, 2, 0), scalar_input(inputs, 3, 0.0F),
                                scalar_input(inputs, 4, -INFINITY)};
    const std::vector<Box> boxes = read_boxes(inputs[0], centred);
    Indices selected;
    for (int64_t sample = 0; sample < scores.dim(0); ++sample) {
      for (int64_t label = 0; label < scores.dim(1); ++label) {
        const auto row = slice(slice(scores, 0, sample, 1), 1, label, 1).to_vector<float>();
        for (const int64_t box :
             surviving_boxes(boxes.data() + sample * scores.dim(2), row, limits)) {
          selected.insert(selected.end(), {sample, label, box});
        }
      }
    }
    return single(Tensor::of({std::ssize(selected) / 3, 3}, selected));
  };
}

}  // namespace

OperatorTable selection_operators() {
  return {
      {"Compress", build_compress}, {"NonMaxSuppression", build_non_max_suppression},
      {"NonZero", build_non_zero},  {"TopK", build_top_k},
      {"Unique", build_unique},
  };
}

}  // namespace wring
