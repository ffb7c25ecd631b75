// Operators that lay out a new tensor from pieces, with no arithmetic on the elements.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

Kernel build_concat(NodeReader& node) {
  const auto axis = node.require<int64_t>("axis");
  return [=](Tensors& inputs) { return single(concatenate(inputs, axis)); };
}

Kernel build_tile(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    Tensor x = std::move(inputs[0]);
    const std::vector<int64_t> repeats = inputs[1].to_vector<int64_t>();
    if (std::ssize(repeats) != x.rank() ||
        std::ranges::any_of(repeats, [](int64_t count) { return count < 0; })) {
      throw InputError("it needs one count of 0 or more for each axis");
    }
    Shape interleaved;
    Shape tiled;
    for (int64_t axis = 0; axis < std::ssize(repeats); ++axis) {
      const int64_t size = x.dim(2 * axis);
      x = unsqueeze(x, 2 * axis);
      interleaved.insert(interleaved.end(), {repeats[axis], size});
      tiled.push_back(element_count({repeats[axis], size}));
    }
    return single(reshape(broadcast_to(x, interleaved), tiled));
  };
}

enum class Border : uint8_t { kEdge, kReflect, kWrap };

// The element of an axis of `size` that stands at `position`, which may be outside it.
int64_t border_index(Border border, int64_t position, int64_t size) {
  if (border == Border::kEdge || size == 1) return std::clamp<int64_t>(position, 0, size - 1);
  const int64_t period = border == Border::kWrap ? size : 2 * (size - 1);
  const int64_t phase = (position % period + period) % period;
  return phase < size ? phase : period - phase;
}

Tensor pad_from_border(Tensor x, Border border, int64_t axis, int64_t before, int64_t after) {
  const int64_t first = std::max<int64_t>(-before, 0);
  const int64_t size = x.dim(axis) - first - std::max<int64_t>(-after, 0);
  x = slice(x, axis, first, size);
  before = std::max<int64_t>(before, 0);
  after = std::max<int64_t>(after, 0);
  if (before == 0 && after == 0) return x;
  if (size == 0) throw InputError("axis {} has no elements to pad with", axis);
  Tensor indices = Tensor::empty({before + size + after}, DType::kInt64);
  int64_t position = -before;
  for (int64_t& index : indices.mutable_values<int64_t>()) {
    index = border_index(border, position++, size);
  }
  return take(x, indices, axis);
}

struct Padding {
  std::vector<int64_t> before;
  std::vector<int64_t> after;
};

Padding read_padding(const Tensors& inputs) {
  const int64_t rank = inputs[0].rank();
  const std::vector<int64_t> pads = inputs[1].to_vector<int64_t>();
  const Tensor given_axes = optional_input(inputs, 3);
  const auto axes = given_axes.defined() ? given_axes.to_vector<int64_t>() : all_axes(inputs[0]);
  if (pads.size() != 2 * axes.size()) {
    throw InputError("{} pads for {} axes; it needs two for each", pads.size(), axes.size());
  }
  Padding padding{Shape(rank, 0), Shape(rank, 0)};
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t axis = normalize_axis(axes[i], rank);
    padding.before[axis] = pads[i];
    padding.after[axis] = pads[axes.size() + i];
  }
  return padding;
}

Tensors pad_with_constant(Tensors& inputs) {
  const Padding padding = read_padding(inputs);
  const Tensor given = optional_input(inputs, 2);
  const bool has_value = given.defined() && given.size() != 0;
  const Tensor value = has_value ? reshape(given, {}) : full({}, 0, inputs[0].dtype());
  return single(pad(inputs[0], padding.before, padding.after, value));
}

Kernel build_pad(NodeReader& node) {
  const std::string mode = node.choice("mode", {"constant", "edge", "reflect", "wrap"});
  if (mode == "constant") return pad_with_constant;
  Border border = Border::kEdge;
  if (mode == "reflect") border = Border::kReflect;
  if (mode == "wrap") border = Border::kWrap;
  return [=](Tensors& inputs) {
    const Padding padding = read_padding(inputs);
    Tensor x = std::move(inputs[0]);
    for (int64_t axis = 0; axis < std::ssize(padding.before); ++axis) {
      x = pad_from_border(std::move(x), border, axis, padding.before[axis], padding.after[axis]);
    }
    return single(std::move(x));
  };
}

int64_t read_block_size(NodeReader& node) {
  const auto block = node.require<int64_t>("blocksize");
  if (block < 1) node.refuse("blocksize", "must be positive");
  return block;
}

void require_images(const Tensor& x) {
  if (x.rank() != 4) throw InputError("the input must be [N, C, H, W]");
}

Kernel build_depth_to_space(NodeReader& node) {
  const int64_t block = read_block_size(node);
  const bool blocks_outermost = node.choice("mode", {"DCR", "CRD"}) == "DCR";
  return [=](Tensors& inputs) {
    require_images(inputs[0]);
    const Shape& in = inputs[0].shape();
    const int64_t channels = in[1] / block / block;
    const Tensor spread =
        blocks_outermost
            ? permute(reshape(inputs[0], {in[0], block, block, channels, in[2], in[3]}),
                      {0, 3, 4, 1, 5, 2})
            : permute(reshape(inputs[0], {in[0], channels, block, block, in[2], in[3]}),
                      {0, 1, 4, 2, 5, 3});
    return single(reshape(spread, {in[0], channels, in[2] * block, in[3] * block}));
  };
}

Kernel build_space_to_depth(NodeReader& node) {
  const int64_t block = read_block_size(node);
  return [=](Tensors& inputs) {
    require_images(inputs[0]);
    const Shape& in = inputs[0].shape();
    const int64_t height = in[2] / block;
    const int64_t width = in[3] / block;
    const Tensor blocks = reshape(inputs[0], {in[0], in[1], height, block, width, block});
    return single(reshape(permute(blocks, {0, 3, 5, 1, 2, 4}),
                          {in[0], in[1] * block * block, height, width}));
  };
}

int64_t range_length(const Tensor& start, const Tensor& limit, const Tensor& delta) {
  // long double holds every int64, so that the difference is exact.
  const auto exact = [](const Tensor& x) -> long double {
    if (is_floating(x.dtype())) return x.item<double>();
    return x.item<int64_t>();
  };
  const double steps = static_cast<double>(exact(limit) - exact(start)) / delta.item<double>();
  if (!std::isfinite(steps) || steps >= 0x1p62) {
    throw InputError("the range from {} to {} in steps of {} has no end", start.item<double>(),
                     limit.item<double>(), delta.item<double>());
  }
  return static_cast<int64_t>(std::ceil(std::max(steps, 0.0)));
}

Kernel build_range(NodeReader& node) {
  node.find<int64_t>("stash_type");  // the least precision to work in; float64 satisfies any
  return [](Tensors& inputs) {
    const DType dtype = inputs[0].dtype();
    const DType wide = is_floating(dtype) ? DType::kFloat64 : DType::kInt64;
    Tensor steps = cast(iota(range_length(inputs[0], inputs[1], inputs[2])), wide);
    const Tensor start = cast(reshape(inputs[0], {}), wide);
    const Tensor delta = cast(reshape(inputs[2], {}), wide);
    return single(cast(std::move(steps) * delta + start, dtype));
  };
}

Kernel build_constant_of_shape(NodeReader& node) {
  const auto given = node.get<Tensor>("value", Tensor::scalar(0.0F));
  if (given.size() != 1) node.refuse("value", "must have one element");
  return [value = reshape(given, {})](Tensors& inputs) {
    return single(broadcast_to(value, inputs[0].to_vector<int64_t>()));
  };
}

}  // namespace

OperatorTable assembly_operators() {
  return {
      {"Concat", build_concat},
      {"ConstantOfShape", build_constant_of_shape},
      {"DepthToSpace", build_depth_to_space},
      {"Pad", build_pad},
      {"Range", build_range},
      {"SpaceToDepth", build_space_to_depth},
      {"Tile", build_tile},
  };
}

}  // namespace wring
