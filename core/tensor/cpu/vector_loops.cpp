// Highway compiles this file once for each instruction set, and picks one when the program runs.
#include <cstring>

#include "core/tensor/cpu/loops.h"

// On x86, this leaves the baseline, AVX2 and AVX-512.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/tensor/cpu/vector_loops.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace wring::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Inlines all of a loop from loops.h into a function that may use this instruction set.
template <auto loop, typename Job>
HWY_FLATTEN void built(const Job& job) {
  loop(job);
}

MapLoop find_cast_loop(DType input, DType output) {
  const auto to_float = []<typename From>(From) -> MapLoop {
    return built<cast_loop<float, From>>;
  };
  const auto from_float = []<typename To>(To) -> MapLoop { return built<cast_loop<To, float>>; };
  if (output == DType::kFloat32) return scalar::visit_stored_type(input, to_float);
  return input == DType::kFloat32 ? scalar::visit_stored_type(output, from_float) : nullptr;
}

MapLoop find_map_loop(MapOp op, DType input, DType output) {
  if (op == MapOp::kCopy) return find_cast_loop(input, output);
  if (input != DType::kFloat32) return nullptr;
  MapLoop loop = built<select_loop<uint32_t>>;
  scalar::visit_map_function(op, [&]<typename Function>(Function) {
    if constexpr (scalar::contains<float>(Function::kDomain))
      loop = built<map_loop<Function, float>>;
  });
  return loop;
}

ReduceLoop find_reduce_loop(ReduceOp op, DType dtype) {
  if (dtype != DType::kFloat32 || gives_index(op)) return nullptr;
  return scalar::visit_reduction<float>(op, []<typename Reduction>(Reduction) -> ReduceLoop {
    return built<reduce_loop<Reduction, float>>;
  });
}

template <typename T>
void copy_strided(T* to, Block target, const T* from, Block source, int64_t rows, int64_t columns) {
  if (columns < 8 && rows > columns) {
    std::swap(rows, columns);
    std::swap(target.row_stride, target.column_stride);
    std::swap(source.row_stride, source.column_stride);
  }
  for (int64_t row = 0; row < rows; ++row, to += target.row_stride, from += source.row_stride) {
    if (target.column_stride == 1 && source.column_stride == 1) {
      std::memcpy(to, from, columns * sizeof(T));
    } else if (target.column_stride == 1 && source.column_stride == 0) {
      const T value = *from;
      for (int64_t i = 0; i < columns; ++i) to[i] = value;
    } else {
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i)
        to[i * target.column_stride] = from[i * source.column_stride];
    }
  }
}

// Transposes the top left of a block in squares of four.
void transpose_squares(uint32_t* to, int64_t to_stride, const uint32_t* from, int64_t from_stride,
                       int64_t rows, int64_t columns) {
  const hn::FixedTag<uint32_t, 4> tag;
  for (int64_t row = 0; row + 4 <= rows; row += 4) {
    for (int64_t column = 0; column + 4 <= columns; column += 4) {
      const uint32_t* source = from + column * from_stride + row;
      uint32_t* target = to + row * to_stride + column;
      const auto a = hn::LoadU(tag, source);
      const auto b = hn::LoadU(tag, source + from_stride);
      const auto c = hn::LoadU(tag, source + 2 * from_stride);
      const auto d = hn::LoadU(tag, source + 3 * from_stride);
      const auto low_ac = hn::InterleaveLower(tag, a, c);
      const auto low_bd = hn::InterleaveLower(tag, b, d);
      const auto high_ac = hn::InterleaveUpper(tag, a, c);
      const auto high_bd = hn::InterleaveUpper(tag, b, d);
      hn::StoreU(hn::InterleaveLower(tag, low_ac, low_bd), tag, target);
      hn::StoreU(hn::InterleaveUpper(tag, low_ac, low_bd), tag, target + to_stride);
      hn::StoreU(hn::InterleaveLower(tag, high_ac, high_bd), tag, target + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(tag, high_ac, high_bd), tag, target + 3 * to_stride);
    }
  }
}

template <typename T>
void copy_loop(const Block& target, const Block& source, int64_t rows, int64_t columns) {
  auto* to = static_cast<T*>(target.data);
  const auto* from = static_cast<const T*>(source.data);
  if constexpr (sizeof(T) == 4) {
    if (target.column_stride == 1 && source.row_stride == 1 && source.column_stride > 1 &&
        rows >= 4) {
      transpose_squares(to, target.row_stride, from, source.column_stride, rows, columns);
      const int64_t done_rows = rows / 4 * 4;
      const int64_t done_columns = columns / 4 * 4;
      copy_strided(to + done_columns, target, from + done_columns * source.column_stride, source,
                   done_rows, columns - done_columns);
      copy_strided(to + done_rows * target.row_stride, target, from + done_rows, source,
                   rows - done_rows, columns);
      return;
    }
  }
  copy_strided(to, target, from, source, rows, columns);
}

CopyLoop find_copy_loop(DType dtype) {
  return scalar::visit_bits_type(dtype, []<typename T>(T) -> CopyLoop { return copy_loop<T>; });
}

}  // namespace
}  // namespace wring::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace wring::cpu {

HWY_EXPORT(find_map_loop);
HWY_EXPORT(find_reduce_loop);
HWY_EXPORT(find_copy_loop);

MapLoop vector_map_loop(MapOp op, DType input, DType output) {
  return HWY_DYNAMIC_DISPATCH(find_map_loop)(op, input, output);
}

ReduceLoop vector_reduce_loop(ReduceOp op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(find_reduce_loop)(op, dtype);
}

CopyLoop vector_copy_loop(DType dtype) { return HWY_DYNAMIC_DISPATCH(find_copy_loop)(dtype); }

}  // namespace wring::cpu
#endif
