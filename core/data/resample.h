#pragma once

#include <cstdint>
#include <vector>

#include "core/data/dataset.h"
#include "core/data/image.h"

namespace wring {

// One axis of a resize, and the part of the result that is wanted.
struct ResizeAxis {
  int64_t original;
  int64_t resized;
  int64_t first;  // in resized pixels
  int64_t count;
};

// Part of the resized image, as Pillow's Image.resize would give it: filters widen when they
// shrink, and one axis is rounded to 8 bits before the other is filtered.
Image resample(const Image& image, const ResizeAxis& x, const ResizeAxis& y,
               Interpolation interpolation);

// For each wanted position, the original pixel that nearest-neighbour resizing takes.
std::vector<int64_t> nearest_pixels(const ResizeAxis& axis);

}  // namespace wring
