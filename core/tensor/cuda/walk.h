#pragma once

#include <cstddef>

#include "core/tensor/functors.h"

// How a kernel's index becomes addresses. Plain data, so that it can be a kernel's argument.
namespace wring::cuda {

inline constexpr int kMostAxes = 6;
inline constexpr int kMostOperands = scalar::kMostInputs + 1;

// Neighbours along the innermost axis, which one thread loads and stores together.
template <typename T, int kWidth>
struct alignas(sizeof(T) * kWidth) Lanes {
  T values[kWidth];
};

struct Operand {
  void* data;
  int64_t strides[kMostAxes];  // in elements, innermost first
  bool has_whole_lanes;        // whether each full group is consecutive and aligned
};

struct Place {
  int64_t offsets[kMostOperands];
  int lanes;  // fewer than the width at the end of a row
};

// Tensors of one shape. Each index stands for a group of up to `width` elements of one row.
struct Walk {
  int rank;
  int width;
  int64_t row_length;
  int64_t sizes[kMostAxes];  // innermost first, and that one in groups
  Operand operands[kMostOperands];

  WRING_HOST_DEVICE Place locate(int64_t index) const {
    Place place{};
    auto rest = static_cast<uint64_t>(index);
    for (int axis = 0; axis < rank; ++axis) {
      const uint64_t outer = axis + 1 < rank ? rest / sizes[axis] : 0;
      auto coordinate = static_cast<int64_t>(rest - outer * sizes[axis]);
      if (axis == 0) {
        coordinate *= width;
        place.lanes = static_cast<int>(scalar::min<int64_t>(width, row_length - coordinate));
      }
      for (int i = 0; i < kMostOperands; ++i) {
        place.offsets[i] += coordinate * operands[i].strides[axis];
      }
      rest = outer;
    }
    return place;
  }

  template <typename T>
  WRING_HOST_DEVICE T* at(int operand, const Place& place) const {
    return static_cast<T*>(operands[operand].data) + place.offsets[operand];
  }

  template <typename T, int kWidth>
  WRING_HOST_DEVICE Lanes<T, kWidth> load(int operand, const Place& place) const {
    const T* first = at<T>(operand, place);
    if (operands[operand].has_whole_lanes && place.lanes == kWidth) {
      return *reinterpret_cast<const Lanes<T, kWidth>*>(first);
    }
    Lanes<T, kWidth> lanes{};
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lane < place.lanes) lanes.values[lane] = first[lane * operands[operand].strides[0]];
    }
    return lanes;
  }

  // Into operand zero, whose type is `Stored`.
  template <typename Stored, typename T, int kWidth>
  WRING_HOST_DEVICE void store(const Place& place, const Lanes<T, kWidth>& lanes) const {
    Stored* first = at<Stored>(0, place);
    if (std::is_same_v<Stored, T> && operands[0].has_whole_lanes && place.lanes == kWidth) {
      *reinterpret_cast<Lanes<T, kWidth>*>(first) = lanes;
      return;
    }
    for (int lane = 0; lane < kWidth; ++lane) {
      if (lane < place.lanes) {
        first[lane * operands[0].strides[0]] = static_cast<Stored>(lanes.values[lane]);
      }
    }
  }
};

// Copies an element of 1, 2, 4 or 8 bytes.
WRING_HOST_DEVICE inline void move_element(int bytes, void* to, int64_t to_offset, const void* from,
                                           int64_t from_offset) {
  const auto move = [&]<typename Bits>(Bits) {
    static_cast<Bits*>(to)[to_offset] = static_cast<const Bits*>(from)[from_offset];
  };
  if (bytes == 4) return move(uint32_t{});
  if (bytes == 8) return move(uint64_t{});
  return bytes == 1 ? move(uint8_t{}) : move(uint16_t{});
}

}  // namespace wring::cuda
