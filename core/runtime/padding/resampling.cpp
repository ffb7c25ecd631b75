#include "core/runtime/padding/resampling.h"

#include <algorithm>

#include "core/runtime/padding/marks.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

template <typename Source>
Tensor marks_at(const Tensor& marks, int64_t axis, int64_t size, const Source& source_of) {
  std::vector<int64_t> sources(size);
  for (int64_t place = 0; place < size; ++place) {
    sources[place] = std::clamp<int64_t>(source_of(place), 0, marks.dim(axis) - 1);
  }
  return take(marks, Tensor::of(sources), axis);
}

// A row that is shorter than a window would otherwise drop out of every figure.
Tensor with_every_row(const Tensor& after, const Tensor& before, int64_t axis) {
  const Tensor best = pooled_marks(before, {axis});
  return map(MapOp::kSelect, map(MapOp::kLess, pooled_marks(after, {axis}), best), best, after);
}

}  // namespace

Tensor strided_marks(const Tensor& marks, int64_t axis, int64_t size, int64_t stride,
                     int64_t growth) {
  if (!marks.defined() || marks.dim(axis) == 1) return marks;
  const auto shifted = [&](int64_t shift) {
    return marks_at(marks, axis, size, [&](int64_t place) { return place * stride - shift; });
  };
  return with_every_row(map(growth > 0 ? MapOp::kMax : MapOp::kMin, shifted(0), shifted(growth)),
                        marks, axis);
}

Tensor scaled_marks(const Tensor& marks, int64_t axis, int64_t size) {
  if (!marks.defined() || marks.dim(axis) == 1 || marks.dim(axis) == size) return marks;
  const auto centre = [&](int64_t place) { return (2 * place + 1) * marks.dim(axis) / (2 * size); };
  return with_every_row(marks_at(marks, axis, size, centre), marks, axis);
}

}  // namespace wring
