#pragma once

#include "core/tensor/precision.h"
#include "core/tensor/tensor.h"

// The operands of products and convolutions, as devices take them; for core/tensor alone.
namespace wring {

// The type of the result. Throws InputError if the operands' types do not go together.
DType product_type(const char* operation, const Tensor& a, const Tensor& b);

// The calling thread's, for a product of those matrices; and for a convolution by such a weight.
Precision precision_of_product(const Tensor& a, const Tensor& b);
Precision precision_of_conv(DType result, const Shape& weight);

// `x` on `device`, rounded to `precision`, in a type that the device multiplies. A frozen tensor is
// converted once, and the result is frozen too.
Tensor as_operand(const Tensor& x, Precision precision, Device& device);

// For an operand that several products will read: float32 is rounded once. It has no gradient.
Tensor rounded_once(const Tensor& x, Precision precision);

}  // namespace wring
