#include "core/graph/number_formats/small_floats.h"

#include <memory>

#include "core/base/error.h"
#include "core/graph/quantizer.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

class SmallFloatCoding final : public Coding {
 public:
  explicit SmallFloatCoding(DType element) : element_(element) {}

  // A finer scale would gain a float no precision, so it is never clipped.
  Grids span(const NumberFormat& format, const Tensor& /*low*/, const Tensor& high,
             int /*clipping*/) const override {
    const Tensor exact = high / Tensor::scalar(static_cast<float>(format.codes.highest));
    const bool is_half = format.scale_type == DType::kFloat16;
    const Tensor least = Tensor::scalar(is_half ? 0x1p-24F : format.smallest_scale);
    return {cast(cast(map(MapOp::kMax, exact, least), format.scale_type), DType::kFloat32),
            full(high.shape(), 0, DType::kFloat32, high.device())};
  }

  int clippings() const override { return 0; }

  Tensor encode(const NumberFormat& format, Tensor values, Grids grids) const override {
    const Tensor exact =
        map(MapOp::kClamp, std::move(values) / std::move(grids.scale), bounds_of(format.codes));
    return with_gradient(nearest(detach(exact), format.inner_axis), {exact},
                         [](const Tensor& gradient) { return Tensors{gradient}; });
  }

  Tensor decode(const NumberFormat& /*format*/, Tensor codes, Grids grids) const override {
    return std::move(codes) * std::move(grids.scale);
  }

  DType packed_type(const NumberFormat& /*format*/) const override { return element_; }

 private:
  Tensor nearest(const Tensor& x, int64_t axis) const {
    if (element_ == DType::kFloat8) return nearest_of(element_, x);
    auto [elements, scales] = nvfp4_codes(x, axis);
    return std::move(elements) * spread_over(x, scales, axis, kNvfp4Block);
  }

  DType element_;
};

}  // namespace

Tensor nearest_of(DType element, Tensor x) {
  if (is_small_float(element)) return cast(cast(std::move(x), element), DType::kFloat32);
  return map(MapOp::kClamp, map(MapOp::kRound, std::move(x)), bounds_of(range_of(element)));
}

Nvfp4Codes nvfp4_codes(const Tensor& x, int64_t axis) {
  axis = normalize_axis(axis, x.rank());
  if (x.dim(axis) % kNvfp4Block != 0) {
    throw InputError("{} values are no whole number of NVFP4's blocks", x.dim(axis));
  }
  Shape shape = x.shape();
  shape[axis] /= kNvfp4Block;
  shape.insert(shape.begin() + axis + 1, kNvfp4Block);
  const Tensor blocks = reshape(x, shape);
  const Tensor largest = Tensor::scalar(static_cast<float>(range_of(DType::kFloat4).highest));
  Tensor scales =
      nearest_of(DType::kFloat8, reduce(ReduceOp::kAbsMax, blocks, {axis + 1}) / largest);
  const Tensor is_zero = map(MapOp::kEqual, scales, Tensor::scalar(0.0F));
  scales = map(MapOp::kSelect, is_zero, Tensor::scalar(1.0F), scales);
  return {reshape(nearest_of(DType::kFloat4, blocks / scales), x.shape()),
          squeeze(scales, axis + 1)};
}

NumberFormat fp8_format() {
  return {.coding = std::make_shared<const SmallFloatCoding>(DType::kFloat8),
          .codes = range_of(DType::kFloat8)};
}

NumberFormat nvfp4_format() {
  const int64_t largest = range_of(DType::kFloat4).highest * range_of(DType::kFloat8).highest;
  return {.coding = std::make_shared<const SmallFloatCoding>(DType::kFloat4),
          .bits = 4,
          .codes = {-largest, largest},
          .block = NumberFormat::kWholeTensor};
}

}  // namespace wring
