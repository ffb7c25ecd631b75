#include "core/tensor/cpu/loops.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/cpu/threads.h"

namespace wring::cpu {

void reduce(ReduceOp op, const Tensor& input, const Tensor& output) {
  ReduceLoop loop = vector_reduce_loop(op, input.dtype());
  if (loop == nullptr) loop = plain_reduce_loop(op, input.dtype());
  const int64_t count = input.dim(1);
  const int64_t inner = input.dim(2);
  const int64_t strips = (inner + Columns::kMost - 1) / Columns::kMost;
  const auto* from = static_cast<const std::byte*>(input.address());
  auto* to = static_cast<std::byte*>(output.address());
  const size_t input_size = size_of(input.dtype());
  const size_t output_size = size_of(output.dtype());
  parallel_for(input.dim(0) * strips, count * inner / strips, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t outer = item / strips;
      const int64_t column = item % strips * Columns::kMost;
      loop({.output = to + (outer * inner + column) * output_size,
            .input = from + (outer * count * inner + column) * input_size,
            .count = count,
            .row_length = inner,
            .columns = std::min(Columns::kMost, inner - column)});
    }
  });
}

}  // namespace wring::cpu
