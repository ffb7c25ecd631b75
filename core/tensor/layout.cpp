#include "core/tensor/layout.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/base/error.h"
#include "core/tensor/device.h"
#include "core/tensor/gradients.h"
#include "core/tensor/storage.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

Tensor view_of(const Tensor& x, Shape shape, Shape strides, int64_t shift = 0) {
  return {x.storage(), x.dtype(), std::move(shape), std::move(strides), x.offset() + shift};
}

Shape reorder(const Shape& values, const std::vector<int64_t>& order) {
  Shape result(order.size());
  std::ranges::transform(order, result.begin(), [&](int64_t axis) { return values[axis]; });
  return result;
}

Tensor empty_in_order(const Shape& shape, const std::vector<int64_t>& order, DType dtype,
                      Device& device) {
  const Tensor packed = Tensor::empty(reorder(shape, order), dtype, device);
  return view_of(packed, shape, reorder(packed.strides(), inverse_order(order)));
}

std::vector<int64_t> channels_last_order(int64_t rank) {
  std::vector<int64_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (rank > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

bool is_channels_last(const Tensor& x) {
  const std::vector<int64_t> order = channels_last_order(x.rank());
  return view_of(x, reorder(x.shape(), order), reorder(x.strides(), order)).is_row_major();
}

Tensor filled_from(Tensor destination, const Tensor& source) {
  if (is_tracked(source))
    return tracked_copy(filled_from(std::move(destination), detach(source)), source);
  assign(destination, source);
  return destination;
}

void resolve_free_size(const Tensor& x, Shape& shape) {
  const Shape requested = shape;
  const auto free = std::ranges::find(shape, -1);
  if (free != shape.end()) *free = 1;
  bool valid = std::ranges::all_of(shape, [](int64_t size) { return size >= 0; });
  if (valid && free != shape.end()) {
    const int64_t known = element_count(shape);
    valid = known > 0;
    if (valid) *free = x.size() / known;
  }
  if (!valid || element_count(shape) != x.size()) {
    throw InputError("cannot reshape {} to {}", to_string(x.shape()), requested);
  }
}

// Strides that show a non-empty `x` as `shape`, if no new axis spans a gap between old ones.
std::optional<Shape> reshaped_strides(const Tensor& x, const Shape& shape) {
  Shape strides(shape.size());
  int64_t old_axis = x.rank() - 1;
  int64_t stride = 1;
  int64_t remaining = 1;  // evenly spaced positions that no new axis has taken yet
  for (size_t axis = shape.size(); axis-- > 0;) {
    for (; remaining % shape[axis] != 0; --old_axis) {
      if (x.shape()[old_axis] == 1) continue;
      if (remaining == 1) stride = x.strides()[old_axis];
      if (x.strides()[old_axis] != stride * remaining) return std::nullopt;
      remaining *= x.shape()[old_axis];
    }
    strides[axis] = stride;
    stride *= shape[axis];
    remaining /= shape[axis];
  }
  return strides;
}

}  // namespace

int64_t normalize_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) {
    throw InputError("axis {} is out of range for a tensor of {} dimensions", axis, rank);
  }
  return axis < 0 ? axis + rank : axis;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t axis = 0; axis < shorter.size(); ++axis) {
    int64_t& size = result[result.size() - shorter.size() + axis];
    if (size == 1) size = shorter[axis];
    if (shorter[axis] != 1 && shorter[axis] != size) {
      throw InputError("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

Tensor permute(const Tensor& x, const std::vector<int64_t>& order) {
  std::vector<int64_t> axes = order;
  for (int64_t& axis : axes) axis = normalize_axis(axis, x.rank());
  if (!std::ranges::is_permutation(axes, all_axes(x))) {
    throw InputError("{} is not an order of the axes of {}", order, to_string(x.shape()));
  }
  if (is_tracked(x)) return tracked_permute(x, axes);
  return view_of(x, reorder(x.shape(), axes), reorder(x.strides(), axes));
}

Tensor swap_axes(const Tensor& x, int64_t first, int64_t second) {
  std::vector<int64_t> order = all_axes(x);
  std::swap(order[normalize_axis(first, x.rank())], order[normalize_axis(second, x.rank())]);
  return permute(x, order);
}

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  if (is_tracked(x)) return tracked_copy(broadcast_to(detach(x), shape), x);
  const int64_t added = std::ssize(shape) - x.rank();
  bool fits = added >= 0 && std::ranges::all_of(shape, [](int64_t size) { return size >= 0; });
  Shape strides(shape.size(), 0);
  for (int64_t axis = 0; fits && axis < x.rank(); ++axis) {
    if (x.shape()[axis] == 1) continue;
    fits = x.shape()[axis] == shape[added + axis];
    strides[added + axis] = x.strides()[axis];
  }
  if (!fits) throw InputError("cannot broadcast {} to {}", to_string(x.shape()), shape);
  return view_of(x, shape, std::move(strides));
}

Tensor unsqueeze(const Tensor& x, int64_t axis) {
  if (is_tracked(x)) return tracked_reshape(unsqueeze(detach(x), axis), x);
  axis = normalize_axis(axis, x.rank() + 1);
  Shape shape = x.shape();
  Shape strides = x.strides();
  strides.insert(strides.begin() + axis, axis < x.rank() ? shape[axis] * strides[axis] : 1);
  shape.insert(shape.begin() + axis, 1);
  return view_of(x, std::move(shape), std::move(strides));
}

Tensor squeeze(const Tensor& x, int64_t axis) {
  if (is_tracked(x)) return tracked_reshape(squeeze(detach(x), axis), x);
  axis = normalize_axis(axis, x.rank());
  if (x.shape()[axis] != 1) {
    throw InputError("cannot squeeze axis {} of {}: its size is not 1", axis, to_string(x.shape()));
  }
  Shape shape = x.shape();
  Shape strides = x.strides();
  shape.erase(shape.begin() + axis);
  strides.erase(strides.begin() + axis);
  return view_of(x, std::move(shape), std::move(strides));
}

Tensor slice(const Tensor& x, int64_t axis, int64_t start, int64_t count, int64_t step) {
  if (is_tracked(x)) return tracked_slice(x, axis, start, count, step);
  axis = normalize_axis(axis, x.rank());
  const int64_t size = x.shape()[axis];
  int64_t span = 0;
  const bool fits = count == 0 || (count > 0 && start >= 0 && start < size &&
                                   !__builtin_mul_overflow(count - 1, step, &span) &&
                                   span >= -start && span < size - start);
  if (!fits) {
    throw InputError("{} elements from index {} in steps of {} do not fit axis {} of {}", count,
                     start, step, axis, to_string(x.shape()));
  }
  Shape shape = x.shape();
  Shape strides = x.strides();
  const int64_t shift = count == 0 ? 0 : start * strides[axis];
  shape[axis] = count;
  if (count > 1) strides[axis] *= step;
  return view_of(x, std::move(shape), std::move(strides), shift);
}

Tensor along_axis(const Tensor& vector, int64_t axis, int64_t rank) {
  Shape shape(rank - normalize_axis(axis, rank), 1);
  shape.front() = vector.size();
  return reshape(vector, std::move(shape));
}

Tensor reshape(const Tensor& x, Shape shape) {
  if (is_tracked(x)) return tracked_reshape(reshape(detach(x), std::move(shape)), x);
  resolve_free_size(x, shape);
  if (x.size() == 0) return Tensor::empty(std::move(shape), x.dtype(), x.device());
  if (std::optional<Shape> strides = reshaped_strides(x, shape)) {
    return view_of(x, std::move(shape), *std::move(strides));
  }
  return reshape(row_major(x), std::move(shape));
}

Tensor row_major(const Tensor& x) {
  if (x.is_row_major()) return x;
  return filled_from(Tensor::empty(x.shape(), x.dtype(), x.device()), x);
}

Tensor borrowed(const Tensor& x) {
  const std::shared_ptr<Storage>& own = x.storage();
  if (&own->device() != &host()) return x;
  return {std::make_shared<Storage>(own, own->data(), own->bytes()), x.dtype(), x.shape(),
          x.strides(), x.offset()};
}

Tensor channels_last(const Tensor& x) {
  if (is_channels_last(x)) return x;
  return filled_from(
      empty_in_order(x.shape(), channels_last_order(x.rank()), x.dtype(), x.device()), x);
}

Tensor to_device(const Tensor& x, Device& device) {
  if (&x.device() == &device) return x;
  if (is_tracked(x)) return tracked_copy(to_device(detach(x), device), x);
  const Tensor dense = is_dense(x) ? x : filled_from(empty_like(x, x.shape(), x.dtype()), x);
  auto storage = std::make_shared<Storage>(device, x.byte_count());
  Device& carrier = &device == &host() ? x.device() : device;
  if (x.size() > 0) carrier.transfer(storage->data(), dense.address(), storage->bytes());
  return {std::move(storage), x.dtype(), x.shape(), dense.strides(), 0};
}

Tensor empty_like(const Tensor& like, Shape shape, DType dtype) {
  if (std::ssize(shape) != like.rank() || like.is_row_major()) {
    return Tensor::empty(std::move(shape), dtype, like.device());
  }
  // The strides cannot place an axis of size one, which may be longer in `shape`.
  const auto order = is_channels_last(like) ? channels_last_order(like.rank()) : memory_order(like);
  return empty_in_order(shape, order, dtype, like.device());
}

void assign(const Tensor& destination, const Tensor& source) {
  require_untracked(source, "assign");
  if (is_tracked(destination)) return assign(detach(destination), source);
  Device& device = destination.device();
  if (destination.storage()->frozen()) throw Error("cannot write to a frozen tensor");
  const bool may_overlap = source.storage() == destination.storage();
  const Tensor local = may_overlap
                           ? filled_from(empty_like(source, source.shape(), source.dtype()), source)
                           : to_device(source, device);
  Tensors views = {destination, broadcast_to(local, destination.shape())};
  if (destination.size() == 0) return;
  merge_axes(views);
  device.map(MapOp::kCopy, {views[1]}, {}, views[0]);
}

Tensor concatenate(const Tensors& parts, int64_t axis) {
  if (parts.empty()) throw InputError("there is nothing to concatenate");
  if (any_tracked(parts)) return tracked_concatenate(parts, axis);
  const Tensor& first = parts.front();
  axis = normalize_axis(axis, first.rank());
  Shape shape = first.shape();
  int64_t total = 0;
  for (const Tensor& part : parts) {
    if (part.rank() == first.rank()) shape[axis] = part.shape()[axis];
    if (part.shape() != shape || part.dtype() != first.dtype()) {
      throw InputError("cannot concatenate {} {} and {} {} along axis {}", name_of(first.dtype()),
                       to_string(first.shape()), name_of(part.dtype()), to_string(part.shape()),
                       axis);
    }
    total += shape[axis];
  }
  shape[axis] = total;
  Tensor result = empty_like(to_device(first, common_device(parts)), shape, first.dtype());
  int64_t start = 0;
  for (const Tensor& part : parts) {
    assign(slice(result, axis, start, part.shape()[axis]), part);
    start += part.shape()[axis];
  }
  return result;
}

Tensor pad(const Tensor& x, const std::vector<int64_t>& before, const std::vector<int64_t>& after,
           const Tensor& value) {
  if (is_tracked(x) || is_tracked(value)) return tracked_pad(x, before, after, value);
  Shape shape = x.shape();
  bool fits = before.size() == shape.size() && after.size() == shape.size();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = !__builtin_add_overflow(shape[axis], before[axis], &shape[axis]) &&
           !__builtin_add_overflow(shape[axis], after[axis], &shape[axis]) && shape[axis] >= 0;
  }
  if (!fits) {
    throw InputError("cannot pad {} by {} before and {} after", to_string(x.shape()), before,
                     after);
  }
  Tensor result = empty_like(x, shape, x.dtype());
  const Tensor filler = cast(reshape(value, {}), x.dtype());
  // Each axis fills its two borders, and leaves the rest to the axes after it.
  Tensor interior = result;
  Tensor kept = x;
  for (const int64_t axis : memory_order(result)) {
    const int64_t start = std::clamp<int64_t>(before[axis], 0, shape[axis]);
    const int64_t end = std::clamp<int64_t>(before[axis] + x.shape()[axis], 0, shape[axis]);
    assign(slice(interior, axis, 0, start), filler);
    assign(slice(interior, axis, end, shape[axis] - end), filler);
    interior = slice(interior, axis, start, end - start);
    kept = slice(kept, axis, start - before[axis], end - start);
  }
  assign(interior, kept);
  return result;
}

}  // namespace wring
