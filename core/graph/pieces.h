#pragma once

#include <functional>

#include "core/graph/number_format.h"

// Arithmetic on a weight a piece at a time, so that no float copy of the whole is made on the way.
namespace wring {

// Cuts `axis` of `x` into runs of about 1 MiB of floats, and of at least one entry.
void for_each_piece(const Tensor& x, int64_t axis,
                    const std::function<void(int64_t first, int64_t count)>& visit);

// A row-major part of a host tensor, as if it were a tensor by itself: the executor sizes and packs
// weights by their storage. Nothing is copied.
Tensor with_own_storage(const Tensor& part);

// Works on each element by itself. Its arguments are float32, and the grids broadcast to the
// values.
using GridArithmetic = std::function<Tensor(Tensor values, Grids grids)>;

// What `arithmetic` makes of all of `x`, as `dtype`. The `grids`, `axis` and `block` are as
// spread_over() takes them, and an undefined zero point is 0. No gradient passes.
Tensor over_grids(const Tensor& x, const Grids& grids, int64_t axis, int64_t block, DType dtype,
                  const GridArithmetic& arithmetic);

}  // namespace wring
