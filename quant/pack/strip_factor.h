#pragma once

#include <array>
#include <vector>

#include "core/graph/packed/block_scheme.h"
#include "core/tensor/precision.h"

// The Cholesky factor L of a layer's curvature, a strip of rows at a time, so that ranks can share
// the work and a device does nearly all of it. A strip of the curvature is float32 and row-major,
// and ends at the diagonal: [height, the columns up to its last row].
namespace wring {

// The columns of a layer by rising importance, with each group and each block kept whole. Those
// that a codebook ties together keep their own order too.
std::vector<int64_t> order_columns(const std::vector<float>& importance, const BlockScheme& scheme);
// Schemes with equal keys order columns alike.
std::array<int64_t, 3> ordering_key(const BlockScheme& scheme);

// Of all strips but the last; a whole number of blocks.
int64_t strip_height(int64_t columns, const BlockScheme& scheme);

// A view of a strip's entries on the diagonal.
Tensor diagonal_of_strip(const Tensor& strip);

// Takes a finished strip out of a later one, in place. Each must meet all before it, in order.
void eliminate(const Tensor& strip, const Tensor& finished);
// Of a strip that has: L's rows, and beside them the inverse of their square on the diagonal. That
// is NaN if the curvature is not positive definite.
Tensor finish_strip(const Tensor& strip);
Shape finished_shape(const Shape& strip);

// A finished strip, as error feedback reads it.
struct FactorStrip {
  FactorStrip() = default;
  FactorStrip(const Tensor& finished, Precision precision);

  int64_t first() const { return before.dim(1); }
  int64_t height() const { return before.dim(0); }

  Tensor before;  // what lies left of the square, in the precision of products
  Tensor inverse;
  // As a Strip takes them.
  Tensor pivots;
  Tensor coupling;
  bool is_sound = false;
};

// Of the curvature whose row and column k are a layer's column order[k].
struct StripFactor {
  std::vector<int64_t> order;
  std::vector<FactorStrip> strips;
  Precision precision = Precision::kFloat32;
};

// All of that on one thread, for a symmetric [columns, columns].
StripFactor factor_in_strips(const Tensor& curvature, const BlockScheme& scheme);

// Overwrites the float32, row-major `right` with the X of L X = right.
void solve_in_place(const StripFactor& factor, const Tensor& right);

}  // namespace wring
