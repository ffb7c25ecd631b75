#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/dtype.h"

namespace wring {

class Device;
class Storage;
struct GradientNode;

// The CPU device, whose memory the host can address. Threads may share it.
Device& host();

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);  // "[8, 3, 224, 224]"; a negative size prints as "?"

// A strided view of reference-counted storage on one device. Copies are cheap and share the
// storage. A tensor is a value: write to it only while nothing else refers to its storage. Threads
// may read one tensor at once.
//
// Shapes are logical (NCHW for images); channels-last exists only in the strides.
class Tensor {
 public:
  // An undefined tensor, which stands for an absent optional value.
  Tensor() = default;
  Tensor(std::shared_ptr<Storage> storage, DType dtype, Shape shape, Shape strides, int64_t offset);

  // Uninitialized and row-major.
  static Tensor empty(Shape shape, DType dtype, Device& device = host());

  // Read-only, row-major host memory that stays valid while `owner` lives, such as a mapped file.
  // Copies only if `data` is not aligned for `dtype`.
  static Tensor borrow(std::shared_ptr<const void> owner, const void* data, Shape shape,
                       DType dtype);

  // Host tensors that hold a copy of row-major values.
  static Tensor copy_of(const void* data, Shape shape, DType dtype);
  template <typename T>
  static Tensor of(Shape shape, const std::vector<T>& values) {
    check_count(shape, values.size());
    return copy_of(values.data(), std::move(shape), dtype_of<T>());
  }
  template <typename T>
  static Tensor of(const std::vector<T>& values) {
    return of({std::ssize(values)}, values);
  }
  template <typename T>
  static Tensor scalar(T value) {
    return copy_of(&value, {}, dtype_of<T>());
  }

  bool defined() const { return storage_ != nullptr; }
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }  // in elements; may be zero or negative
  int64_t offset() const { return offset_; }         // in elements
  int64_t rank() const { return std::ssize(shape_); }
  int64_t dim(int64_t axis) const;  // a negative axis counts from the end
  int64_t size() const { return element_count(shape_); }
  int64_t byte_count() const;  // of its elements, were they packed in row-major order
  bool is_row_major() const;
  Device& device() const;
  const std::shared_ptr<Storage>& storage() const { return storage_; }

  // The way back from a tracked tensor, or null; see autodiff.h.
  const std::shared_ptr<GradientNode>& gradient_node() const { return gradient_node_; }
  std::shared_ptr<GradientNode>& gradient_node() { return gradient_node_; }

  // The address of the element at index zero, in the device's memory.
  void* address() const;

  // Promises that the storage will never change, so that devices may keep packed copies of it.
  void freeze() const;

  // The elements in place. Requires a row-major host tensor of type T.
  template <typename T>
  std::span<const T> values() const {
    return {static_cast<const T*>(host_address(dtype_of<T>())), static_cast<size_t>(size())};
  }
  template <typename T>
  std::span<T> mutable_values() {
    return {static_cast<T*>(host_address(dtype_of<T>())), static_cast<size_t>(size())};
  }

  // The elements in row-major order, converted to T, from any device, type and strides.
  template <typename T>
  std::vector<T> to_vector() const {
    std::vector<T> result(static_cast<size_t>(size()));
    copy_to_host(result.data(), dtype_of<T>());
    return result;
  }

  // The only element, converted to T. Throws InputError unless there is exactly one.
  template <typename T>
  T item() const {
    check_count(shape_, 1);
    T result{};
    copy_to_host(&result, dtype_of<T>());
    return result;
  }

 private:
  static void check_count(const Shape& shape, size_t count);
  void* host_address(DType expected) const;
  void copy_to_host(void* destination, DType dtype) const;

  std::shared_ptr<Storage> storage_;
  DType dtype_ = DType::kFloat32;
  Shape shape_;
  Shape strides_;
  int64_t offset_ = 0;
  std::shared_ptr<GradientNode> gradient_node_;
};

using Tensors = std::vector<Tensor>;
using NamedTensors = std::map<std::string, Tensor>;

}  // namespace wring
