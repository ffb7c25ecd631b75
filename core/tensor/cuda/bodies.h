#pragma once

#include <variant>

#include "core/tensor/bit_fields.h"
#include "core/tensor/cuda/pool_bodies.h"
#include "core/tensor/cuda/rounding_body.h"
#include "core/tensor/cuda/walk.h"

// What one GPU thread does, given its index. No two indices of a launch write the same memory, so
// they may run in any order, there are no atomics, and results depend on the shapes alone.
//
// Operation codes are switched on inside the bodies. All threads take the same branch, the kernels
// wait for memory anyway, and a kernel for each code would take minutes to compile.
namespace wring::cuda {

// The operands are the output, then the inputs.
template <typename T>
struct MapBody {
  static constexpr int kWidth = std::is_same_v<T, float> ? 4 : 1;
  using Values = Lanes<T, kWidth>;

  Walk walk;
  MapOp op;
  int inputs;
  bool sums_inputs;  // an epilogue: `op` takes one value, the sum of the inputs
  bool gives_bool;
  T alpha, beta;
  uint64_t seed;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const Place place = walk.locate(index);
    const auto load = [&](int input) {
      return input < inputs ? walk.load<T, kWidth>(input + 1, place) : Values{};
    };
    Values x = load(0);
    const Values y = load(1);
    const Values z = load(2);
    const Values w = load(3);
    for (int i = 0; i < kWidth; ++i) {
      if (sums_inputs) x.values[i] = x.values[i] + y.values[i] + z.values[i];
    }
    // kCopy leaves `x` as it is.
    scalar::visit_map_function(op, [&]<typename Function>(Function) {
      if constexpr (scalar::contains<T>(Function::kDomain)) {
        for (int i = 0; i < kWidth; ++i) {
          x.values[i] = static_cast<T>(
              Function::template apply<T>({x.values[i], y.values[i], z.values[i], w.values[i],
                                           alpha, beta, seed, index * kWidth + i}));
        }
      }
    });
    gives_bool ? walk.store<uint8_t>(place, x) : walk.store<T>(place, x);
  }
};

// The operands are the output and the input; or the output, a condition and its two choices.
struct MoveBody {
  Walk walk;
  int element_bytes;
  bool selects;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const Place place = walk.locate(index);
    const auto move_from = [&](int source) {
      move_element(element_bytes, walk.operands[0].data, place.offsets[0],
                   walk.operands[source].data, place.offsets[source]);
    };
    if (!selects) return move_from(1);
    return *walk.at<uint8_t>(1, place) != 0 ? move_from(2) : move_from(3);
  }
};

// The operands are the output and the input.
struct CastBody {
  Walk walk;
  DType to, from;
  bool from_integer;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const Place place = walk.locate(index);
    // Widening is exact, and spares a conversion for each pair of types.
    double real = 0;
    int64_t whole = 0;
    scalar::visit_stored_type(from, [&]<typename From>(From) {
      real = scalar::convert<double>(*walk.at<From>(1, place));
      whole = scalar::convert<int64_t>(*walk.at<From>(1, place));
    });
    if (from == DType::kUInt64) return write(place, static_cast<uint64_t>(whole));
    return from_integer ? write(place, whole) : write(place, real);
  }

  template <typename Wide>
  WRING_HOST_DEVICE void write(const Place& place, Wide value) const {
    scalar::visit_stored_type(
        to, [&]<typename To>(To) { *walk.at<To>(0, place) = scalar::convert<To>(value); });
  }
};

// One round of a reduction, from [outer, count, inner] to [outer, parts, inner]. Part p takes the
// elements p, p + parts, ..., so that neighbouring threads read neighbouring memory. Between rounds
// the elements are totals, or for kArgMin and kArgMax positions in `original`.
template <typename T>
struct ReduceBody {
  ReduceOp op;
  const T* original;
  int64_t original_count;
  const void* partial;  // null in the first round
  void* output;
  int64_t count, parts, inner;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / inner;
    const int64_t column = index - row * inner;
    const int64_t outer = row / parts;
    const int64_t part = row - outer * parts;
    const int64_t start = outer * count * inner + column;
    scalar::visit_reduction<T>(op, [&]<typename Reduction>(Reduction) {
      using Total = typename Reduction::Total;
      if constexpr (requires { &Reduction::beats; }) {
        if (gives_index(op)) {
          static_cast<int64_t*>(output)[index] =
              find_best<Reduction>(original + outer * original_count * inner + column, start, part);
          return;
        }
      }
      const Total total = partial == nullptr
                              ? fold<Reduction>(original + start, part)
                              : fold<Reduction>(static_cast<const Total*>(partial) + start, part);
      if (parts == 1) {
        static_cast<T*>(output)[index] = static_cast<T>(total);
      } else {
        static_cast<Total*>(output)[index] = total;
      }
    });
  }

  template <typename Reduction, typename Element>
  WRING_HOST_DEVICE typename Reduction::Total fold(const Element* column, int64_t part) const {
    // Loads are issued together and without branches, since one at a time leaves the memory idle.
    constexpr int kLoads = 64 / sizeof(Element);
    const int64_t step = parts * inner;
    const int64_t end = count * inner;
    typename Reduction::Total total = Reduction::identity();
    for (int64_t first = part * inner; first < end; first += kLoads * step) {
      Element loaded[kLoads];
      for (int i = 0; i < kLoads; ++i) {
        loaded[i] = column[first + i * step < end ? first + i * step : first];
      }
      for (int i = 0; i < kLoads; ++i) {
        total = Reduction::combine(total, first + i * step < end
                                              ? loaded[i]
                                              : static_cast<Element>(Reduction::identity()));
      }
    }
    return total;
  }

  template <typename Reduction>
  WRING_HOST_DEVICE int64_t find_best(const T* column, int64_t start, int64_t part) const {
    const auto candidate = [&](int64_t at) {
      return partial == nullptr ? at : static_cast<const int64_t*>(partial)[start + at * inner];
    };
    int64_t best = candidate(part);
    for (int64_t at = part + parts; at < count; at += parts) {
      const int64_t earlier = scalar::min(best, candidate(at));
      const int64_t later = scalar::max(best, candidate(at));
      best = Reduction::beats(column[later * inner], column[earlier * inner]) ? later : earlier;
    }
    return best;
  }
};

// The operands are the output, the indices, and the input at index zero.
struct GatherBody {
  Walk walk;
  int element_bytes;
  int64_t input_step;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const Place place = walk.locate(index);
    move_element(element_bytes, walk.operands[0].data, place.offsets[0], walk.operands[2].data,
                 place.offsets[2] + *walk.at<int64_t>(1, place) * input_step);
  }
};

// The operands are the output, the indices and the updates, each at the start of the axis. A thread
// goes along that axis, so that updates of one element apply in order, as on the CPU.
struct ScatterBody {
  Walk walk;
  ScatterOp op;
  DType dtype;
  int element_bytes;
  int64_t count;
  int64_t output_step, indices_step, updates_step;

  WRING_HOST_DEVICE void operator()(int64_t index) const {
    const Place place = walk.locate(index);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t position = walk.at<int64_t>(1, place)[i * indices_step];
      update(place.offsets[0] + position * output_step, place.offsets[2] + i * updates_step);
    }
  }

  WRING_HOST_DEVICE void update(int64_t to, int64_t from) const {
    void* output = walk.operands[0].data;
    const void* updates = walk.operands[2].data;
    if (op == ScatterOp::kAssign) return move_element(element_bytes, output, to, updates, from);
    scalar::visit_compute_type(dtype, [&]<typename T>(T) {
      scalar::visit_reduction<T>(op, [&]<typename Reduction>(Reduction) {
        T& target = static_cast<T*>(output)[to];
        target = static_cast<T>(Reduction::combine(target, static_cast<const T*>(updates)[from]));
      });
    });
  }
};

using Body = std::variant<MapBody<float>, MapBody<double>, MapBody<int64_t>, MapBody<uint64_t>,
                          MapBody<uint8_t>, MoveBody, CastBody, ReduceBody<float>,
                          ReduceBody<double>, ReduceBody<int64_t>, ReduceBody<uint64_t>, GatherBody,
                          ScatterBody, PoolBody, PoolGradBody, RoundingBody, LookUpJob>;

}  // namespace wring::cuda
