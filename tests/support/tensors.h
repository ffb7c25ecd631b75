#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage.h"
#include "tests/support/devices.h"

namespace wring::test {

// Every index of a shape, in row-major order.
inline std::vector<Shape> all_indices(const Shape& shape) {
  std::vector<Shape> indices(element_count(shape), Shape(shape.size()));
  for (int64_t position = 0; position < std::ssize(indices); ++position) {
    int64_t rest = position;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) {
      indices[position][axis] = rest % shape[axis];
    }
  }
  return indices;
}

// The row-major position of `index` in `shape`, which broadcasts to it.
inline int64_t position_of(const Shape& index, const Shape& shape) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = position * shape[axis] + index[index.size() - shape.size() + axis] % shape[axis];
  }
  return position;
}

// The elements in row-major order, read straight from the storage, with no help from the kernels.
template <typename T>
std::vector<T> elements(const Tensor& x) {
  EXPECT_EQ(size_of(x.dtype()), sizeof(T));
  std::vector<T> memory(x.storage()->bytes() / sizeof(T));
  if (x.size() > 0) x.device().transfer(memory.data(), x.storage()->data(), x.storage()->bytes());
  std::vector<T> values;
  for (const Shape& index : all_indices(x.shape())) {
    values.push_back(
        memory.at(std::inner_product(index.begin(), index.end(), x.strides().begin(), x.offset())));
  }
  return values;
}

// Seeded shapes, layouts and values for property tests.
class RandomTensors {
 public:
  RandomTensors(uint64_t seed, Device& device) : engine_(seed), device_(device) {}

  int64_t between(int64_t lowest, int64_t highest) {
    return lowest + static_cast<int64_t>(engine_() % static_cast<uint64_t>(highest - lowest + 1));
  }
  bool one_in(int64_t count) { return between(1, count) == 1; }

  // Mostly small, but now and then with an axis longer than a vector or a tile.
  Shape shape(int64_t least_rank = 0) {
    Shape sizes(between(least_rank, 4));
    for (int64_t& size : sizes) size = between(1, 4);
    if (!sizes.empty() && one_in(3)) sizes[between(0, std::ssize(sizes) - 1)] = between(5, 150);
    return sizes;
  }

  Shape broadcastable_to(Shape sizes) {
    if (one_in(3)) sizes.erase(sizes.begin(), sizes.begin() + between(0, std::ssize(sizes)));
    for (int64_t& size : sizes) size = one_in(4) ? 1 : size;
    return sizes;
  }

  std::vector<int64_t> order(int64_t rank) {
    std::vector<int64_t> axes(rank);
    std::iota(axes.begin(), axes.end(), 0);
    std::shuffle(axes.begin(), axes.end(), engine_);
    return axes;
  }

  // Whole numbers, so that sums are exact, in a layout that may be permuted, stepped, reversed,
  // padded or broadcast.
  template <typename T>
  Tensor view(const Shape& sizes, int64_t lowest = -50, int64_t highest = 50) {
    const bool dense = one_in(2);
    Shape strides(sizes.size());
    int64_t offset = dense ? 0 : between(0, 3);
    int64_t extent = 1;
    for (const int64_t axis : order(std::ssize(sizes))) {
      strides[axis] = extent * (dense || one_in(2) ? 1 : between(-2, 2));
      const int64_t span = strides[axis] * std::max<int64_t>(sizes[axis] - 1, 0);
      offset -= std::min<int64_t>(span, 0);
      extent += std::abs(span) + (dense ? 0 : between(0, 1));
    }
    std::vector<T> memory(extent + 3);
    for (T& value : memory) value = static_cast<T>(between(lowest, highest));
    return {to_device(Tensor::of(memory), device_).storage(), dtype_of<T>(), sizes, strides,
            offset};
  }

 private:
  std::mt19937_64 engine_;
  Device& device_;
};

}  // namespace wring::test
