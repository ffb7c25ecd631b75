#pragma once

#include <array>

#include "core/tensor/tensor.h"

namespace wring::cpu {

// Walks an index space in row-major order, and keeps an offset for each of several operands.
template <size_t kOperands>
class Cursor {
 public:
  using Offsets = std::array<int64_t, kOperands>;
  struct Axis {
    int64_t size;
    Offsets strides;
    int64_t index = 0;
  };

  // Starts `position` steps in. No axis may be empty.
  Cursor(std::vector<Axis> axes, int64_t position) : axes_(std::move(axes)) {
    for (auto axis = axes_.rbegin(); position > 0; ++axis) {
      move(*axis, position % axis->size);
      position /= axis->size;
    }
  }

  int64_t offset(size_t operand) const { return offsets_[operand]; }
  int64_t index(size_t axis) const { return axes_[axis].index; }

  void advance() {
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      if (axis->index + 1 < axis->size) return move(*axis, 1);
      move(*axis, -axis->index);
    }
  }

 private:
  void move(Axis& axis, int64_t steps) {
    axis.index += steps;
    for (size_t operand = 0; operand < kOperands; ++operand) {
      offsets_[operand] += steps * axis.strides[operand];
    }
  }

  std::vector<Axis> axes_;
  Offsets offsets_{};
};

}  // namespace wring::cpu
