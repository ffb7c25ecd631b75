// Element-wise work goes tile by tile. An operand whose part of a tile is not consecutive in memory
// passes through a small buffer, so each function needs only one, unit-stride, loop. A scalar or
// per-channel operand looks the same in every tile, and is buffered once.
#include <cstdlib>

#include "core/base/arithmetic.h"
#include "core/tensor/cpu/cursor.h"
#include "core/tensor/cpu/loops.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/cpu/threads.h"

namespace wring::cpu {
namespace {

constexpr int64_t kTileElements = 2048;
constexpr int64_t kTransposingColumns = 32;
constexpr int64_t kLongRow = 256;  // long enough to be worth a call of its own
constexpr size_t kMostOperands = scalar::kMostInputs + 1;

using TileCursor = Cursor<kMostOperands>;

struct Extent {
  int64_t rows;
  int64_t columns;
  bool operator==(const Extent&) const = default;
};

// A tile's columns run along the last axis, and its rows along `row_axis`, if there is another.
struct Tiling {
  int64_t row_axis;
  Extent whole;
  Extent tile;
};

// An axis other than the last along which an input is consecutive, or -1.
int64_t transposed_axis(const Tensors& inputs) {
  for (const Tensor& input : inputs) {
    const Shape& strides = input.strides();
    const auto unit = std::ranges::find(strides, 1);
    if (std::abs(strides.back()) > 1 && unit != strides.end()) return unit - strides.begin();
  }
  return -1;
}

Tiling choose_tiling(const Tensors& inputs, const Tensor& output) {
  const int64_t transposed = transposed_axis(inputs);
  const int64_t row_axis = transposed >= 0 ? transposed : output.rank() - 2;
  const Extent whole = {row_axis >= 0 ? output.shape()[row_axis] : 1, output.shape().back()};
  const int64_t widest =
      transposed >= 0 ? std::max(kTransposingColumns, kTileElements / whole.rows) : kTileElements;
  const int64_t columns = std::min(whole.columns, widest);
  const int64_t tallest = transposed < 0 && columns >= kLongRow ? 1 : kTileElements / columns;
  return {row_axis, whole, {std::min(whole.rows, tallest), columns}};
}

// The axes of the grid of tiles, with strides in bytes. The output is operand zero.
std::vector<TileCursor::Axis> tile_grid(const Tiling& tiling, const Tensors& inputs,
                                        const Tensor& output) {
  std::vector<TileCursor::Axis> grid(output.shape().size());
  for (int64_t axis = 0; axis < output.rank(); ++axis) {
    int64_t step = axis == tiling.row_axis ? tiling.tile.rows : 1;
    if (axis == output.rank() - 1) step = tiling.tile.columns;
    grid[axis].size = divide_up(output.shape()[axis], step);
    for (size_t operand = 0; operand <= inputs.size(); ++operand) {
      const Tensor& view = operand == 0 ? output : inputs[operand - 1];
      grid[axis].strides[operand] =
          step * view.strides()[axis] * static_cast<int64_t>(size_of(view.dtype()));
    }
  }
  return grid;
}

Extent extent_at(const TileCursor& cursor, const Tiling& tiling, int64_t last_axis) {
  const auto& [row_axis, whole, tile] = tiling;
  const int64_t row = row_axis >= 0 ? cursor.index(row_axis) * tile.rows : 0;
  const int64_t column = cursor.index(last_axis) * tile.columns;
  return {std::min(tile.rows, whole.rows - row), std::min(tile.columns, whole.columns - column)};
}

// One thread's access to the tiles of one tensor.
class Operand {
 public:
  void bind(const Tensor& view, int64_t row_axis) {
    origin_ = {view.address(), row_axis >= 0 ? view.strides()[row_axis] : 0, view.strides().back()};
    copy_ = vector_copy_loop(view.dtype());
  }

  Block block_at(int64_t offset) const {
    return {static_cast<std::byte*>(origin_.data) + offset, origin_.row_stride,
            origin_.column_stride};
  }

  const void* read(int64_t offset, const Extent& extent) {
    if (is_consecutive(extent)) return block_at(offset).data;
    if (offset != buffered_offset_ || extent != buffered_extent_) {
      copy_({buffer_.data(), extent.columns, 1}, block_at(offset), extent.rows, extent.columns);
      buffered_offset_ = offset;
      buffered_extent_ = extent;
    }
    return buffer_.data();
  }

  void write(int64_t offset, const Extent& extent, const Block& source) const {
    copy_(block_at(offset), source, extent.rows, extent.columns);
  }

  void compute(int64_t offset, const Extent& extent, MapLoop loop, Run& run) {
    const bool in_place = is_consecutive(extent);
    run.output = in_place ? block_at(offset).data : buffer_.data();
    run.count = extent.rows * extent.columns;
    loop(run);
    if (!in_place) write(offset, extent, {buffer_.data(), extent.columns, 1});
  }

 private:
  bool is_consecutive(const Extent& extent) const {
    return origin_.column_stride == 1 && (extent.rows == 1 || origin_.row_stride == extent.columns);
  }

  Block origin_{};
  CopyLoop copy_ = nullptr;
  int64_t buffered_offset_ = 0;
  Extent buffered_extent_{};
  alignas(64) std::array<std::byte, kTileElements * sizeof(double)> buffer_;
};

// Null for a copy that converts nothing.
MapLoop find_loop(MapOp op, const Tensors& inputs, const Tensor& output) {
  const DType input = inputs.empty() ? output.dtype() : inputs.back().dtype();
  if (op == MapOp::kCopy && input == output.dtype()) return nullptr;
  const MapLoop loop = vector_map_loop(op, input, output.dtype());
  return loop != nullptr ? loop : plain_map_loop(op, input, output.dtype());
}

}  // namespace

void map(MapOp op, const Tensors& inputs, const MapScalars& scalars, const Tensor& output) {
  const MapLoop loop = find_loop(op, inputs, output);
  const Tiling tiling = choose_tiling(inputs, output);
  const std::vector<TileCursor::Axis> grid = tile_grid(tiling, inputs, output);
  int64_t tiles = 1;
  for (const TileCursor::Axis& axis : grid) tiles *= axis.size;

  parallel_for(tiles, tiling.tile.rows * tiling.tile.columns, [&](int64_t begin, int64_t end) {
    Operand target;
    std::array<Operand, scalar::kMostInputs> sources;
    target.bind(output, tiling.row_axis);
    for (size_t i = 0; i < inputs.size(); ++i) sources[i].bind(inputs[i], tiling.row_axis);
    Run run{.scalars = scalars};
    TileCursor cursor(grid, begin);
    for (int64_t tile = begin; tile < end; ++tile, cursor.advance()) {
      const Extent extent = extent_at(cursor, tiling, output.rank() - 1);
      if (loop == nullptr) {
        target.write(cursor.offset(0), extent, sources[0].block_at(cursor.offset(1)));
        continue;
      }
      for (size_t i = 0; i < inputs.size(); ++i)
        run.inputs[i] = sources[i].read(cursor.offset(i + 1), extent);
      run.first_index = tile * tiling.tile.columns;  // read only where there is one axis
      target.compute(cursor.offset(0), extent, loop, run);
    }
  });
}

}  // namespace wring::cpu
