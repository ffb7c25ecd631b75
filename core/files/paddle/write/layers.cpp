#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"
#include "core/graph/layer.h"
#include "core/tensor/layout.h"

namespace wring::paddle::writing {
namespace {

// Paddle's windows have two or three axes. Signals become images of height 1.
const Shape kHeightAxis{2};

Value as_image(Builder& builder, const Value& x, size_t axes) {
  return axes == 1 ? unsqueezed(builder, x, kHeightAxis) : x;
}

Value as_before(Builder& builder, const Value& image, size_t axes) {
  return axes == 1 ? squeezed(builder, image, kHeightAxis) : image;
}

// A value for each axis of Paddle's window; `neutral` for those that the node leaves out.
Shape for_each_axis(Shape values, size_t axes, int64_t neutral) {
  values.resize(axes, neutral);
  if (axes == 1) values.insert(values.begin(), neutral);
  return values;
}

bool all_are(const Shape& values, int64_t wanted) {
  return std::ranges::count(values, wanted) == std::ssize(values);
}

struct Window {
  size_t axes;  // in the node; the vectors have Paddle's number
  Shape kernel;
  Shape strides;
  Shape dilations;
  Shape before;
  Shape after;
  bool pads_by_size = false;

  std::string dimensions() const { return axes == 3 ? "3d" : "2d"; }

  Attributes attributes() const {
    Shape paddings;
    for (size_t i = 0; i < before.size(); ++i) {
      paddings.push_back(before[i]);
      if (before != after) paddings.push_back(after[i]);
    }
    return {{"strides", narrow(strides)},
            {"paddings", narrow(paddings)},
            {"padding_algorithm", pads_by_size ? "SAME" : "EXPLICIT"},
            {"data_format", axes == 3 ? "NCDHW" : "NCHW"}};
  }
};

// Paddle's SAME puts the odd element after, and forgets dilations.
void pad_to_same_size(Window& window, bool odd_one_after) {
  if (all_are(window.strides, 1)) {
    for (size_t i = 0; i < window.kernel.size(); ++i) {
      const int64_t total = (window.kernel[i] - 1) * window.dilations[i];
      window.before[i] = (total + (odd_one_after ? 0 : 1)) / 2;
      window.after[i] = total - window.before[i];
    }
  } else if (odd_one_after && all_are(window.dilations, 1)) {
    window.pads_by_size = true;
  } else {
    throw InputError("with strides takes auto_pad only as SAME_UPPER, without dilations");
  }
}

Window read_window(const Node& node, const Shape& kernel) {
  const size_t axes = kernel.size();
  if (axes < 1 || axes > 3) throw InputError("needs one, two or three spatial axes");
  Shape pads = node.integers("pads");
  pads.resize(2 * axes);
  const auto middle = pads.begin() + static_cast<int64_t>(axes);
  Window window{axes,
                for_each_axis(kernel, axes, 1),
                for_each_axis(node.integers("strides"), axes, 1),
                for_each_axis(node.integers("dilations"), axes, 1),
                for_each_axis({pads.begin(), middle}, axes, 0),
                for_each_axis({middle, pads.end()}, axes, 0)};
  const std::string rule = node.text("auto_pad", "NOTSET");
  if (rule.starts_with("SAME")) pad_to_same_size(window, rule == "SAME_UPPER");
  return window;
}

Shape filter_shape(const Builder& builder) {
  const Shape shape = builder.shape(builder.node().input(1)).value_or(Shape{});
  if (shape.size() < 3 || std::ranges::count(shape, -1) > 0) {
    throw InputError("needs filters of a fixed shape");
  }
  return shape;
}

Value filters(Builder& builder, size_t axes) {
  const Arrangement image{"image", [](const Tensor& x) { return unsqueeze(x, 2); }, {0, 1, 3}};
  const std::optional<Value> stored =
      axes == 1 ? arranged_weights(builder, 1, image) : std::nullopt;
  return stored ? *stored : as_image(builder, builder.input(1), axes);
}

Value convolve(Builder& builder, const std::string& type, const Window& window,
               Attributes attributes) {
  attributes.merge(window.attributes());
  attributes["dilations"] = narrow(window.dilations);
  attributes["groups"] = narrow(builder.node().integer("group", 1));
  const Value x = as_image(builder, builder.input(0), window.axes);
  Value y = builder.emit(
      {type, {{"Input", x}, {"Filter", filters(builder, window.axes)}}, attributes, "Output"},
      x.dtype, std::ssize(window.kernel) + 2);
  if (builder.has_input(2)) y = along(builder, "elementwise_add", y, builder.input(2), 1);
  return as_before(builder, y, window.axes);
}

Values write_conv(Builder& builder) {
  const Shape shape = filter_shape(builder);
  const Window window = read_window(builder.node(), {shape.begin() + 2, shape.end()});
  const bool is_depthwise =
      window.axes < 3 && shape[1] == 1 && builder.node().integer("group", 1) > 1;
  return {convolve(builder, is_depthwise ? "depthwise_conv2d" : "conv" + window.dimensions(),
                   window, {})};
}

Values write_conv_transpose(Builder& builder) {
  const Node& node = builder.node();
  if (node.text("auto_pad", "NOTSET").starts_with("SAME")) throw InputError("needs explicit pads");
  const Shape shape = filter_shape(builder);
  const Window window = read_window(node, {shape.begin() + 2, shape.end()});
  const Shape extra = for_each_axis(node.integers("output_padding"), window.axes, 0);
  return {convolve(builder, "conv" + window.dimensions() + "_transpose", window,
                   {{"output_padding", narrow(all_are(extra, 0) ? Shape{} : extra)},
                    {"output_size", narrow(Shape{})}})};
}

// ONNX drops a last window that would start in the padding, and Paddle keeps it.
bool rounds_up(const Builder& builder, const Window& window) {
  if (builder.node().integer("ceil_mode", 0) == 0 || window.pads_by_size) return false;
  for (size_t i = 0; i < window.kernel.size(); ++i) {
    if (window.after[i] + window.strides[i] > window.kernel[i]) {
      throw InputError("has a ceil_mode whose last window may start in the padding");
    }
  }
  return true;
}

Value pool(Builder& builder, const std::string& kind, const Window& window, Attributes attributes) {
  attributes.merge(window.attributes());
  attributes.merge(Attributes{{"pooling_type", kind},
                              {"ksize", narrow(window.kernel)},
                              {"adaptive", false},
                              {"global_pooling", false},
                              {"ceil_mode", false},
                              {"exclusive", true}});
  const Value x = as_image(builder, builder.input(0), window.axes);
  return as_before(builder, unary(builder, "pool" + window.dimensions(), x, attributes),
                   window.axes);
}

Definition pooling(const std::string& op, const std::string& kind) {
  const auto write = [=](Builder& builder) -> Values {
    const Window window = read_window(builder.node(), builder.node().integers("kernel_shape"));
    if (!all_are(window.dilations, 1)) throw InputError("has dilations");
    const bool counts_padding = builder.node().integer("count_include_pad", 0) != 0;
    if (counts_padding && (window.pads_by_size || window.before != window.after)) {
      throw InputError("counts padding that is not the same on both sides");
    }
    return {pool(builder, kind, window,
                 {{"ceil_mode", rounds_up(builder, window)},
                  {"exclusive", !counts_padding || all_are(window.before, 0)}})};
  };
  return {op,
          write,
          {"auto_pad", "ceil_mode", "count_include_pad", "dilations", "kernel_shape", "pads",
           "storage_order", "strides"}};
}

Definition global_pooling(const std::string& op, const std::string& kind) {
  return {op, [=](Builder& builder) -> Values {
            const Shape kernel(std::max<int64_t>(known_rank(builder.input(0)) - 2, 0), 1);
            return {pool(builder, kind, read_window(builder.node(), kernel),
                         {{"global_pooling", true}})};
          }};
}

Value product(Builder& builder, const Value& x, const Value& y, bool transposes_x,
              bool transposes_y) {
  return builder.emit(
      {"matmul_v2", {{"X", x}, {"Y", y}}, {{"trans_x", transposes_x}, {"trans_y", transposes_y}}},
      x.dtype, builder.result_rank());
}

Values write_matmul(Builder& builder) {
  return {product(builder, builder.input(0), builder.input(1), false, false)};
}

// Paddle's passes fuse and quantize a product only if its weights are stored inputs first.
Values write_gemm(Builder& builder) {
  const Node& node = builder.node();
  const bool transposes = transposes_operand(node, 1);
  const Arrangement swapped{
      "transposed", [](const Tensor& x) { return swap_axes(x, 0, 1); }, {1, 0}};
  const std::optional<Value> stored =
      transposes ? arranged_weights(builder, 1, swapped) : std::nullopt;
  Value y = product(builder, builder.input(0), stored ? *stored : builder.input(1),
                    transposes_operand(node, 0), transposes && !stored);
  y = affine(builder, y, node.real("alpha", 1), 0);
  if (!builder.has_input(2)) return {y};
  const Value bias = affine(builder, builder.input(2), node.real("beta", 1), 0);
  return {binary(builder, "elementwise_add", y, bias)};
}

Values write_batch_norm(Builder& builder) {
  const Node& node = builder.node();
  if (node.integer("training_mode", 0) != 0) throw InputError("is in training mode");
  const Value x = builder.input(0);
  const Value mean = builder.input(3);
  const Value variance = builder.input(4);
  return {builder.emit({"batch_norm",
                        {{"X", x},
                         {"Scale", builder.input(1)},
                         {"Bias", builder.input(2)},
                         {"Mean", mean},
                         {"Variance", variance}},
                        {{"epsilon", node.real("epsilon", 1e-5F)},
                         {"momentum", node.real("momentum", 0.9F)},
                         {"data_layout", "NCHW"},
                         {"is_test", true},
                         {"use_global_stats", true},
                         {"trainable_statistics", false}},
                        "Y",
                        {"SavedMean", "SavedVariance"},
                        {{"MeanOut", mean}, {"VarianceOut", variance}}},
                       x.dtype, x.rank)};
}

Values write_instance_norm(Builder& builder) {
  const Value x = builder.input(0);
  return {builder.emit({"instance_norm",
                        {{"X", x}, {"Scale", builder.input(1)}, {"Bias", builder.input(2)}},
                        {{"epsilon", builder.node().real("epsilon", 1e-5F)}},
                        "Y",
                        {"SavedMean", "SavedVariance"}},
                       x.dtype, x.rank)};
}

// Paddle's gain and bias are vectors over all that is normalized. Any others come after it.
Values write_layer_norm(Builder& builder) {
  const Value x = builder.input(0);
  const int64_t axis = normalize_axis(builder.node().integer("axis", -1), known_rank(x));
  const Shape shape = builder.shape(builder.node().input(0)).value_or(Shape{-1});
  const auto fits = [&](size_t input) {
    const Shape own = builder.shape(builder.node().input(input)).value_or(Shape{});
    return !builder.has_input(input) || (own.size() == 1 && (own[0] > 1 || own[0] == shape.back()));
  };
  const bool is_fused = axis == x.rank - 1 && axis > 0 && fits(1) && fits(2);
  Call call{"layer_norm",
            {{"X", axis == 0 ? unsqueezed(builder, x, {0}) : x}},
            {{"epsilon", builder.node().real("epsilon", 1e-5F)},
             {"begin_norm_axis", narrow(std::max<int64_t>(axis, 1))}},
            "Y",
            {"Mean", "Variance"}};
  if (is_fused) call.inputs.emplace_back("Scale", builder.input(1));
  if (is_fused && builder.has_input(2)) call.inputs.emplace_back("Bias", builder.input(2));
  Value y = builder.emit(call, x.dtype, call.inputs.front().second.rank);
  if (is_fused) return {y};
  y = binary(builder, "elementwise_mul", axis == 0 ? squeezed(builder, y, {0}) : y,
             builder.input(1));
  return {builder.has_input(2) ? binary(builder, "elementwise_add", y, builder.input(2)) : y};
}

// At whole factors, rounding from the centres of pixels picks the same ones as flooring.
bool floors_positions(const Node& node, const std::string& rule, const std::vector<float>& scales) {
  const std::string rounding = node.text("nearest_mode", "round_prefer_floor");
  if (rule == "asymmetric") return rounding == "floor";
  return (rule == "half_pixel" || rule == "pytorch_half_pixel") && rounding.starts_with("round") &&
         !scales.empty() &&
         std::ranges::all_of(scales, [](float scale) { return scale == std::floor(scale); });
}

Call interpolation(const Node& node, const std::vector<float>& scales) {
  const std::string mode = node.text("mode", "nearest");
  const std::string rule = node.text("coordinate_transformation_mode", "half_pixel");
  const bool is_nearest = mode == "nearest";
  const bool aligns_corners = rule == "align_corners" &&
                              (!is_nearest || node.text("nearest_mode", "") == "round_prefer_ceil");
  const bool is_centred = rule == "half_pixel" || rule == "pytorch_half_pixel";
  const bool has_twin =
      aligns_corners || (is_nearest ? floors_positions(node, rule, scales)
                                    : is_centred || (mode == "linear" && rule == "asymmetric"));
  if (!has_twin) throw InputError("in {} mode with {} coordinates has no translation", mode, rule);
  if (node.integer("antialias", 0) != 0 ||
      node.text("keep_aspect_ratio_policy", "stretch") != "stretch") {
    throw InputError("can neither antialias nor keep the aspect ratio");
  }
  constexpr float kCubicCoefficient = -0.75F;
  if (mode == "cubic" && (node.real("cubic_coeff_a", kCubicCoefficient) != kCubicCoefficient ||
                          node.integer("exclude_outside", 0) != 0)) {
    throw InputError("in cubic mode needs the default cubic_coeff_a and exclude_outside");
  }
  const std::string method = is_nearest ? mode : "bi" + mode;
  return {method + "_interp_v2",
          {},
          {{"interp_method", method},
           {"align_corners", aligns_corners},
           {"align_mode", is_centred && !is_nearest ? 0 : 1},
           {"data_layout", "NCHW"},
           {"scale", std::vector<float>{}},
           {"out_d", -1},
           {"out_h", -1},
           {"out_w", -1}}};
}

void require_spatial_resize(const Builder& builder, const std::vector<float>& scales) {
  const std::optional<Shape> before = builder.shape(builder.node().input(0));
  const std::optional<Shape> after = builder.shape(builder.node().outputs[0]);
  const auto changes = [&](size_t axis) {
    if (!scales.empty()) return scales[axis] != 1;
    return before && after && std::min(before->at(axis), after->at(axis)) >= 0 &&
           before->at(axis) != after->at(axis);
  };
  if (changes(0) || changes(1)) throw InputError("resizes the batch or the channels");
}

void add_output_size(Builder& builder, size_t axes, Call& call) {
  if (builder.constant(3) != nullptr) {
    const Shape sizes = builder.integers(3, "sizes");
    call.attributes["out_h"] = axes == 1 ? 1 : narrow(sizes.at(2));
    call.attributes["out_w"] = narrow(sizes.back());
    return;
  }
  Value sizes =
      sliced(builder, converted(builder, builder.input(3), DType::kInt32), 0, 2, INT64_MAX);
  if (axes == 1) {
    const Value height = builder.parameter(Tensor::of(std::vector<int32_t>{1}));
    sizes = builder.emit({"concat", {{"X", height}, {"X", sizes}}, {{"axis", 0}}}, sizes.dtype, 1);
  }
  call.inputs.emplace_back("OutSize", sizes);
}

Values write_resize(Builder& builder) {
  const int64_t rank = known_rank(builder.input(0));
  if (rank != 3 && rank != 4) throw InputError("needs one or two spatial axes");
  const size_t axes = rank - 2;
  const Tensor* given = builder.constant(2);
  const std::vector<float> scales =
      given != nullptr ? given->to_vector<float>() : std::vector<float>{};
  if (scales.empty() && !builder.has_input(3)) throw InputError("needs constant scales, or sizes");
  require_spatial_resize(builder, scales);

  Call call = interpolation(builder.node(), scales);
  const Value x = as_image(builder, builder.input(0), axes);
  call.inputs = {{"X", x}};
  if (scales.empty()) {
    add_output_size(builder, axes, call);
  } else {
    call.attributes["scale"] = std::vector<float>{axes == 1 ? 1 : scales[2], scales.back()};
  }
  return {as_before(builder, builder.emit(call, x.dtype, x.rank), axes)};
}

}  // namespace

Definitions layer_definitions() {
  return {
      pooling("AveragePool", "avg"),
      pooling("MaxPool", "max"),
      global_pooling("GlobalAveragePool", "avg"),
      global_pooling("GlobalMaxPool", "max"),
      {"BatchNormalization", write_batch_norm, {"epsilon", "momentum", "training_mode"}},
      {"Conv", write_conv, {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}},
      {"ConvTranspose",
       write_conv_transpose,
       {"auto_pad", "dilations", "group", "kernel_shape", "output_padding", "pads", "strides"}},
      {"Gemm", write_gemm, {"alpha", "beta", "transA", "transB"}},
      {"InstanceNormalization", write_instance_norm, {"epsilon"}},
      {"LayerNormalization", write_layer_norm, {"axis", "epsilon", "stash_type"}},
      {"MatMul", write_matmul},
      {"Resize",
       write_resize,
       {"antialias", "coordinate_transformation_mode", "cubic_coeff_a", "exclude_outside",
        "extrapolation_value", "keep_aspect_ratio_policy", "mode", "nearest_mode"}},
  };
}

}  // namespace wring::paddle::writing
