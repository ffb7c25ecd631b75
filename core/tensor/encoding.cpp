#include "core/tensor/encoding.h"

#include "core/tensor/layout.h"

namespace wring {
namespace {

// The run of elements that holds all of a view's, counted from the one at index zero.
struct Extent {
  int64_t first = 0;
  int64_t count = 1;
};

Extent extent_of(const Shape& shape, const Shape& strides) {
  if (element_count(shape) == 0) return {0, 0};
  Extent extent;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t reach = (shape[axis] - 1) * strides[axis];
    extent.first += std::min<int64_t>(reach, 0);
    extent.count += std::abs(reach);
  }
  return extent;
}

auto bytes_of(const Tensor& run) {
  return cereal::binary_data(static_cast<char*>(run.address()), run.byte_count());
}

}  // namespace

void save(Encoder& encoder, const Tensor& tensor) {
  encoder(tensor.defined());
  if (!tensor.defined()) return;
  const auto [first, count] = extent_of(tensor.shape(), tensor.strides());
  const Tensor run =
      to_device({tensor.storage(), tensor.dtype(), {count}, {1}, tensor.offset() + first}, host());
  encoder(tensor.dtype(), tensor.shape(), tensor.strides(), bytes_of(run));
}

void load(Decoder& decoder, Tensor& tensor) {
  tensor = {};
  bool is_defined = false;
  decoder(is_defined);
  if (!is_defined) return;
  DType dtype{};
  Shape shape;
  Shape strides;
  decoder(dtype, shape, strides);
  const auto [first, count] = extent_of(shape, strides);
  const Tensor run = Tensor::empty({count}, dtype);
  decoder(bytes_of(run));
  tensor = {run.storage(), dtype, std::move(shape), std::move(strides), -first};
}

}  // namespace wring
