// The gradients of views, copies, reductions and indexing.
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

Tensor constant_for(const Tensor& x, double value) {
  return full({}, value, x.dtype(), x.device());
}

Tensor filled_like(const Tensor& x, double value) {
  Tensor result = empty_like(x, x.shape(), x.dtype());
  assign(result, constant_for(x, value));
  return result;
}

// One where they are equal, and zero elsewhere.
Tensor matches(const Tensor& x, const Tensor& y) {
  return cast(map(MapOp::kEqual, x, y), x.dtype());
}

Shape negated(Shape counts) {
  for (int64_t& count : counts) count = -count;
  return counts;
}

// A factor's slope is the product of the others, which division gives unless a factor is zero.
struct Factors {
  explicit Factors(const Tensor& x) : zeros(matches(x, constant_for(x, 0))), nonzero(x + zeros) {}

  Tensor slopes(const Tensor& nonzero_product, const Tensor& zero_count) const {
    return matches(zeros, zero_count) * nonzero_product / nonzero;
  }

  Tensor zeros;    // one at each zero
  Tensor nonzero;  // with ones in their place
};

// `gradient` keeps the reduced axes.
Tensor reduction_gradient(ReduceOp op, const Tensor& x, const std::vector<int64_t>& axes,
                          Tensor gradient) {
  if (op == ReduceOp::kProduct) {
    const Factors factors(x);
    return factors.slopes(reduce(op, factors.nonzero, axes),
                          reduce(ReduceOp::kSum, factors.zeros, axes)) *
           std::move(gradient);
  }
  const bool is_absolute = op == ReduceOp::kAbsMax;
  Tensor winners = matches(is_absolute ? map(MapOp::kAbs, x) : x, reduce(op, x, axes));
  Tensor share = std::move(gradient) / reduce(ReduceOp::kSum, winners, axes);
  if (is_absolute) winners = std::move(winners) * map(MapOp::kSign, x);
  return std::move(winners) * std::move(share);
}

struct Scattering {
  Tensor into(ScatterOp op, Tensor x, const Tensor& updates) const {
    return scatter(op, std::move(x), indices, updates, axis);
  }
  Tensor from(const Tensor& x) const { return gather(x, indices, axis); }

  Tensor indices;  // broadcast with the updates
  int64_t axis;
};

Tensors scattered_product_gradients(const Scattering& places, const Tensor& x,
                                    const Tensor& updates, const Tensor& gradient) {
  const Factors factors(updates);
  const Tensor zero_count = places.into(ScatterOp::kAdd, filled_like(x, 0), factors.zeros);
  const Tensor product = places.into(ScatterOp::kMultiply, x * gradient, factors.nonzero);
  return {places.into(ScatterOp::kMultiply, gradient, updates),
          factors.slopes(places.from(product), places.from(zero_count))};
}

Tensors scattered_extreme_gradients(ScatterOp op, const Scattering& places, const Tensor& x,
                                    const Tensor& updates, const Tensor& gradient) {
  const Tensor result = places.into(op, x, updates);
  const Tensor kept = matches(x, result);
  const Tensor winners = matches(places.from(result), updates);
  const Tensor share = gradient / places.into(ScatterOp::kAdd, kept, winners);
  return {kept * share, winners * places.from(share)};
}

}  // namespace

Tensor tracked_copy(Tensor result, const Tensor& x) {
  return record(std::move(result), {x.gradient_node()},
                [](const Tensor& gradient) { return Tensors{gradient}; });
}

Tensor tracked_reshape(Tensor result, const Tensor& x) {
  return record(
      std::move(result), {x.gradient_node()},
      [shape = x.shape()](const Tensor& gradient) { return Tensors{reshape(gradient, shape)}; });
}

Tensor tracked_permute(const Tensor& x, const std::vector<int64_t>& order) {
  return with_gradient(permute(detach(x), order), {x}, [order](const Tensor& gradient) {
    return Tensors{permute(gradient, inverse_order(order))};
  });
}

Tensor tracked_slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  Tensor result = slice(detach(x), axis, start, count, step);
  if (step == 0 && count > 1) return broadcast_to(slice(x, axis, start, 1), result.shape());
  if (step == 1 && count == x.dim(axis)) return x;
  return with_accumulated_gradient(std::move(result), x, [=](Tensor total, Tensor gradient) {
    const Tensor part = slice(total, axis, start, count, step);
    assign(part, std::move(gradient) + part);
    return total;
  });
}

Tensor tracked_concatenate(const Tensors& parts, int64_t axis) {
  Tensors values = parts;
  Links links = take_links(values);
  Tensor result = concatenate(values, axis);
  Shape lengths;
  for (const Tensor& part : parts) lengths.push_back(part.dim(axis));
  return record(std::move(result), std::move(links), [lengths, axis](const Tensor& gradient) {
    Tensors gradients;
    int64_t start = 0;
    for (const int64_t length : lengths) {
      gradients.push_back(slice(gradient, axis, start, length));
      start += length;
    }
    return gradients;
  });
}

Tensor tracked_pad(const Tensor& x, const Shape& before, const Shape& after, const Tensor& value) {
  const auto rule = [before, after, for_value = is_tracked(value)](const Tensor& gradient) {
    const Tensor zero = constant_for(gradient, 0);
    const Tensor inner = pad(gradient, negated(before), negated(after), zero);
    if (!for_value) return Tensors{inner};
    return Tensors{inner, gradient - pad(inner, before, after, zero)};
  };
  return with_gradient(pad(detach(x), before, after, detach(value)), {x, reshape(value, {})}, rule);
}

Tensor tracked_reduce(ReduceOp op, const Tensor& x, const std::vector<int64_t>& axes,
                      bool keep_axes) {
  Tensor result = reduce(op, detach(x), axes, keep_axes);
  Shape kept = x.shape();
  for (const int64_t axis : axes) kept[normalize_axis(axis, x.rank())] = 1;
  if (op == ReduceOp::kSum) {
    return with_gradient(std::move(result), {x}, [kept, shape = x.shape()](const Tensor& gradient) {
      return Tensors{broadcast_to(reshape(gradient, kept), shape)};
    });
  }
  return with_gradient(std::move(result), {x}, [=, saved = detach(x)](const Tensor& gradient) {
    return Tensors{reduction_gradient(op, saved, axes, reshape(gradient, kept))};
  });
}

Tensor tracked_gather(const Tensor& x, const Tensor& indices, int64_t axis) {
  Tensor result = gather(detach(x), indices, axis);
  Shape source = result.shape();
  source[axis] = x.dim(axis);
  return with_accumulated_gradient(std::move(result), broadcast_to(x, source),
                                   [indices, axis](Tensor total, const Tensor& gradient) {
                                     return scatter(ScatterOp::kAdd, std::move(total), indices,
                                                    gradient, axis);
                                   });
}

Tensor tracked_scatter(ScatterOp op, Tensor x, const Tensor& indices, const Tensor& updates,
                       int64_t axis) {
  Links links = {std::exchange(x.gradient_node(), nullptr), updates.gradient_node()};
  const Scattering places = {
      broadcast_to(indices, broadcast_shapes(indices.shape(), updates.shape())), axis};
  GradientRule rule;
  if (op == ScatterOp::kAssign || op == ScatterOp::kAdd) {
    rule = [op, places](Tensor gradient) {
      const Tensor zero = constant_for(gradient, 0);
      const Tensor for_updates = places.from(gradient);
      return Tensors{places.into(op, std::move(gradient), zero), for_updates};
    };
  } else {
    rule = [op, places, x, values = detach(updates)](const Tensor& gradient) {
      return op == ScatterOp::kMultiply
                 ? scattered_product_gradients(places, x, values, gradient)
                 : scattered_extreme_gradients(op, places, x, values, gradient);
    };
  }
  return record(scatter(op, std::move(x), indices, detach(updates), axis), std::move(links),
                std::move(rule));
}

}  // namespace wring
