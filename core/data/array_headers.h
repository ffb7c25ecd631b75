#pragma once

#include <string>
#include <string_view>

#include "core/data/array.h"

// The headers of NumPy's .npy format and of MNIST's IDX format.
namespace wring {

struct ArrayHeader {
  ArrayFormat format;
  size_t size = 0;  // in bytes; the data follow
};

// NumPy itself reads none over 10,000 bytes.
constexpr size_t kMaxHeaderBytes = 16384;

bool is_npy(std::string_view bytes);
bool is_idx(std::string_view bytes);

// `bytes` is the start of a file. These throw InputError, naming `origin`, for a header that is
// truncated, damaged, or not of an array of numbers.
ArrayHeader parse_npy_header(std::string_view bytes, const std::string& origin);
ArrayHeader parse_idx_header(std::string_view bytes, const std::string& origin);

// The nearest type that NumPy has, which holds every value of `dtype`.
DType numpy_type(DType dtype);

// The header of a row-major array of one of NumPy's types.
std::string make_npy_header(DType dtype, const Shape& shape);

}  // namespace wring
