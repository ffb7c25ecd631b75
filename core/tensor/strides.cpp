#include "core/tensor/strides.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/tensor/storage.h"

namespace wring {

std::vector<int64_t> memory_order(const Tensor& x) {
  std::vector<int64_t> order(x.shape().size());
  std::iota(order.begin(), order.end(), 0);
  const auto step = [&](int64_t axis) {
    return x.shape()[axis] > 1 ? std::abs(x.strides()[axis]) : 0;
  };
  for (size_t outer = 0; outer < order.size(); ++outer) {
    if (step(order[outer]) == 0) continue;
    for (size_t inner = outer + 1; inner < order.size(); ++inner) {
      if (step(order[inner]) > step(order[outer])) std::swap(order[outer], order[inner]);
    }
  }
  return order;
}

std::vector<int64_t> inverse_order(const std::vector<int64_t>& order) {
  std::vector<int64_t> inverse(order.size());
  for (int64_t position = 0; position < std::ssize(order); ++position) {
    inverse[order[position]] = position;
  }
  return inverse;
}

bool is_dense(const Tensor& x) {
  if (x.is_row_major()) return true;
  int64_t expected = x.size();
  for (const int64_t axis : memory_order(x)) {
    expected /= x.shape()[axis];
    if (x.shape()[axis] != 1 && x.strides()[axis] != expected) return false;
  }
  return true;
}

bool is_reusable(const Tensor& x) {
  return x.storage().use_count() == 1 && !x.storage()->frozen() && is_dense(x);
}

void merge_axes(Tensors& views) {
  struct Group {
    int64_t size;
    int64_t innermost_axis;
  };
  std::vector<Group> groups;
  for (const int64_t axis : memory_order(views.front())) {
    const int64_t size = views.front().shape()[axis];
    if (size == 1) continue;
    const auto continues_group = [&](const Tensor& view) {
      return view.strides()[groups.back().innermost_axis] == view.strides()[axis] * size;
    };
    if (!groups.empty() && std::ranges::all_of(views, continues_group)) {
      groups.back() = {groups.back().size * size, axis};
    } else {
      groups.push_back({size, axis});
    }
  }
  for (Tensor& view : views) {
    Shape shape(std::max<size_t>(groups.size(), 1), 1);
    Shape strides(shape.size(), 1);
    for (size_t axis = 0; axis < groups.size(); ++axis) {
      shape[axis] = groups[axis].size;
      strides[axis] = view.strides()[groups[axis].innermost_axis];
    }
    view =
        Tensor(view.storage(), view.dtype(), std::move(shape), std::move(strides), view.offset());
  }
}

Device& common_device(const Tensors& tensors) {
  for (const Tensor& tensor : tensors) {
    if (&tensor.device() != &host()) return tensor.device();
  }
  return host();
}

}  // namespace wring
