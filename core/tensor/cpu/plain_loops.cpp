#include "core/tensor/cpu/loops.h"

namespace wring::cpu {
namespace {

template <typename T>
MapLoop arithmetic_loop(MapOp op) {
  MapLoop loop = nullptr;
  scalar::visit_map_function(op, [&]<typename Function>(Function) {
    if constexpr (scalar::contains<T>(Function::kDomain)) loop = map_loop<Function, T>;
  });
  return loop;
}

}  // namespace

MapLoop plain_map_loop(MapOp op, DType input, DType output) {
  if (op == MapOp::kCopy) {
    return scalar::visit_stored_type(input, [&]<typename From>(From) {
      return scalar::visit_stored_type(
          output, []<typename To>(To) -> MapLoop { return cast_loop<To, From>; });
    });
  }
  if (op == MapOp::kSelect) {
    return scalar::visit_bits_type(output, []<typename T>(T) -> MapLoop { return select_loop<T>; });
  }
  if (input == DType::kBool) return arithmetic_loop<uint8_t>(op);
  if (input == DType::kFloat64) return arithmetic_loop<double>(op);
  return input == DType::kInt64 ? arithmetic_loop<int64_t>(op) : arithmetic_loop<uint64_t>(op);
}

ReduceLoop plain_reduce_loop(ReduceOp op, DType dtype) {
  return scalar::visit_compute_type(dtype, [&]<typename T>(T) {
    return scalar::visit_reduction<T>(op, [&]<typename Reduction>(Reduction) -> ReduceLoop {
      if constexpr (requires { &Reduction::beats; }) {
        if (gives_index(op)) return arg_reduce_loop<Reduction, T>;
      }
      return reduce_loop<Reduction, T>;
    });
  });
}

}  // namespace wring::cpu
