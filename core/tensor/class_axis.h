#pragma once

#include "core/tensor/tensor.h"

namespace wring {

// Where scores keep their classes if nothing else says: on the second axis of an image or a volume,
// and otherwise on the last. [N, 1, 1, C] is no image.
inline int64_t usual_class_axis(const Shape& scores) {
  const bool is_image = scores.size() > 3 && (scores[1] > 1 || scores[2] > 1);
  return is_image ? 1 : std::ssize(scores) - 1;
}

}  // namespace wring
