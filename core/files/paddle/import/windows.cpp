// Convolution, pooling and resizing, which slide over the spatial axes.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"

namespace wring::paddle {
namespace {

constexpr int64_t kLargestWindow = int64_t{1} << 24U;

enum Padding : uint8_t { kExplicit, kSame, kValid };

Padding padding_of(OperatorReader& op) {
  return static_cast<Padding>(op.choice("padding_algorithm", {"EXPLICIT", "SAME", "VALID"}));
}

int64_t spatial_axes(OperatorReader& op, const char* slot) {
  if (op.rank(slot) < 3) op.refuse(fmt::format("an input of rank {}", op.rank(slot)));
  return op.rank(slot) - 2;
}

// `count` numbers, none below `least`.
Integers checked(const Integers& values, const char* name, int64_t count, int64_t least) {
  const auto is_possible = [&](int64_t value) { return value >= least && value <= kLargestWindow; };
  if (std::ssize(values) != count || !std::ranges::all_of(values, is_possible)) {
    throw InputError("its {} [{}] do not suit its input; export the model again", name,
                     fmt::join(values, ", "));
  }
  return values;
}

Integers per_axis(OperatorReader& op, const char* name, int64_t axes, int64_t fallback) {
  return checked(op.integers(name, Integers(axes, fallback)), name, axes, fallback);
}

// In ONNX's order. Paddle gives one number an axis, or a pair.
Integers explicit_pads(OperatorReader& op, int64_t axes) {
  const Integers given = op.integers("paddings", Integers(axes, 0));
  Integers pads(2 * axes, 0);
  if (padding_of(op) != kExplicit) return pads;
  const int64_t each = std::ssize(given) == axes ? 1 : 2;
  checked(given, "paddings", each * axes, 0);
  for (int64_t axis = 0; axis < axes; ++axis) {
    pads[axis] = given[each * axis];
    pads[axes + axis] = given[each * axis + each - 1];
  }
  return pads;
}

Attributes window_attributes(OperatorReader& op, int64_t axes) {
  Attributes attributes{{"strides", per_axis(op, "strides", axes, 1)},
                        {"pads", explicit_pads(op, axes)}};
  if (padding_of(op) == kSame) {
    attributes.erase("pads");
    attributes["auto_pad"] = std::string("SAME_UPPER");
  }
  return attributes;
}

// SAME padding overrides the dilations.
Attributes convolution_attributes(OperatorReader& op, int64_t axes) {
  Attributes attributes = window_attributes(op, axes);
  const Integers dilations = per_axis(op, "dilations", axes, 1);
  attributes["dilations"] = padding_of(op) == kSame ? Integers(axes, 1) : dilations;
  attributes["group"] = per_axis(op, "groups", 1, 1)[0];
  if (op.rank("Filter") != axes + 2) op.refuse("a filter whose rank is not its input's");
  const Shape filter = op.value("Filter").shape;
  if (std::ranges::all_of(filter, [](int64_t size) { return size > 0; })) {
    attributes["kernel_shape"] = Integers(filter.begin() + 2, filter.end());
  }
  return attributes;
}

void convolution(OperatorReader& op) {
  const int64_t axes = spatial_axes(op, "Input");
  const std::string x = op.channels_first(op.input("Input"), axes + 2);
  const std::string y = op.node("Conv", {x, op.input("Filter")}, convolution_attributes(op, axes));
  op.output(op.channels_back(y, axes + 2));
}

// Paddle pads a transposed convolution as it would a plain one of the same input.
Integers same_pads_of_transposed(OperatorReader& op, const Integers& strides) {
  const int64_t axes = std::ssize(strides);
  Integers pads(2 * axes);
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t size =
        op.translation().fixed_size(op.value("Input"), axis + (op.is_channels_last() ? 1 : 2));
    if (size < 0 && strides[axis] > 1) op.refuse("SAME padding of an input of dynamic size");
    const int64_t last_step = size < 0 ? 1 : (size - 1) % strides[axis] + 1;
    const int64_t total = std::max(op.value("Filter").shape[axis + 2], last_step) - last_step;
    pads[axis] = total / 2;
    pads[axes + axis] = total - total / 2;
  }
  return pads;
}

void transposed_convolution(OperatorReader& op) {
  const int64_t axes = spatial_axes(op, "Input");
  Attributes attributes = convolution_attributes(op, axes);
  const Integers strides = per_axis(op, "strides", axes, 1);
  if (attributes.erase("auto_pad") > 0) attributes["pads"] = same_pads_of_transposed(op, strides);
  // A given size is cut from the largest that the strides allow.
  const bool has_size = op.list_size("output_size") > 0;
  Integers extra = per_axis(op, "output_padding", axes, 0);
  for (int64_t axis = 0; has_size && axis < axes; ++axis) extra[axis] = strides[axis] - 1;
  attributes["output_padding"] = extra;
  std::string y = op.channels_first(op.input("Input"), axes + 2);
  y = op.node("ConvTranspose", {y, op.input("Filter")}, attributes);
  if (has_size) {
    y = op.node("Slice", {y, op.constant(Integers(axes, 0)), op.list("output_size"),
                          op.constant(range(2, axes + 2))});
  }
  op.output(op.channels_back(y, axes + 2));
}

// Window i of `count` spans floor(i * size / count) up to ceil((i + 1) * size / count). Each is
// gathered at one common length, by repeating its last element, which a mean gives no weight.
std::string pool_axis_adaptively(OperatorReader& op, const std::string& x, int64_t rank,
                                 int64_t axis, int64_t count, bool is_max) {
  const auto whole = [&](int64_t value) { return op.constant(Tensor::scalar(value)); };
  const auto reduced = [&](const char* type, const std::string& input, int64_t along, bool keeps) {
    return op.node(type, {input}, {{"axes", Integers{along}}, {"keepdims", int64_t{keeps}}});
  };
  if (count == 1) return reduced(is_max ? "ReduceMax" : "ReduceMean", x, axis, true);

  const std::string size = op.squeeze(op.sizes(x, axis, axis + 1), {0});
  const std::string windows = op.node("Range", {whole(0), whole(count), whole(1)});
  const std::string scaled = op.node("Mul", {op.unsqueeze(windows, {1}), size});
  const std::string firsts = op.node("Div", {scaled, whole(count)});
  const std::string lasts =
      op.node("Div", {op.node("Sub", {op.node("Add", {scaled, size}), whole(1)}), whole(count)});
  const std::string longest = op.node("Add", {op.node("Div", {size, whole(count)}), whole(2)});
  const std::string places =
      op.node("Add", {firsts, op.node("Range", {whole(0), longest, whole(1)})});
  const std::string gathered =
      op.node("Gather", {x, op.node("Min", {places, lasts})}, {{"axis", axis}});
  if (is_max) return reduced("ReduceMax", gathered, axis + 1, false);

  std::string weights = op.cast(op.node("LessOrEqual", {places, lasts}), op.result().dtype);
  weights = op.node("Div", {weights, op.node("ReduceSum", {weights, op.constant(Integers{1})})});
  weights = op.unsqueeze(weights, range(2, rank - axis + 1));
  return op.node("ReduceSum",
                 {op.node("Mul", {gathered, weights}), op.constant(Integers{axis + 1})},
                 {{"keepdims", int64_t{0}}});
}

std::string pool_adaptively(OperatorReader& op, std::string x, const Integers& counts,
                            bool is_max) {
  const int64_t axes = std::ssize(counts);
  Integers window;
  for (int64_t axis = 0; axis < axes; ++axis) {
    const int64_t size =
        op.translation().fixed_size(op.value(), axis + (op.is_channels_last() ? 1 : 2));
    if (size > 0 && size % counts[axis] == 0) window.push_back(size / counts[axis]);
  }
  if (std::ssize(window) == axes) {
    return op.node(is_max ? "MaxPool" : "AveragePool", {x},
                   {{"kernel_shape", window}, {"strides", window}});
  }
  for (int64_t axis = 0; axis < axes; ++axis) {
    x = pool_axis_adaptively(op, x, axes + 2, axis + 2, counts[axis], is_max);
  }
  return x;
}

void pool(OperatorReader& op) {
  const int64_t axes = spatial_axes(op, "X");
  const bool is_max = op.choice("pooling_type", {"max", "avg"}) == 0;
  const bool is_adaptive = op.flag("adaptive");
  const Integers window = op.integers({"kernel_size", "ksize"});
  op.ignore({"strides", "paddings", "padding_algorithm", "ceil_mode", "exclusive"});
  std::string y = op.channels_first(op.input(), axes + 2);
  if (op.flag("global_pooling") || (is_adaptive && window == Integers(axes, 1))) {
    y = op.node(is_max ? "GlobalMaxPool" : "GlobalAveragePool", {y});
  } else if (is_adaptive) {
    y = pool_adaptively(op, y, checked(window, "sizes", axes, 1), is_max);
  } else {
    Attributes attributes = window_attributes(op, axes);
    attributes["kernel_shape"] = checked(window, "sizes", axes, 1);
    attributes["ceil_mode"] = int64_t{op.flag("ceil_mode") && padding_of(op) != kSame};
    if (!is_max) attributes["count_include_pad"] = int64_t{!op.flag("exclusive", true)};
    y = op.node(is_max ? "MaxPool" : "AveragePool", {y}, attributes);
  }
  op.output(op.channels_back(y, axes + 2));
}

Attributes resize_attributes(OperatorReader& op) {
  const size_t method =
      op.choice("interp_method", {"nearest", "bicubic", "linear", "bilinear", "trilinear"});
  const bool aligns_corners = op.flag("align_corners", true);
  const bool uses_centres = op.integer("align_mode", 1) == 0;
  std::string coordinates = "asymmetric";
  if (method == 1 || (method > 1 && uses_centres)) coordinates = "pytorch_half_pixel";
  if (aligns_corners) coordinates = "align_corners";
  Attributes attributes{{"coordinate_transformation_mode", coordinates},
                        {"mode", std::string(method == 1 ? "cubic" : "linear")}};
  if (method == 0) {
    attributes["mode"] = std::string("nearest");
    attributes["nearest_mode"] = std::string(aligns_corners ? "round_prefer_ceil" : "floor");
  }
  return attributes;
}

// One for each spatial axis, or none.
std::vector<float> resize_factors(OperatorReader& op, int64_t axes) {
  std::vector<double> given = op.reals({"Scale", "scale"});
  if (given.empty() || !(given[0] > 0)) return {};
  if (given.size() == 1) given.resize(axes, given[0]);
  const auto is_possible = [](double factor) { return factor > 0 && factor <= kLargestWindow; };
  if (std::ssize(given) != axes || !std::ranges::all_of(given, is_possible)) {
    op.refuse(fmt::format("the scale [{}]", fmt::join(given, ", ")));
  }
  return {given.begin(), given.end()};
}

void resize(OperatorReader& op) {
  const int64_t axes = spatial_axes(op, "X");
  const std::string x = op.channels_first(op.input(), axes + 2);
  std::vector<float> factors = resize_factors(op, axes);
  const Integers stated{op.integer("out_d", 0), op.integer("out_h", 0), op.integer("out_w", 0)};
  // Otherwise the ratio of the whole sizes places the samples, and not the factor.
  const bool samples_by_factor =
      std::ranges::all_of(factors, [](float factor) { return factor == std::floor(factor); }) ||
      (!op.flag("align_corners", true) && (op.is_pir() || op.source().type.ends_with("_v2")));

  std::string sizes;
  if (const Keys given{"SizeTensor", "OutSize"}; op.has(given)) {
    sizes = op.list(given);
  } else if (factors.empty()) {
    const Integers last(stated.end() - std::min<int64_t>(axes, 3), stated.end());
    sizes = op.constant(checked(last, "sizes", axes, 1));
  } else if (!samples_by_factor) {
    const std::string old_sizes = op.cast(op.sizes(x, 2, axes + 2), DType::kFloat32);
    sizes = op.cast(op.node("Mul", {old_sizes, op.constant(Tensor::of(factors))}), DType::kInt64);
  }
  Names inputs{x, "", ""};
  if (sizes.empty()) {
    factors.insert(factors.begin(), 2, 1.0F);
    inputs[2] = op.constant(Tensor::of(factors));
  } else {
    inputs.push_back(op.node("Concat", {op.sizes(x, 0, 2), sizes}, {{"axis", int64_t{0}}}));
  }
  op.output(op.channels_back(op.node("Resize", inputs, resize_attributes(op)), axes + 2));
}

void pixel_shuffle(OperatorReader& op) {
  const int64_t factor = checked(op.integers("upscale_factor", {1}), "factors", 1, 1)[0];
  const std::string y = op.node("DepthToSpace", {op.channels_first(op.input(), 4)},
                                {{"blocksize", factor}, {"mode", std::string("CRD")}});
  op.output(op.channels_back(y, 4));
}

constexpr Rule kWindowRules[] = {
    {"bicubic_interp_v2", "bicubic_interp X OutSize SizeTensor Scale", resize},
    {"bilinear_interp", "", resize},
    {"bilinear_interp_v2", "bilinear_interp X OutSize SizeTensor Scale", resize},
    {"conv2d", "conv2d Input Filter", convolution, "Output"},
    {"conv2d_transpose", "conv2d_transpose Input Filter output_size", transposed_convolution,
     "Output"},
    {"conv3d", "conv3d Input Filter", convolution, "Output"},
    {"conv3d_transpose", "conv3d_transpose Input Filter", transposed_convolution, "Output"},
    {"depthwise_conv2d", "depthwise_conv2d Input Filter", convolution, "Output"},
    {"depthwise_conv2d_transpose", "depthwise_conv2d_transpose Input Filter output_size",
     transposed_convolution, "Output"},
    {"linear_interp_v2", "linear_interp X OutSize SizeTensor Scale", resize},
    {"max_pool2d_with_index", "max_pool2d_with_index", pool},
    {"nearest_interp", "", resize},
    {"nearest_interp_v2", "nearest_interp X OutSize SizeTensor Scale", resize},
    {"pixel_shuffle", "pixel_shuffle", pixel_shuffle},
    {"pool2d", "pool2d X kernel_size", pool},
    {"pool3d", "pool3d", pool},
};

}  // namespace

Rules window_rules() { return kWindowRules; }

}  // namespace wring::paddle
