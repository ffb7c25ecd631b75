#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/data/dataset.h"

namespace wring {

// The class of a mask's border.
constexpr int64_t kBorderClass = 255;

// How augmentation moves one image: it is cropped or shifted, and then mirrored.
struct Jitter {
  bool moves = false;
  double x = 0;  // in [0, 1): which of the places that it may move to
  double y = 0;
  bool mirrors = false;
};

// None, or one for each sample.
using Jitters = std::span<const Jitter>;

// The whole number from `least` to `most` that `draw`, in [0, 1), stands for.
int64_t pick(double draw, int64_t least, int64_t most);

// A shift of up to an eighth of `side`, either way.
int64_t pick_shift(double draw, int64_t side);

// Whether the sizes of a tensor of four dimensions say [N, H, W, C].
bool looks_channels_last(const Shape& shape);

// Moves the image-shaped arrays among a batch's inputs, and with them the labels and the mask that
// have a value for each pixel. `jitters` has one for each row. Throws InputError, naming `origin`,
// if no input is shaped like images or something else cannot follow them.
void jitter_arrays(Batch& batch, Jitters jitters, std::optional<ImageLayout> layout,
                   const std::string& origin);

}  // namespace wring
