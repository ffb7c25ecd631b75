#pragma once

#include <functional>

#include "core/runtime/operator.h"
#include "core/tensor/layers.h"

namespace wring {

// A Conv, Gemm or MatMul node that also applies `epilogue`. The node's own bias is dealt with by
// the kernel, so the caller sets only the residual and the activation, and for MatMul the bias.
using ProductKernel = std::function<Tensor(Tensors& inputs, Epilogue epilogue)>;

ProductKernel build_product(NodeReader& node);

}  // namespace wring
