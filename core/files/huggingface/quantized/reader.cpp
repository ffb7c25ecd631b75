#include "core/files/huggingface/quantized/reader.h"

#include <algorithm>
#include <cmath>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/graph/packed/bit_rows.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::huggingface {
namespace {

[[noreturn]] void refuse_part(const std::string& part, const std::string& problem) {
  throw InputError("its `{}` {}; check that config.json belongs to the weights", part, problem);
}

const StoredTensor& require_part(const TakePart& take, std::string_view name) {
  const std::string part(name);
  const StoredTensor* stored = take(part);
  if (stored == nullptr) refuse_part(part, "is missing");
  return *stored;
}

Tensor shaped(const Tensor& values, const Shape& shape, const std::string& part) {
  if (values.size() == element_count(shape)) return reshape(values, shape);
  refuse_part(part, fmt::format("is {}, not {}", to_string(values.shape()), to_string(shape)));
}

float read_positive(const TakePart& take, const std::string& part) {
  const auto value = shaped(floats_of(require_part(take, part)), {}, part).item<float>();
  if (!std::isnormal(value) || value < 0) refuse_part(part, "is not a positive number");
  return value;
}

// Uint8 of that shape. Integers count from the least, and small floats are their bits.
Tensor read_codes(const Tensor& stored, const WeightScheme& scheme, const Shape& shape,
                  const std::string& part) {
  const DType dtype = stored.dtype();
  if (dtype == DType::kInt8 && !scheme.is_float) {
    const double half = 1 << (scheme.bits - 1);
    const Tensor values = cast(shaped(stored, shape, part), DType::kFloat32);
    return cast(map(MapOp::kClamp, values + half, {0, 2 * half - 1}), DType::kUInt8);
  }
  const DType of_floats = scheme.bits == 8 ? DType::kFloat8 : DType::kUInt8;
  if (dtype != (scheme.is_float ? of_floats : DType::kInt32)) {
    throw InputError("its `{}` holds {}, and no codes; save the model with `save_compressed=True`",
                     part, name_of(dtype));
  }
  const int64_t words = divide_up(shape[1] * scheme.bits, 8 * static_cast<int64_t>(size_of(dtype)));
  return unpack_bit_rows(reinterpret_rows(shaped(stored, {shape[0], words}, part), DType::kUInt8),
                         scheme.bits, shape[1]);
}

class QuantizedModule {
 public:
  QuantizedModule(const WeightScheme& scheme, const Shape& shape, const TakePart& take)
      : scheme_(scheme),
        shape_(shape),
        grid_{divide_up(shape[0], scheme.span.rows), divide_up(shape[1], scheme.span.columns)} {
    const StoredTensor* packed = take("weight_packed");
    const char* part = packed != nullptr ? "weight_packed" : "weight";
    codes_ = read_codes(view_of(require_part(take, part)), scheme, shape, part);
    take("weight_shape");

    const StoredTensor& scales = require_part(take, "weight_scale");
    if (scales.type == "U8") {
      const Tensor exponents = cast(view_of(scales), DType::kFloat64) + -127;
      scales_ = map(MapOp::kPow, Tensor::scalar(2.0), exponents);
    } else {
      scales_ = floats_of(scales);
    }
    scales_ = cast(shaped(scales_, grid_, "weight_scale"), DType::kFloat32);
    if (scheme.has_global_scale) factor_ = 1 / read_positive(take, "weight_global_scale");

    take("weight_zero_point");  // which some tools save in any case
    if (scheme.has_zero_points) zero_points_ = read_zero_points(take);
    if (const StoredTensor* groups = take("weight_g_idx")) {
      const Tensor given =
          cast(shaped(view_of(*groups), {shape[1]}, "weight_g_idx"), DType::kInt64);
      if (reduce(ReduceOp::kMin, given, {0}).item<int64_t>() >= 0) groups_ = given;
    }
  }

  PackedMatrix read() const {
    for (const PackedFormat& format : packed_formats()) {
      if (format.scheme.element && WeightScheme::of(format.scheme) == scheme_ &&
          format.fits(shape_[1]) && !groups_.defined()) {
        return {&format, pack(format)};
      }
    }
    return {nullptr, floats()};
  }

 private:
  // Packed ones run down the rows.
  Tensor read_zero_points(const TakePart& take) const {
    constexpr const char* kPart = "weight_zero_point";
    const Tensor stored = view_of(require_part(take, kPart));
    if (stored.dtype() != DType::kInt32 || stored.rank() != 2) {
      return cast(read_codes(stored, scheme_, grid_, kPart), DType::kFloat32);
    }
    const Tensor turned = read_codes(swap_axes(stored, 0, 1), scheme_, {grid_[1], grid_[0]}, kPart);
    return cast(swap_axes(turned, 0, 1), DType::kFloat32);
  }

  // With an entry for each row, and for each `step` columns.
  Tensor spread(const Tensor& grid, int64_t step) const {
    const Tensor rows = iota(shape_[0]) / Tensor::scalar(scheme_.span.rows);
    const Tensor firsts = iota(shape_[1] / step) * Tensor::scalar(step);
    const Tensor columns =
        groups_.defined() ? groups_ : firsts / Tensor::scalar(scheme_.span.columns);
    return row_major(take(take(grid, rows, 0), columns, 1));
  }

  Tensor pack(const PackedFormat& format) const {
    const BlockScheme& scheme = format.scheme;
    BlockCodes coded = BlockCodes::of_size(scheme, shape_[0], shape_[1]);
    coded.codes = row_major(codes_);
    assign(coded.factors, Tensor::scalar(factor_));
    (scheme.has_multiples() ? coded.multiples : coded.factors) = spread(scales_, scheme.block);
    if (scheme.has_zero_points) coded.offset_multiples = spread(zero_points_, scheme.block);
    return format.pack(coded);
  }

  Tensor floats() const {
    Tensor levels = cast(codes_, DType::kFloat32);
    if (scheme_.is_float) {
      const DType element = scheme_.bits == 8 ? DType::kFloat8 : DType::kFloat4;
      levels = cast(reinterpret_rows(codes_, element), DType::kFloat32);
    } else if (scheme_.has_zero_points) {
      levels = std::move(levels) - spread(zero_points_, 1);
    } else {
      levels = std::move(levels) + -(1 << (scheme_.bits - 1));
    }
    return row_major(std::move(levels) * spread(scales_ * factor_, 1));
  }

  WeightScheme scheme_;
  Shape shape_;
  Shape grid_;
  Tensor codes_;
  Tensor scales_;
  Tensor zero_points_;
  Tensor groups_;  // of each column, if they are out of order
  float factor_ = 1;
};

}  // namespace

PackedMatrix read_quantized_weights(const WeightScheme& scheme, const Shape& shape,
                                    const TakePart& take) {
  return QuantizedModule(scheme, shape, take).read();
}

ActivationRounding with_stored_scale(ActivationRounding rounding, const std::string& role,
                                     const TakePart& take) {
  take(role + "_zero_point");  // which some tools save in any case
  if (rounding.scaling == ActivationRounding::Scaling::kStatic) {
    rounding.scale = read_positive(take, role + "_scale");
  } else if (rounding.needs_calibration()) {
    rounding.scale = 1 / read_positive(take, role + "_global_scale");
  }
  return rounding;
}

}  // namespace wring::huggingface
