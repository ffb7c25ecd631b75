#include "core/tensor/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/tensor/allowance.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage.h"

namespace wring {
namespace {

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

size_t checked_bytes(const Shape& shape, DType dtype) {
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    throw InputError("a tensor cannot have a negative size, got {}", to_string(shape));
  }
  return static_cast<size_t>(element_count(shape)) * size_of(dtype);
}

// Operators read small constants, such as bounds and scales, on every run. A frozen one is fetched
// from its device once, since each fetch waits for all the work before it.
Tensor readable_at_once(const Tensor& x) {
  constexpr size_t kLargestMirrored = 4096;
  if (&x.device() == &host()) return x;
  Storage& storage = *x.storage();
  if (!storage.frozen() || storage.bytes() > kLargestMirrored) return x;
  auto mirror = std::static_pointer_cast<Storage>(storage.derived("host copy", [&] {
    auto copy = std::make_shared<Storage>(host(), storage.bytes());
    x.device().transfer(copy->data(), storage.data(), storage.bytes());
    return copy;
  }));
  return {std::move(mirror), x.dtype(), x.shape(), x.strides(), x.offset()};
}

}  // namespace

Storage::Storage(Device& device, size_t bytes)
    : device_(&device), data_(device.allocate(MemoryAllowance::charge(bytes))), bytes_(bytes) {}

Storage::Storage(std::shared_ptr<const void> owner, const void* data, size_t bytes)
    : device_(&host()),
      data_(const_cast<void*>(data)),
      bytes_(bytes),
      owner_(std::move(owner)),
      borrowed_(true),
      frozen_(true) {}

Storage::~Storage() {
  if (borrowed_) return;
  device_->release(data_, bytes_);
  MemoryAllowance::refund(bytes_);
}

std::shared_ptr<void> Storage::derived(const std::string& key,
                                       const std::function<std::shared_ptr<void>()>& make) {
  if (!frozen_) return make();
  const std::scoped_lock lock(derived_mutex_);
  std::shared_ptr<void>& entry = derived_[key];
  if (!entry) entry = make();
  return entry;
}

int64_t element_count(const Shape& shape) {
  // Leaves room to count bytes, and to form strides across an empty axis.
  constexpr int64_t kMostElements = int64_t{1} << 59;
  int64_t count = 1;
  bool is_empty = false;
  for (const int64_t size : shape) {
    if (size == 0) {
      is_empty = true;
    } else if (__builtin_mul_overflow(count, size, &count) || count > kMostElements) {
      throw InputError("a tensor of shape {} has too many elements", to_string(shape));
    }
  }
  return is_empty ? 0 : count;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) {
    if (!text.empty()) text += ", ";
    text += size < 0 ? "?" : std::to_string(size);
  }
  return "[" + text + "]";
}

Tensor::Tensor(std::shared_ptr<Storage> storage, DType dtype, Shape shape, Shape strides,
               int64_t offset)
    : storage_(std::move(storage)),
      dtype_(dtype),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      offset_(offset) {}

Tensor Tensor::empty(Shape shape, DType dtype, Device& device) {
  auto storage = std::make_shared<Storage>(device, checked_bytes(shape, dtype));
  Shape strides = row_major_strides(shape);
  return {std::move(storage), dtype, std::move(shape), std::move(strides), 0};
}

Tensor Tensor::borrow(std::shared_ptr<const void> owner, const void* data, Shape shape,
                      DType dtype) {
  if (reinterpret_cast<uintptr_t>(data) % size_of(dtype) != 0) {
    Tensor aligned = copy_of(data, std::move(shape), dtype);
    aligned.freeze();
    return aligned;
  }
  auto storage = std::make_shared<Storage>(std::move(owner), data, checked_bytes(shape, dtype));
  Shape strides = row_major_strides(shape);
  return {std::move(storage), dtype, std::move(shape), std::move(strides), 0};
}

Tensor Tensor::copy_of(const void* data, Shape shape, DType dtype) {
  Tensor result = empty(std::move(shape), dtype);
  if (result.size() > 0) std::memcpy(result.address(), data, result.storage_->bytes());
  return result;
}

int64_t Tensor::dim(int64_t axis) const { return shape_[normalize_axis(axis, rank())]; }

int64_t Tensor::byte_count() const { return size() * static_cast<int64_t>(size_of(dtype_)); }

bool Tensor::is_row_major() const {
  if (size() == 0) return true;
  int64_t expected = 1;
  for (size_t axis = shape_.size(); axis-- > 0;) {
    if (shape_[axis] != 1 && strides_[axis] != expected) return false;
    expected *= shape_[axis];
  }
  return true;
}

Device& Tensor::device() const {
  if (!defined()) throw InputError("a required tensor is absent");
  return storage_->device();
}

void* Tensor::address() const {
  if (!defined()) throw InputError("a required tensor is absent");
  return static_cast<std::byte*>(storage_->data()) +
         offset_ * static_cast<int64_t>(size_of(dtype_));
}

void Tensor::freeze() const {
  if (defined()) storage_->freeze();
}

void Tensor::check_count(const Shape& shape, size_t count) {
  if (element_count(shape) != static_cast<int64_t>(count)) {
    throw InputError("expected {}, got shape {}", count_of(static_cast<int64_t>(count), "element"),
                     to_string(shape));
  }
}

void* Tensor::host_address(DType expected) const {
  if (&device() != &host() || dtype_ != expected || !is_row_major()) {
    throw Error("expected a row-major {} tensor on the host, got a {} {} tensor on {}",
                name_of(expected), is_row_major() ? "row-major" : "strided", name_of(dtype_),
                device().name());
  }
  return address();
}

void Tensor::copy_to_host(void* destination, DType dtype) const {
  if (size() == 0) return;
  const Tensor packed = row_major(cast(readable_at_once(detach(*this)), dtype));
  packed.device().transfer(destination, packed.address(), packed.byte_count());
}

}  // namespace wring
