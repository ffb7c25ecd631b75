#pragma once

#include "core/runtime/padding.h"

// Marks along an axis whose length an operator changes. A row keeps as many real positions as it
// would have had without padding, at whichever end that is, and is never left with none.
namespace wring {

// For `size` places `stride` apart, on the axis once it has grown by `growth`. That is negative
// where a window takes more than is added around it.
Tensor strided_marks(const Tensor& marks, int64_t axis, int64_t size, int64_t stride,
                     int64_t growth);

// For the axis stretched or shrunk evenly to `size`.
Tensor scaled_marks(const Tensor& marks, int64_t axis, int64_t size);

}  // namespace wring
