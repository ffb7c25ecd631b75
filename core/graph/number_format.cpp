#include "core/graph/number_format.h"

#include <limits>
#include <utility>

#include "core/base/arithmetic.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The least and greatest value of each block, and of zero.
std::pair<Tensor, Tensor> block_extremes(const NumberFormat& format, const Tensor& values,
                                         const std::vector<int64_t>& axes) {
  const auto greatest = [&](ReduceOp op) {
    return map(MapOp::kClamp, reduce(op, values, axes), {0, format.threshold});
  };
  if (format.codes.lowest == -format.codes.highest) {  // then one reading of the values is enough
    const Tensor magnitude = greatest(ReduceOp::kAbsMax);
    return {map(MapOp::kNeg, magnitude), magnitude};
  }
  return {map(MapOp::kClamp, reduce(ReduceOp::kMin, values, axes), {-format.threshold, 0}),
          greatest(ReduceOp::kMax)};
}

}  // namespace

Tensor Coding::round(const NumberFormat& format, Tensor values, Grids grids) const {
  Tensor codes = encode(format, std::move(values), grids);
  return decode(format, std::move(codes), std::move(grids));
}

Shape Coding::packed_shape(const NumberFormat& /*format*/, Shape shape) const { return shape; }

Tensor Coding::pack(const NumberFormat& format, Tensor codes) const {
  return cast(std::move(codes), packed_type(format));
}

Tensor Coding::unpack(const NumberFormat& /*format*/, Tensor packed, const Shape& /*shape*/) const {
  return cast(std::move(packed), DType::kFloat32);
}

Grids NumberFormat::fit(const Tensor& values, const std::vector<int64_t>& axes,
                        const Tensor& importance) const {
  if (!has_scales) return {};
  const auto [low, high] = block_extremes(*this, values, axes);
  Grids best = coding->span(*this, low, high, 0);
  if (!clips) return best;

  Tensor least = Tensor::scalar(std::numeric_limits<float>::infinity());
  for (int clipping = 1; clipping <= coding->clippings(); ++clipping) {
    const Grids grids = coding->span(*this, low, high, clipping);
    Tensor errors = map(MapOp::kSquare, round(values, grids) - values);
    if (importance.defined()) errors = std::move(errors) * importance;
    const Tensor error = reduce(ReduceOp::kSum, errors, axes);
    const Tensor is_better = map(MapOp::kLess, error, least);
    least = map(MapOp::kMin, error, std::move(least));
    best = {map(MapOp::kSelect, is_better, grids.scale, best.scale),
            map(MapOp::kSelect, is_better, grids.zero_point, best.zero_point)};
  }
  return best;
}

Tensor NumberFormat::encode(Tensor values, Grids grids) const {
  return coding->encode(*this, std::move(values), std::move(grids));
}

Tensor NumberFormat::decode(Tensor coded, Grids grids) const {
  return coding->decode(*this, std::move(coded), std::move(grids));
}

Tensor NumberFormat::round(Tensor values, Grids grids) const {
  return coding->round(*this, std::move(values), std::move(grids));
}

Tensor NumberFormat::unpack(Tensor packed, const Shape& shape) const {
  return coding->unpack(*this, std::move(packed), shape);
}

int64_t NumberFormat::stored_bytes(const Shape& shape) const {
  const auto bytes_of = [](int64_t count, DType type) {
    return is_four_bits(type) ? divide_up(count, 2) : count * static_cast<int64_t>(size_of(type));
  };
  int64_t grids = is_per_tensor() ? 1 : shape.front();
  if (block > 0) grids *= divide_up(element_count({shape.begin() + 1, shape.end()}), block);
  return bytes_of(element_count(packed_shape(shape)), packed_type()) +
         bytes_of(has_scales ? grids : 0, scale_type) +
         bytes_of(symmetry == Symmetry::kAsymmetric ? grids : 0, packed_type()) +
         bytes_of(std::ssize(codebook), DType::kFloat32);
}

}  // namespace wring
