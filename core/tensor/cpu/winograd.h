#pragma once

#include "core/tensor/layers.h"

// Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016), which oneDNN lacks on x86. It makes
// a quarter of the multiplications. Its rounding errors are relative to the greatest value in a
// tile of 6x6 inputs, and an infinity or a NaN spreads over the tile's 4x4 outputs. Even sums
// of whole numbers are rounded, so a caller that needs those exact must not freeze its weight.
namespace wring::cpu {

// Whether it applies and pays. The batch size has no say, so a weight is packed in one way only.
bool suits_winograd(const Tensor& weight, const Window& window, int64_t groups,
                    const Tensor& output);

// As Device::conv.
void winograd_conv(const Tensor& input, const Tensor& weight, const Window& window,
                   const Epilogue& epilogue, const Tensor& output);

}  // namespace wring::cpu
