#pragma once

#include <cstdint>
#include <memory>

#include "core/tensor/histogram.h"
#include "core/tensor/layers.h"
#include "core/tensor/rounding/strip_job.h"

// The CPU device's heavy primitives, under the contracts in device.h.
namespace wring::cpu {

bool has_bfloat16();
void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& output);
void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
          const Epilogue& epilogue, const Tensor& output);
void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                     int64_t groups, const Tensor& output);
void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                      int64_t groups, const Tensor& output);
void pool(const Tensor& input, const Pooling& pooling, const Tensor& output, const Tensor& indices);
void pool_grad(const Tensor& gradient, const Tensor& indices, const Pooling& pooling,
               const Tensor& output);
bool softmax(const Tensor& input, const Tensor& output);
bool layer_norm(const Tensor& input, const Tensor& scale, const Tensor& bias, float epsilon,
                const Tensor& output);
std::unique_ptr<HistogramCounter> make_histogram();
void round_strip(const GridRules& rules, const Strip& strip);

}  // namespace wring::cpu
