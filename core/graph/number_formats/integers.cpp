// Formats in which code c stands for (c - zero point) * scale.
#include <bit>
#include <utility>

#include "core/graph/number_format.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

class LinearCoding : public Coding {
 public:
  Tensor encode(const NumberFormat& format, Tensor values, Grids grids) const final {
    return apply(MapOp::kQuantize, format, std::move(values), std::move(grids));
  }
  Tensor decode(const NumberFormat& format, Tensor codes, Grids grids) const final {
    return apply(MapOp::kDequantize, format, std::move(codes), std::move(grids));
  }
  Tensor round(const NumberFormat& format, Tensor values, Grids grids) const final {
    return apply(MapOp::kFakeQuantize, format, std::move(values), std::move(grids));
  }

 protected:
  // The nearest positive scales that the format can store.
  static Tensor storable(const NumberFormat& format, Tensor scale) {
    constexpr float kSmallestHalf = 0x1p-24F;
    const bool is_half = format.scale_type == DType::kFloat16;
    scale = map(MapOp::kMax, std::move(scale),
                Tensor::scalar(is_half ? kSmallestHalf : format.smallest_scale));
    return cast(cast(std::move(scale), format.scale_type), DType::kFloat32);
  }

  static Grids with_zero_at(double code, const Tensor& scale) {
    return {scale, full(scale.shape(), code, DType::kFloat32, scale.device())};
  }

 private:
  static Tensor apply(MapOp op, const NumberFormat& format, Tensor x, Grids grids) {
    return map(op, std::move(x), std::move(grids.scale), std::move(grids.zero_point),
               bounds_of(format.codes));
  }
};

class IntegerCoding final : public LinearCoding {
 public:
  // A clipped range shrinks about its middle.
  Grids span(const NumberFormat& format, const Tensor& low, const Tensor& high,
             int clipping) const override {
    const double deepest = format.block > 0 ? kDeepestClipOfBlock : kDeepestClipOfChannel;
    const double share = clipping == 0 ? 1 : 1 - deepest * (clipping - 1) / kClippedRanges;
    const auto [lowest, highest, seed] = bounds_of(format.codes);
    const double steps = highest - lowest;
    if (format.symmetry != Symmetry::kAsymmetric) {
      const double zero = lowest + (steps + 1) / 2;
      Tensor whole = map(MapOp::kMax, low * (1 / (lowest - zero)), high * (1 / (highest - zero)));
      return with_zero_at(zero, storable(format, std::move(whole) * share));
    }
    const Tensor scale = storable(format, (high * (1 / steps) - low * (1 / steps)) * share);
    Tensor zero = (low + high) * -0.5 / scale + (lowest + highest) / 2;
    return {scale, map(MapOp::kClamp, map(MapOp::kRound, std::move(zero)), {lowest, highest})};
  }

  int clippings() const override { return 1 + kClippedRanges; }

  DType packed_type(const NumberFormat& format) const override {
    for (const DType type : {DType::kInt4, DType::kUInt4}) {
      if (format.codes == range_of(type)) return type;
    }
    if (format.bits > 8) return format.codes.lowest < 0 ? DType::kInt16 : DType::kUInt16;
    return format.codes.lowest < 0 ? DType::kInt8 : DType::kUInt8;
  }

 private:
  static constexpr int kClippedRanges = 16;
  // A block of a few values never gains by clipping far.
  static constexpr double kDeepestClipOfBlock = 0.3;
  static constexpr double kDeepestClipOfChannel = 0.7;
};

class BalancedCoding final : public LinearCoding {
 public:
  Grids span(const NumberFormat& format, const Tensor& /*low*/, const Tensor& high,
             int clipping) const override {
    const auto number = [](int64_t value) { return Tensor::scalar(static_cast<float>(value)); };
    const Tensor whole = storable(format, high / number(format.codes.highest));
    if (clipping == 0) return with_zero_at(0, whole);
    const int percent = 100 - kPercentInStep * (clipping - 1);
    return with_zero_at(0, storable(format, whole * number(percent) / number(100)));
  }

  int clippings() const override { return 1 + (100 - kLeastPercent) / kPercentInStep; }

  DType packed_type(const NumberFormat& format) const override {
    if (is_paired(format)) return DType::kUInt8;
    return format.bits <= 8 ? DType::kInt8 : DType::kInt16;
  }

  Shape packed_shape(const NumberFormat& format, Shape shape) const override {
    if (is_paired(format)) shape.back() = (shape.back() + 1) / 2;
    return shape;
  }

  Tensor pack(const NumberFormat& format, Tensor codes) const override {
    if (!is_paired(format)) return Coding::pack(format, std::move(codes));
    const int64_t half = (codes.dim(-1) + 1) / 2;
    if (codes.dim(-1) % 2 != 0) {
      Shape after(codes.rank(), 0);
      after.back() = 1;
      codes = pad(codes, Shape(codes.rank(), 0), after, Tensor::scalar(0.0F));
    }
    const Tensor high = map(MapOp::kAffine, slice(codes, -1, half, half), {16, 17 * kPackedZero});
    return Coding::pack(format, high + slice(codes, -1, 0, half));
  }

  Tensor unpack(const NumberFormat& format, Tensor packed, const Shape& shape) const override {
    Tensor numbers = Coding::unpack(format, std::move(packed), shape);
    if (!is_paired(format)) return numbers;
    const Tensor high = map(MapOp::kFloor, numbers * (1.0 / 16));
    return slice(concatenate({numbers - high * 16, high}, -1), -1, 0, shape.back()) + -kPackedZero;
  }

 private:
  static constexpr int kPercentInStep = 2;
  static constexpr int kLeastPercent = 30;

  static bool is_paired(const NumberFormat& format) { return format.bits == 4; }
};

}  // namespace

NumberFormat integer_format(DType type, int bits, Symmetry symmetry) {
  static const auto kCoding = std::make_shared<const IntegerCoding>();
  const int64_t count = int64_t{1} << bits;
  const int64_t lowest = range_of(type).lowest < 0 ? -count / 2 : 0;
  return {
      .coding = kCoding, .bits = bits, .codes = {lowest, lowest + count - 1}, .symmetry = symmetry};
}

NumberFormat balanced_format(int64_t limit) {
  static const auto kCoding = std::make_shared<const BalancedCoding>();
  return {.coding = kCoding,
          .bits = 1 + static_cast<int>(std::bit_width(static_cast<uint64_t>(limit))),
          .codes = {-limit, limit}};
}

}  // namespace wring
