#include "core/tensor/operands.h"

#include <fmt/ranges.h>

#include <utility>

#include "core/base/error.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/storage.h"

namespace wring {
namespace {

thread_local Precision thread_precision = Precision::kFloat32;
thread_local int scopes_without_tf32 = 0;

Tensor converted_operand(const Tensor& x, Precision precision, Device& device) {
  // It travels in the narrower of its two types.
  const DType type = operand_type(precision);
  const Tensor rounded = size_of(x.dtype()) < size_of(type) ? cast(to_device(x, device), type)
                                                            : to_device(cast(x, type), device);
  return device.has_bfloat16() ? rounded : cast(rounded, DType::kFloat32);
}

}  // namespace

PrecisionScope::PrecisionScope(Precision precision)
    : outer_(std::exchange(thread_precision, precision)) {}

PrecisionScope::~PrecisionScope() { thread_precision = outer_; }

WithoutTf32::WithoutTf32() { ++scopes_without_tf32; }

WithoutTf32::~WithoutTf32() { --scopes_without_tf32; }

bool WithoutTf32::is_active() { return scopes_without_tf32 > 0; }

DType product_type(const char* operation, const Tensor& a, const Tensor& b) {
  const auto stands_for = [](DType dtype) {
    return dtype == operand_type(thread_precision) ? DType::kFloat32 : dtype;
  };
  if (stands_for(a.dtype()) == stands_for(b.dtype())) return stands_for(a.dtype());
  throw InputError("{} takes operands of one type, not {} and {}", operation, name_of(a.dtype()),
                   name_of(b.dtype()));
}

Precision precision_of_product(const Tensor& a, const Tensor& b) {
  if (product_type("matmul", a, b) != DType::kFloat32) return Precision::kFloat32;
  const bool is_exact =
      a.dtype() == b.dtype() && a.dtype() == DType::kFloat32 && a.dim(-1) < kLeastRoundedDepth;
  return is_exact ? Precision::kFloat32 : thread_precision;
}

Precision precision_of_conv(DType result, const Shape& weight) {
  const bool may_round = result == DType::kFloat32 && weight.size() > 1 && weight[1] > 1;
  return may_round ? thread_precision : Precision::kFloat32;
}

Tensor as_operand(const Tensor& x, Precision precision, Device& device) {
  const bool is_taken = precision == Precision::kFloat32 || device.has_bfloat16();
  if (x.dtype() == operand_type(precision) && is_taken && &x.device() == &device) return x;
  if (!x.storage()->frozen()) return converted_operand(x, precision, device);
  const std::string key = fmt::format("{} on {} of {} {} {}", name_of(operand_type(precision)),
                                      device.name(), x.offset(), x.shape(), x.strides());
  return *std::static_pointer_cast<Tensor>(x.storage()->derived(key, [&] {
    auto converted = std::make_shared<Tensor>(converted_operand(x, precision, device));
    converted->freeze();
    return converted;
  }));
}

Tensor rounded_once(const Tensor& x, Precision precision) {
  const bool is_rounded = precision == Precision::kBFloat16 && x.dtype() == DType::kFloat32;
  return is_rounded ? as_operand(detach(x), precision, x.device()) : detach(x);
}

}  // namespace wring
