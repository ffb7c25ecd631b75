#pragma once

#include "core/graph/quantizer.h"

// Grids for layers whose weights alone are quantized.
namespace wring {

struct BlockFormat {
  int bits = 8;
  int64_t block = 0;  // input channels that share a scale; 0 for all of an output's weights
  bool symmetric = true;
  bool clips = false;  // to the range of least squared error
  DType scale_type = DType::kFloat32;

  // Signed if symmetric, so that the zero point can be 0.
  IntegerRange codes() const;
  auto operator<=>(const BlockFormat&) const = default;
};

// A scale and a zero point for each block of each output: [groups, outputs, blocks]. A
// convolution's blocks are by input channel, then by tap, as its columns are.
struct BlockGrids {
  Tensor scale;
  Tensor zero_point;
};

// The block that a column of a LayerMatrix is in.
int64_t block_of(int64_t column, int64_t taps, const BlockFormat& format);

// Grids that hold zero exactly, for float32 `weights` [groups, outputs, columns]. If it is defined,
// `importance` [groups, 1, columns] weighs each column's error in choosing where to clip.
BlockGrids fit_block_grids(const Tensor& weights, int64_t taps, const BlockFormat& format,
                           const Tensor& importance = {});

// The grids in the layout of the layer's weight.
Quantizer block_quantizer(const BlockGrids& grids, const BlockFormat& format, const Node& layer,
                          const Shape& weight_shape);

}  // namespace wring
