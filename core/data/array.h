#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "core/data/file_bytes.h"
#include "core/tensor/tensor.h"

namespace wring {

// Positions along axis 0, in any order and with any repeats.
using SampleIndices = std::span<const int64_t>;

// How an array lies in its file.
struct ArrayFormat {
  DType dtype = DType::kFloat32;
  Shape shape;
  bool big_endian = false;
  bool fortran_order = false;
};

// Throws InputError, naming `origin`, unless such an array takes exactly `bytes`.
void check_data_size(const ArrayFormat& format, uint64_t bytes, const std::string& origin);

// An array in a mapped file. Threads may share it.
class Array {
 public:
  // `origin` names the array in messages: "eval.npz: labels". Checks the size of `data`.
  Array(std::string origin, ArrayFormat format, FileBytes data);

  const std::string& origin() const { return origin_; }
  DType dtype() const { return format_.dtype; }
  const Shape& shape() const { return format_.shape; }

  // Row-major host tensors, which view the file where they can.
  Tensor whole() const;
  Tensor rows(SampleIndices samples) const;

 private:
  Tensor gather(SampleIndices samples, int64_t row_count, Shape shape) const;

  std::string origin_;
  ArrayFormat format_;
  FileBytes data_;
};

// `values` as `dtype`. If that is an integer type or bool, a value that it cannot hold exactly is
// an InputError that names `origin` and the model's `input`.
Tensor convert_for_input(const Tensor& values, DType dtype, const std::string& origin,
                         const std::string& input);

}  // namespace wring
