#include "core/tensor/cpu/loops.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/cpu/threads.h"

namespace wring::cpu {
namespace {

// A few long reductions, such as a bias's gradient, are cut into parts that threads can share. The
// cuts depend only on the shape, so the result does not depend on the number of threads.
int64_t count_parts(ReduceOp op, const Tensor& input) {
  constexpr int64_t kEnoughReductions = 16;
  constexpr int64_t kLeastRows = 64;
  constexpr int64_t kLeastElements = 1 << 16;
  if (gives_index(op) || op == ReduceOp::kProduct || input.dim(0) >= kEnoughReductions) return 1;
  return std::max<int64_t>(input.dim(1) / std::max(kLeastRows, kLeastElements / input.dim(2)), 1);
}

// `output` is [outer, parts, inner].
void reduce_parts(ReduceOp op, const Tensor& input, int64_t parts, const Tensor& output) {
  ReduceLoop loop = vector_reduce_loop(op, input.dtype());
  if (loop == nullptr) loop = plain_reduce_loop(op, input.dtype());
  const int64_t count = input.dim(1);
  // Reductions of one element each lie side by side, and so can be the columns of a single row.
  const int64_t outer = count == 1 ? 1 : input.dim(0);
  const int64_t inner = count == 1 ? input.size() : input.dim(2);
  const int64_t strips = (inner + Columns::kMost - 1) / Columns::kMost;
  const auto* from = static_cast<const std::byte*>(input.address());
  auto* to = static_cast<std::byte*>(output.address());
  const size_t input_size = size_of(input.dtype());
  const size_t output_size = size_of(output.dtype());
  const auto reduce_items = [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t part = item / strips;
      const int64_t row = part * count / parts;
      const int64_t column = item % strips * Columns::kMost;
      loop({.output = to + (part * inner + column) * output_size,
            .input = from + (row * inner + column) * input_size,
            .count = (part + 1) * count / parts - row,
            .row_length = inner,
            .columns = std::min(Columns::kMost, inner - column)});
    }
  };
  parallel_for(outer * parts * strips, count * inner / (parts * strips), reduce_items);
}

}  // namespace

void reduce(ReduceOp op, const Tensor& input, const Tensor& output) {
  const int64_t parts = count_parts(op, input);
  if (parts == 1) return reduce_parts(op, input, 1, output);
  const Tensor partial = Tensor::empty({input.dim(0), parts, input.dim(2)}, input.dtype());
  reduce_parts(op, input, parts, partial);
  reduce_parts(op, partial, 1, output);
}

}  // namespace wring::cpu
