#include "core/data/jitter.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kSidesPerShift = 8;

using Size = std::array<int64_t, 2>;  // {height, width}

// Here and below, width is the axis after height.
Size size_at(const Tensor& x, int64_t height_axis) {
  return {x.dim(height_axis), x.dim(height_axis + 1)};
}

// Narrows both views to the parts that still meet once `source` has moved along `axis`.
void overlap(Tensor& destination, Tensor& source, int64_t axis, double draw) {
  const int64_t shift = pick_shift(draw, source.dim(axis));
  const int64_t count = source.dim(axis) - std::abs(shift);
  destination = slice(destination, axis, std::max<int64_t>(shift, 0), count);
  source = slice(source, axis, std::max<int64_t>(-shift, 0), count);
}

Tensor moved(const Tensor& images, int64_t height_axis, Jitters jitters, double border) {
  Tensor result = full(images.shape(), border, images.dtype());
  const int64_t width_axis = height_axis + 1;
  const int64_t width = images.dim(width_axis);
  for (int64_t row = 0; row < images.dim(0); ++row) {
    const Jitter& jitter = jitters[row];
    Tensor source = slice(images, 0, row, 1);
    Tensor destination = slice(result, 0, row, 1);
    if (jitter.mirrors) destination = slice(destination, width_axis, width - 1, width, -1);
    if (jitter.moves) {
      overlap(destination, source, height_axis, jitter.y);
      overlap(destination, source, width_axis, jitter.x);
    }
    assign(destination, source);
  }
  return result;
}

// Those of four dimensions; or with none of those, those of three that do not hold indices.
std::vector<std::string> find_images(const NamedTensors& inputs) {
  std::vector<std::string> names;
  for (const int64_t rank : {4, 3}) {
    for (const auto& [name, x] : inputs) {
      const bool holds_levels = is_floating(x.dtype()) || x.dtype() == DType::kUInt8;
      if (x.rank() == rank && (rank == 4 || holds_levels)) names.push_back(name);
    }
    if (!names.empty()) break;
  }
  return names;
}

}  // namespace

int64_t pick(double draw, int64_t least, int64_t most) {
  return least + static_cast<int64_t>(draw * static_cast<double>(most - least + 1));
}

int64_t pick_shift(double draw, int64_t side) {
  return pick(draw, -(side / kSidesPerShift), side / kSidesPerShift);
}

bool looks_channels_last(const Shape& shape) {
  const auto counts_channels = [](int64_t size) { return size == 1 || size == 3; };
  return !counts_channels(shape[1]) && counts_channels(shape[3]);
}

void jitter_arrays(Batch& batch, Jitters jitters, std::optional<ImageLayout> layout,
                   const std::string& origin) {
  NamedTensors& inputs = batch.inputs;
  const std::vector<std::string> images = find_images(inputs);
  if (images.empty()) {
    throw InputError(
        "{}: `augment` moves images, but no array is shaped [N, C, H, W], [N, H, W, C] or "
        "[N, H, W]; remove it",
        origin);
  }
  const Shape shape = inputs.at(images[0]).shape();
  const bool is_channels_last =
      shape.size() == 4 && (layout ? layout == ImageLayout::kNhwc : looks_channels_last(shape));
  const auto height_axis = [&](const Tensor& x) {
    return is_channels_last || x.rank() == 3 ? 1 : 2;
  };
  const Size size = size_at(inputs.at(images[0]), height_axis(inputs.at(images[0])));

  const auto follow = [&](const std::string& name, Tensor& x, double border) {
    if (!x.defined() || x.rank() < 3) return;
    if (x.rank() > 4 || size_at(x, height_axis(x)) != size || x.dim(0) > std::ssize(jitters)) {
      throw InputError(
          "{}: `augment` cannot move '{}' {} with the images '{}' {}; save both at one height and "
          "width, or remove it",
          origin, name, to_string(x.shape()), images[0], to_string(shape));
    }
    x = moved(x, height_axis(x), jitters, border);
  };
  for (const std::string& name : images) follow(name, inputs.at(name), 0);
  for (auto& [name, x] : batch.labels) follow(name, x, is_floating(x.dtype()) ? 0 : kBorderClass);
  follow("mask", batch.mask, 0);
}

}  // namespace wring
