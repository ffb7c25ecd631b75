#pragma once

#include <algorithm>
#include <array>

#include "core/tensor/functors.h"

// The innermost loops, in plain C++ that the compiler vectorizes. vector_loops.cpp builds the hot
// ones for each instruction set, and plain_loops.cpp builds the rest once. The order of arithmetic
// is fixed here, so all builds agree to the bit.
namespace wring::cpu {

// `count` consecutive elements of each operand. The output may be an input.
struct Run {
  void* output;
  std::array<const void*, scalar::kMostInputs> inputs;
  int64_t count;
  int64_t first_index;
  MapScalars scalars;
};
using MapLoop = void (*)(const Run&);

// Rows of elements, with strides in elements.
struct Block {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
};
using CopyLoop = void (*)(const Block& to, const Block& from, int64_t rows, int64_t columns);

// Reduces each of `columns` neighbouring columns of a row-major matrix [count, row_length].
struct Columns {
  static constexpr int64_t kMost = 1024;

  void* output;
  const void* input;
  int64_t count;
  int64_t row_length;
  int64_t columns;
};
using ReduceLoop = void (*)(const Columns&);

// `input` is the type of the last input. The first two give null for what they do not cover.
MapLoop vector_map_loop(MapOp op, DType input, DType output);
ReduceLoop vector_reduce_loop(ReduceOp op, DType dtype);
CopyLoop vector_copy_loop(DType dtype);
MapLoop plain_map_loop(MapOp op, DType input, DType output);
ReduceLoop plain_reduce_loop(ReduceOp op, DType dtype);

template <typename Function, typename T>
void map_loop(const Run& run) {
  using Result = decltype(Function::apply(scalar::Arguments<T>{}));
  auto* output = static_cast<Result*>(run.output);
  const Run local = run;  // which no store can alias
  const T alpha = scalar::convert<T>(run.scalars.alpha);
  const T beta = scalar::convert<T>(run.scalars.beta);
  for (int64_t i = 0; i < local.count; ++i) {
    const auto load = [&](int input) {
      return input < Function::kInputs ? static_cast<const T*>(local.inputs[input])[i] : T{};
    };
    output[i] = Function::template apply<T>({load(0), load(1), load(2), load(3), alpha, beta,
                                             local.scalars.seed, local.first_index + i});
  }
}

template <typename To, typename From>
void cast_loop(const Run& run) {
  auto* output = static_cast<To*>(run.output);
  const auto* input = static_cast<const From*>(run.inputs[0]);
  const int64_t count = run.count;
  for (int64_t i = 0; i < count; ++i) output[i] = scalar::convert<To>(input[i]);
}

template <typename T>
void select_loop(const Run& run) {
  auto* output = static_cast<T*>(run.output);
  const auto* condition = static_cast<const uint8_t*>(run.inputs[0]);
  const auto* if_true = static_cast<const T*>(run.inputs[1]);
  const auto* if_false = static_cast<const T*>(run.inputs[2]);
  const int64_t count = run.count;
  for (int64_t i = 0; i < count; ++i) {
    output[i] =
        scalar::MapFunction<MapOp::kSelect>::apply<T>({condition[i], if_true[i], if_false[i]});
  }
}

template <typename Reduction, typename T>
void accumulate(typename Reduction::Total* __restrict totals, const T* __restrict values,
                int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] = Reduction::combine(totals[i], values[i]);
}

// Reduces consecutive elements, in enough lanes to hide the latency of combine().
template <typename Reduction, typename T>
T reduce_row(const T* values, int64_t count) {
  constexpr int64_t kLanes = 32;
  using Total = typename Reduction::Total;
  Total total = Reduction::identity();
  int64_t done = 0;
  if (count >= kLanes) {
    std::array<Total, kLanes> lanes;
    lanes.fill(total);
    for (; done + kLanes <= count; done += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        lanes[lane] = Reduction::combine(lanes[lane], values[done + lane]);
      }
    }
    for (int64_t half = kLanes / 2; half > 0; half /= 2) {
      accumulate<Reduction>(lanes.data(), lanes.data() + half, half);
    }
    total = lanes[0];
  }
  for (; done < count; ++done) total = Reduction::combine(total, values[done]);
  return static_cast<T>(total);
}

template <typename Reduction, typename T>
void reduce_loop(const Columns& job) {
  auto* output = static_cast<T*>(job.output);
  const auto* input = static_cast<const T*>(job.input);
  if (job.row_length == 1) {
    *output = reduce_row<Reduction>(input, job.count);
    return;
  }
  // Many short rows are read several at a time, into separate totals.
  constexpr int64_t kShortRow = 32;
  const int64_t group = job.row_length < kShortRow && job.count >= 4 * kShortRow ? kShortRow : 1;
  std::array<typename Reduction::Total, Columns::kMost> totals;
  std::fill_n(totals.data(), group * job.columns, Reduction::identity());
  for (int64_t row = 0; row < job.count; row += group) {
    accumulate<Reduction>(totals.data(), input + row * job.row_length,
                          std::min(group, job.count - row) * job.columns);
  }
  for (int64_t member = 1; member < group; ++member) {
    accumulate<Reduction>(totals.data(), totals.data() + member * job.columns, job.columns);
  }
  for (int64_t i = 0; i < job.columns; ++i) output[i] = static_cast<T>(totals[i]);
}

template <typename Reduction, typename T>
void arg_reduce_loop(const Columns& job) {
  auto* output = static_cast<int64_t*>(job.output);
  const auto* input = static_cast<const T*>(job.input);
  if (job.row_length == 1) {
    const T best = reduce_row<Reduction>(input, job.count);
    *output = std::find_if(input, input + job.count,
                           [&](T value) { return !Reduction::beats(best, value); }) -
              input;
    return;
  }
  std::array<T, Columns::kMost> best;
  std::copy_n(input, job.columns, best.data());
  std::fill_n(output, job.columns, 0);
  for (int64_t row = 1; row < job.count; ++row) {
    const T* values = input + row * job.row_length;
    for (int64_t i = 0; i < job.columns; ++i) {
      if (!Reduction::beats(values[i], best[i])) continue;
      best[i] = values[i];
      output[i] = row;
    }
  }
}

}  // namespace wring::cpu
