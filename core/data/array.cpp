#include "core/data/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <optional>

#include "core/base/error.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

static_assert(std::endian::native == std::endian::little);

bool is_consecutive(SampleIndices samples) {
  const auto is_gap = [](int64_t sample, int64_t next) { return next != sample + 1; };
  return std::ranges::adjacent_find(samples, is_gap) == samples.end();
}

void swap_bytes(const Tensor& tensor) {
  const size_t width = size_of(tensor.dtype());
  char* element = static_cast<char*>(tensor.address());
  for (int64_t left = tensor.size(); left > 0; --left, element += width) {
    std::reverse(element, element + width);
  }
}

Tensor reverse_axes(const Tensor& tensor) {
  std::vector<int64_t> order(tensor.rank());
  std::iota(order.rbegin(), order.rend(), 0);
  return permute(tensor, order);
}

// Values of uint64 from 2^63 up are never needed, and count as out of range.
IntegerRange exact_range(DType dtype) {
  constexpr int64_t kHighest = std::numeric_limits<int64_t>::max();
  if (dtype == DType::kBool) return {0, 1};
  if (dtype == DType::kInt64) return {-kHighest - 1, kHighest};
  if (dtype == DType::kUInt64) return {0, kHighest};
  return range_of(dtype);
}

std::optional<std::string> first_misfit(const Tensor& values, IntegerRange range) {
  if (values.dtype() == DType::kInt64) {
    for (const int64_t value : values.to_vector<int64_t>()) {
      if (value < range.lowest || value > range.highest) return std::to_string(value);
    }
    return std::nullopt;
  }
  const double end = static_cast<double>(range.highest) + 1;
  for (const double value : values.to_vector<double>()) {
    if (value != std::floor(value) || value < static_cast<double>(range.lowest) || value >= end) {
      return fmt::format("{:.7g}", value);
    }
  }
  return std::nullopt;
}

}  // namespace

void check_data_size(const ArrayFormat& format, uint64_t bytes, const std::string& origin) {
  int64_t needed = size_of(format.dtype);
  for (const int64_t size : format.shape) {
    // Counting an empty axis as one keeps every partial product of the shape in range.
    if (__builtin_mul_overflow(needed, std::max<int64_t>(size, 1), &needed)) {
      throw InputError("{}: the shape {} is impossibly large; save the file again", origin,
                       to_string(format.shape));
    }
  }
  if (element_count(format.shape) == 0) needed = 0;
  if (std::cmp_equal(bytes, needed)) return;
  throw InputError("{}: a {} array of shape {} takes {} bytes, but there are {}; {}", origin,
                   name_of(format.dtype), to_string(format.shape), needed, bytes,
                   std::cmp_less(bytes, needed) ? "the file is truncated, so copy or save it again"
                                                : "save one array to a file");
}

Array::Array(std::string origin, ArrayFormat format, FileBytes data)
    : origin_(std::move(origin)), format_(std::move(format)), data_(std::move(data)) {
  check_data_size(format_, data_.view.size(), origin_);
}

Tensor Array::whole() const {
  if (element_count(shape()) == 0) return Tensor::empty(shape(), dtype());
  constexpr int64_t kOnlyRow[] = {0};
  return gather(kOnlyRow, 1, shape());
}

Tensor Array::rows(SampleIndices samples) const {
  Shape result = shape();
  result.at(0) = std::ssize(samples);
  if (element_count(result) == 0) return Tensor::empty(result, dtype());
  return gather(samples, shape()[0], std::move(result));
}

// Sees the data as `row_count` rows, and returns those of `samples` as a tensor of `shape`.
Tensor Array::gather(SampleIndices samples, int64_t row_count, Shape shape) const {
  const char* source = data_.view.data();
  const size_t row_bytes = data_.view.size() / row_count;
  if (!format_.big_endian && !format_.fortran_order && is_consecutive(samples)) {
    return Tensor::borrow(data_.owner, source + samples[0] * row_bytes, std::move(shape), dtype());
  }

  // In Fortran order axis 0 is innermost, so a row lies in pieces of one element.
  const size_t piece = format_.fortran_order && row_count > 1 ? size_of(dtype()) : row_bytes;
  if (format_.fortran_order) std::ranges::reverse(shape);
  const Tensor result = Tensor::empty(std::move(shape), dtype());
  char* destination = static_cast<char*>(result.address());
  for (size_t done = 0; done < row_bytes; done += piece, source += piece * row_count) {
    for (const int64_t sample : samples) {
      std::memcpy(destination, source + sample * piece, piece);
      destination += piece;
    }
  }
  if (format_.big_endian) swap_bytes(result);
  return format_.fortran_order ? row_major(reverse_axes(result)) : result;
}

Tensor convert_for_input(const Tensor& values, DType dtype, const std::string& origin,
                         const std::string& input) {
  if (values.dtype() != dtype && !is_floating(dtype)) {
    const IntegerRange range = exact_range(dtype);
    if (const auto misfit = first_misfit(values, range)) {
      throw InputError(
          "{}: the value {} does not fit the model's {} input '{}'; give it whole numbers from {} "
          "to {}",
          origin, *misfit, name_of(dtype), input, range.lowest, range.highest);
    }
  }
  return cast(values, dtype);
}

}  // namespace wring
