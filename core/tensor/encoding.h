#pragma once

#include "core/base/encoding.h"
#include "core/tensor/tensor.h"

namespace wring {

// A tensor comes back on the host. It keeps its strides, since they can decide the order of a sum.
void save(Encoder& encoder, const Tensor& tensor);
void load(Decoder& decoder, Tensor& tensor);

}  // namespace wring
