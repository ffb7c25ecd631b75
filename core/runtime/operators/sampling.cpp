// Operators that read an image between its pixels, at coordinates that are data.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr DType kFloat = DType::kFloat32;

// One neighbour of every point.
struct Tap {
  Tensor index;
  Tensor weight;
};
using Taps = std::vector<Tap>;

Tensor affine(Tensor x, double factor, double shift) {
  return map(MapOp::kAffine, std::move(x), {factor, shift});
}

// Keys' filter with a = -0.75, at a distance of up to 1, or from 1 to 2.
Tensor cubic_weight(const Tensor& distance, bool is_near) {
  if (is_near) return affine(distance, 1.25, -2.25) * distance * distance + 1;
  return (affine(distance, -0.75, 3.75) * distance + -6) * distance + 3;
}

// [N, C, ...] as [N, positions, C].
Tensor as_pixels(const Tensor& x) {
  const int64_t area = element_count(spatial_sizes(x.shape()));
  return swap_axes(reshape(channels_last(cast(x, kFloat)), {x.dim(0), x.dim(1), area}), 1, 2);
}

struct Sampler {
  std::string mode = "linear";
  std::string padding = "zeros";
  bool aligns_corners = false;

  // `x` [N, C, ...] at points [N, P, 1] in pixels, one tensor for each axis, as [N, P, C].
  Tensor sample(const Tensor& x, const Tensors& coordinates) const {
    Taps corners = {{Tensor::scalar<int64_t>(0), Tensor::scalar(1.0F)}};
    for (size_t axis = 0; axis < coordinates.size(); ++axis) {
      const int64_t size = x.shape()[axis + 2];
      Taps extended;
      for (const Tap& neighbour : neighbours(coordinates[axis])) {
        const Tap tap = bring_inside(neighbour, size);
        for (const Tap& corner : corners) {
          extended.push_back(
              {corner.index * Tensor::scalar(size) + tap.index, corner.weight * tap.weight});
        }
      }
      corners = std::move(extended);
    }
    const Tensor pixels = as_pixels(x);
    Tensor sum = Tensor::scalar(0.0F);
    for (const Tap& corner : corners) {
      sum =
          map(MapOp::kMultiplyAdd, gather(pixels, corner.index, 1), corner.weight, std::move(sum));
    }
    return sum;
  }

  // The indices are float32, and may lie outside the image.
  Taps neighbours(const Tensor& coordinate) const {
    if (mode == "nearest") return {{map(MapOp::kRound, coordinate), Tensor::scalar(1.0F)}};
    const Tensor low = map(MapOp::kFloor, coordinate);
    const Tensor past = coordinate - low;
    const Tensor short_of = affine(past, -1, 1);
    if (mode.ends_with("linear")) return {{low, short_of}, {low + 1, past}};
    return {{low + -1, cubic_weight(past + 1, false)},
            {low, cubic_weight(past, true)},
            {low + 1, cubic_weight(short_of, true)},
            {low + 2, cubic_weight(short_of + 1, false)}};
  }

  Tap bring_inside(Tap tap, int64_t size) const {
    const auto last = static_cast<double>(size - 1);
    if (padding == "reflection") {
      // The mirror is at the centre of the last pixel, or at its far edge.
      const double period = std::max(aligns_corners ? 2 * last : 2 * last + 2, 1.0);
      const Tensor phase = map(MapOp::kMod, tap.index, full({}, period, kFloat));
      tap.index = map(MapOp::kMin, phase, affine(phase, -1, aligns_corners ? period : period - 1));
    }
    const Tensor inside = map(MapOp::kSelect, map(MapOp::kIsNan, tap.index), Tensor::scalar(0.0F),
                              map(MapOp::kClamp, tap.index, {0, last}));
    if (padding == "zeros") {
      tap.weight = map(MapOp::kSelect, map(MapOp::kEqual, inside, tap.index), tap.weight,
                       Tensor::scalar(0.0F));
    }
    return {cast(inside, DType::kInt64), tap.weight};
  }
};

Kernel build_grid_sample(NodeReader& node) {
  const Sampler sampler{node.choice("mode", {"linear", "nearest", "cubic", "bilinear", "bicubic"}),
                        node.choice("padding_mode", {"zeros", "border", "reflection"}),
                        node.flag("align_corners", false)};
  return [sampler](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Tensor& grid = inputs[1];
    const int64_t axes = std::ssize(spatial_sizes(x.shape()));
    if (grid.rank() != x.rank() || grid.dim(0) != x.dim(0) || grid.dim(-1) != axes) {
      throw InputError("the grid must be [{}, ..., {}], with {} axes", x.dim(0), axes, x.rank());
    }
    Shape shape(grid.shape().begin() + 1, grid.shape().end() - 1);
    const Tensor points = reshape(cast(grid, kFloat), {x.dim(0), element_count(shape), axes});
    Tensors coordinates;
    for (int64_t axis = 0; axis < axes; ++axis) {
      // The grid lists the innermost axis first, from -1 to 1.
      const Tensor from_start = slice(points, 2, axes - 1 - axis, 1) + 1;
      const auto size = static_cast<double>(x.dim(axis + 2));
      coordinates.push_back(sampler.aligns_corners ? from_start * ((size - 1) / 2)
                                                   : affine(from_start, size / 2, -0.5));
    }
    shape.insert(shape.begin(), {x.dim(0), x.dim(1)});
    return single(cast(reshape(swap_axes(sampler.sample(x, coordinates), 1, 2), shape), x.dtype()));
  };
}

// Samples every tap of every window, then convolves [N, C, places, taps] by [1, taps].
class DeformConv {
 public:
  explicit DeformConv(NodeReader& node)
      : attributes_(node),
        groups_(read_count(node, "group")),
        offset_groups_(read_count(node, "offset_group")) {}

  Tensors operator()(Tensors& inputs) const {
    const Tensor& x = inputs[0];
    const Tensor& weight = inputs[1];
    const Shape kernel = attributes_.kernel_of(weight);
    const Window window = attributes_.window_over(x.shape(), kernel);
    Shape shape = windowed_shape(x.shape(), kernel, window);
    if (x.dim(1) % offset_groups_ != 0) {
      throw InputError("{} channels do not divide into {} offset groups", x.dim(1), offset_groups_);
    }
    const int64_t channels = x.dim(1) / offset_groups_;
    const int64_t axes = std::ssize(kernel);
    const int64_t taps = element_count(kernel);
    const Tensor mask = optional_input(inputs, 4);
    const Shape places = spatial_sizes(shape);

    Tensors parts;
    for (int64_t group = 0; group < offset_groups_; ++group) {
      const Tensor offsets = per_tap("offset", inputs[2], shape, taps, axes, group);
      Tensors coordinates;
      for (int64_t axis = 0; axis < axes; ++axis) {
        const Tensor regular = reshape(tap_coordinates(places, kernel, window, axis), {-1, 1});
        coordinates.push_back(slice(offsets, 2, axis, 1) + cast(regular, kFloat));
      }
      Tensor part = Sampler().sample(slice(x, 1, group * channels, channels), coordinates);
      if (mask.defined()) part = std::move(part) * per_tap("mask", mask, shape, taps, 1, group);
      parts.push_back(std::move(part));
    }
    const Tensor columns = reshape(swap_axes(cast(concatenate(parts, 2), x.dtype()), 1, 2),
                                   {x.dim(0), x.dim(1), element_count(places), taps});
    shape[1] = weight.dim(0);
    return single(reshape(
        conv(columns, reshape(weight, {weight.dim(0), weight.dim(1), 1, taps}),
             {{1, 1}, {1, 1}, {0, 0}, {0, 0}}, groups_, {.bias = optional_input(inputs, 3)}),
        shape));
  }

 private:
  // One group of [N, groups * taps * width, places...], as [N, places * taps, width].
  Tensor per_tap(const char* role, const Tensor& values, Shape expected, int64_t taps,
                 int64_t width, int64_t group) const {
    expected[1] = offset_groups_ * taps * width;
    if (values.shape() != expected) {
      throw InputError("the {} must have shape {}", role, to_string(expected));
    }
    const int64_t places = element_count(spatial_sizes(expected));
    const Tensor part = cast(slice(values, 1, group * taps * width, taps * width), kFloat);
    return reshape(swap_axes(reshape(part, {expected[0], taps * width, places}), 1, 2),
                   {expected[0], places * taps, width});
  }

  WindowAttributes attributes_;
  int64_t groups_;
  int64_t offset_groups_;
};

class RoiAlign {
 public:
  explicit RoiAlign(NodeReader& node)
      : takes_maximum_(node.choice("mode", {"avg", "max"}) == "max"),
        is_half_pixel_(node.opset() >= 16 &&
                       node.choice("coordinate_transformation_mode",
                                   {"half_pixel", "output_half_pixel"}) == "half_pixel"),
        height_(read_count(node, "output_height")),
        width_(read_count(node, "output_width")),
        samples_per_bin_(node.get<int64_t>("sampling_ratio", 0)),
        scale_(node.get("spatial_scale", 1.0F)) {}

  Tensors operator()(Tensors& inputs) const {
    const Tensor& x = inputs[0];
    const int64_t count = inputs[2].size();
    if (x.rank() != 4 || inputs[1].shape() != Shape{count, 4}) {
      throw InputError("the inputs must be [N, C, H, W], [regions, 4] and [regions]");
    }
    const std::vector<float> boxes = inputs[1].to_vector<float>();
    const std::vector<int64_t> images = inputs[2].to_vector<int64_t>();
    const Tensor pixels = as_pixels(x);
    Tensors regions = {Tensor::empty({0, height_, width_, x.dim(1)}, kFloat, x.device())};
    for (int64_t region = 0; region < count; ++region) {
      if (images[region] < 0 || images[region] >= x.dim(0)) {
        throw InputError("batch index {} is outside a batch of {}", images[region], x.dim(0));
      }
      const float* box = &boxes[region * 4];
      const Tap rows = taps_along(box[1], box[3], height_, x.dim(2));
      const Tap columns = taps_along(box[0], box[2], width_, x.dim(3));
      const auto outer = [](const Tensor& table) { return unsqueeze(unsqueeze(table, 2), 2); };
      const Tensor indices = outer(rows.index) * Tensor::scalar(x.dim(3)) + columns.index;
      // [1, height, its taps, width, its taps, C]
      const Tensor terms = take(slice(pixels, 0, images[region], 1), indices, 1) *
                           unsqueeze(outer(rows.weight) * columns.weight, 4);
      regions.push_back(
          reduce(takes_maximum_ ? ReduceOp::kMax : ReduceOp::kSum, terms, {2, 4}, false));
    }
    return single(cast(permute(concatenate(regions, 0), {0, 3, 1, 2}), x.dtype()));
  }

 private:
  // Tables [bins, 2 * samples] of the two neighbours of each sample.
  Tap taps_along(float from, float to, int64_t bins, int64_t size) const {
    const float shift = is_half_pixel_ ? 0.5F : 0.0F;
    const float start = from * scale_ - shift;
    const float length = to * scale_ - shift - start;
    const float bin = (is_half_pixel_ ? length : std::max(length, 1.0F)) / static_cast<float>(bins);
    const float samples =
        samples_per_bin_ > 0 ? static_cast<float>(samples_per_bin_) : std::ceil(bin);
    if (!std::isfinite(bin) || samples * static_cast<float>(bins) > kMostSamples) {
      throw InputError("the region from {} to {} needs too many samples", from, to);
    }
    if (samples < 1) return {full({bins, 1}, 0, DType::kInt64), full({bins, 1}, 0, kFloat)};

    const auto count = static_cast<int64_t>(samples);
    std::vector<int64_t> indices;
    std::vector<float> weights;
    for (int64_t place = 0; place < bins; ++place) {
      for (int64_t sample = 0; sample < count; ++sample) {
        const float wanted = start + static_cast<float>(place) * bin +
                             (static_cast<float>(sample) + 0.5F) * bin / samples;
        const float inside = std::max(std::min(wanted, static_cast<float>(size - 1)), 0.0F);
        const auto low = static_cast<int64_t>(inside);
        const float past = inside - static_cast<float>(low);
        float share = takes_maximum_ ? 1 : 1 / samples;
        if (wanted < -1 || wanted > static_cast<float>(size)) share = 0;
        indices.insert(indices.end(), {low, std::min(low + 1, size - 1)});
        weights.insert(weights.end(), {share * (1 - past), share * past});
      }
    }
    return {Tensor::of({bins, 2 * count}, indices), Tensor::of({bins, 2 * count}, weights)};
  }

  static constexpr float kMostSamples = 4096;  // along one axis

  bool takes_maximum_;
  bool is_half_pixel_;
  int64_t height_;
  int64_t width_;
  int64_t samples_per_bin_;
  float scale_;
};

}  // namespace

OperatorTable sampling_operators() {
  return {
      {"DeformConv", [](NodeReader& node) { return DeformConv(node); }},
      {"GridSample", build_grid_sample},
      {"RoiAlign", [](NodeReader& node) { return RoiAlign(node); }},
  };
}

}  // namespace wring
