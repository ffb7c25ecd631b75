#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/paddle/write/builder.h"
#include "core/tensor/layout.h"

namespace wring::paddle::writing {
namespace {

constexpr float kGreatest = std::numeric_limits<float>::max();

// An attribute that both sides have, under their own names.
struct Setting {
  std::string onnx;
  std::string paddle;
  float fallback;
};

Definition function(const std::string& op, const std::string& type,
                    const std::vector<Setting>& settings = {}, const Attributes& fixed = {}) {
  Definition definition{op, [=](Builder& builder) -> Values {
                          Attributes attributes = fixed;
                          for (const auto& [onnx, paddle, fallback] : settings) {
                            attributes[paddle] = builder.node().real(onnx, fallback);
                          }
                          return {unary(builder, type, builder.input(0), attributes)};
                        }};
  for (const Setting& setting : settings) definition.attributes.push_back(setting.onnx);
  return definition;
}

Value combine_inputs(Builder& builder, const std::string& type) {
  Value result = builder.input(0);
  for (size_t i = 1; i < builder.node().inputs.size(); ++i) {
    result = binary(builder, type, result, builder.input(i));
  }
  return result;
}

Definition combination(const std::string& op, const std::string& type) {
  return {op, [=](Builder& builder) -> Values { return {combine_inputs(builder, type)}; }};
}

// The input, if it is one float that does not widen the first input's shape.
std::optional<float> plain_number(Builder& builder, size_t input) {
  const Tensor* value = builder.constant(input);
  const bool fits = value != nullptr && value->size() == 1 && value->dtype() == DType::kFloat32 &&
                    (value->rank() == 0 || value->rank() <= builder.input(0).rank);
  return fits ? std::optional(value->item<float>()) : std::nullopt;
}

// Paddle's passes take any constant that is added to a layer's result for a bias, one a channel.
Values write_add(Builder& builder) {
  if (const std::optional<float> offset = plain_number(builder, 1)) {
    return {affine(builder, builder.input(0), 1, *offset)};
  }
  return {combine_inputs(builder, "elementwise_add")};
}

Values write_pow(Builder& builder) {
  const Value x = builder.input(0);
  const std::optional<float> exponent = plain_number(builder, 1);
  if (exponent && is_floating(x.dtype)) return {unary(builder, "pow", x, {{"factor", *exponent}})};
  if (!is_floating(x.dtype) && is_floating(builder.input(1).dtype)) {
    throw InputError("raises integers to a floating power");
  }
  return {binary(builder, "elementwise_pow", x, converted(builder, builder.input(1), x.dtype))};
}

Values write_mod(Builder& builder) {
  if (builder.node().integer("fmod", 0) != 0) throw InputError("needs fmod = 0");
  return {combine_inputs(builder, "elementwise_mod")};
}

Values write_clip(Builder& builder) {
  Value x = builder.input(0);
  const auto bound = [&](size_t input, float absent) {
    return builder.has_input(input) ? plain_number(builder, input) : absent;
  };
  const std::optional<float> low = bound(1, -kGreatest);
  const std::optional<float> high = bound(2, kGreatest);
  if (low == 0 && high == 6) return {unary(builder, "relu6", x, {{"threshold", 6.0F}})};
  if (x.dtype == DType::kFloat32 && low && high && low <= high) {
    return {unary(builder, "clip", x, {{"min", *low}, {"max", *high}})};
  }
  // Paddle compares no integers of fewer than 32 bits.
  const DType dtype = x.dtype;
  const DType wide = !is_floating(dtype) && size_of(dtype) < 4 ? DType::kInt32 : dtype;
  x = converted(builder, x, wide);
  for (const auto& [input, type] : {std::pair{1, "elementwise_max"}, {2, "elementwise_min"}}) {
    if (!builder.has_input(input)) continue;
    x = binary(builder, type, x, converted(builder, builder.input(input), wide));
  }
  return {converted(builder, x, dtype)};
}

Values write_prelu(Builder& builder) {
  const Value x = builder.input(0);
  const Tensor* slope = builder.constant(1);
  const int64_t channel_axis = slope == nullptr ? -1 : slope->rank() - x.rank + 1;
  const bool is_single = slope != nullptr && slope->size() == 1;
  if (is_single ||
      (x.rank >= 2 && channel_axis >= 0 && slope->dim(channel_axis) == slope->size())) {
    const Value alpha =
        builder.parameter(builder.node().input(1), "vector", [&] { return reshape(*slope, {-1}); });
    return {builder.emit({"prelu",
                          {{"X", x}, {"Alpha", alpha}},
                          {{"mode", is_single ? "all" : "channel"}, {"data_format", "NCHW"}}},
                         x.dtype, x.rank)};
  }
  const Value below = unary(builder, "clip", x, {{"min", -kGreatest}, {"max", 0.0F}});
  const Value scaled = binary(builder, "elementwise_mul", below, builder.input(1));
  return {binary(builder, "elementwise_add", unary(builder, "relu", x), scaled)};
}

Values write_gelu(Builder& builder) {
  const bool is_approximate = builder.node().text("approximate", "none") == "tanh";
  return {unary(builder, "gelu", builder.input(0), {{"approximate", is_approximate}})};
}

Values write_cast(Builder& builder) {
  return {converted(builder, builder.input(0), dtype_from_onnx(builder.node().integer("to", 0)))};
}

Values write_cast_like(Builder& builder) {
  return {converted(builder, builder.input(0), builder.input(1).dtype)};
}

Values write_identity(Builder& builder) { return {builder.input(0)}; }

Values write_dropout(Builder& builder) {
  if (builder.integers(2, "training_mode") == Shape{1}) throw InputError("is in training mode");
  return {builder.input(0)};
}

Values write_neg(Builder& builder) { return {affine(builder, builder.input(0), -1, 0)}; }

// Paddle's releases disagree on halves, so its own `round` will not do. A half goes up from an odd
// floor.
Values write_round(Builder& builder) {
  const Value x = builder.input(0);
  const auto fraction = [&](const Value& number) {
    return binary(builder, "elementwise_sub", number, unary(builder, "floor", number));
  };
  const Value floor = unary(builder, "floor", x);
  const Value oddness = fraction(affine(builder, floor, 0.5F, 0));
  const Value side = unary(builder, "sign", affine(builder, fraction(x), -1, 0.5F));
  const Value goes_up = binary(builder, "greater_than", oddness, side);
  return {binary(builder, "elementwise_add", floor, converted(builder, goes_up, x.dtype))};
}

Values write_is_nan(Builder& builder) {
  const Value x = builder.input(0);
  return {builder.emit({"isnan_v2", {{"X", x}}}, DType::kBool, x.rank)};
}

bool have_one_fixed_shape(const Builder& builder) {
  const std::optional<Shape> first = builder.shape(builder.node().input(0));
  return first && std::ranges::count(*first, -1) == 0 &&
         std::ranges::all_of(builder.node().inputs,
                             [&](const std::string& name) { return builder.shape(name) == first; });
}

// Paddle's `where` neither broadcasts nor selects among bools.
Values write_where(Builder& builder) {
  const DType dtype = builder.input(1).dtype;
  const DType wide = dtype == DType::kBool ? DType::kInt32 : dtype;
  Values operands{builder.input(0), converted(builder, builder.input(1), wide),
                  converted(builder, builder.input(2), wide)};
  if (!have_one_fixed_shape(builder)) {
    operands[0] = converted(builder, operands[0], wide);
    const auto zeros_like = [&](const Value& x) {
      return unary(builder, "fill_any_like", x,
                   {{"value", 0.0F}, {"dtype", dtype_to_paddle(wide)}});
    };
    Value zeros = zeros_like(operands[0]);
    for (const size_t i : {1, 2}) {
      zeros = binary(builder, "elementwise_add", zeros, zeros_like(operands[i]));
    }
    for (Value& operand : operands) operand = binary(builder, "elementwise_add", zeros, operand);
    operands[0] = converted(builder, operands[0], DType::kBool);
  }
  const Value chosen =
      builder.emit({"where", {{"Condition", operands[0]}, {"X", operands[1]}, {"Y", operands[2]}}},
                   wide, operands[1].rank);
  return {converted(builder, chosen, dtype)};
}

Value reduced(Builder& builder, const std::string& type, const Value& x) {
  const Shape axes = builder.integers(1, "axes");
  if (axes.empty() && builder.node().integer("noop_with_empty_axes", 0) != 0) return x;
  Attributes attributes{{"dim", narrow(axes.empty() ? Shape{0} : axes)},
                        {"keep_dim", builder.node().integer("keepdims", 1) != 0},
                        {"reduce_all", axes.empty()}};
  // Left to itself, Paddle widens a sum of int32.
  if (type == "reduce_sum" && x.dtype == DType::kInt32) {
    attributes["in_dtype"] = attributes["out_dtype"] = dtype_to_paddle(x.dtype);
  }
  return builder.emit({type, {{"X", x}}, attributes}, x.dtype, builder.result_rank());
}

Definition reduction(const std::string& op, const std::string& type) {
  return {op,
          [=](Builder& builder) -> Values { return {reduced(builder, type, builder.input(0))}; },
          {"keepdims", "noop_with_empty_axes"}};
}

Values write_reduce_l1(Builder& builder) {
  return {reduced(builder, "reduce_sum", unary(builder, "abs", builder.input(0)))};
}

Values write_reduce_l2(Builder& builder) {
  const Value squares = binary(builder, "elementwise_mul", builder.input(0), builder.input(0));
  return {unary(builder, "sqrt", reduced(builder, "reduce_sum", squares))};
}

Definition position(const std::string& op, const std::string& type) {
  const auto write = [=](Builder& builder) -> Values {
    const Node& node = builder.node();
    if (node.integer("select_last_index", 0) != 0) throw InputError("needs select_last_index = 0");
    return {builder.emit({type,
                          {{"X", builder.input(0)}},
                          {{"axis", node.integer("axis", 0)},
                           {"keepdims", node.integer("keepdims", 1) != 0},
                           {"flatten", false},
                           {"dtype", dtype_to_paddle(DType::kInt64)}}},
                         DType::kInt64, builder.result_rank())};
  };
  return {op, write, {"axis", "keepdims", "select_last_index"}};
}

Values write_cumulative_sum(Builder& builder) {
  return {unary(builder, "cumsum", builder.input(0),
                {{"axis", narrow(builder.integers(1, "axis").at(0))},
                 {"flatten", false},
                 {"exclusive", builder.node().integer("exclusive", 0) != 0},
                 {"reverse", builder.node().integer("reverse", 0) != 0}})};
}

Definition softmax(const std::string& op, const std::string& type) {
  const auto write = [=](Builder& builder) -> Values {
    return {unary(builder, type, builder.input(0),
                  {{"axis", narrow(builder.node().integer("axis", -1))}})};
  };
  return {op, write, {"axis"}};
}

}  // namespace

Definitions elementwise_definitions() {
  return {
      function("Abs", "abs"),
      function("Ceil", "ceil"),
      function("Cos", "cos"),
      function("Elu", "elu", {{"alpha", "alpha", 1}}),
      function("Erf", "erf"),
      function("Exp", "exp"),
      function("Floor", "floor"),
      function("HardSigmoid", "hard_sigmoid", {{"alpha", "slope", 0.2F}, {"beta", "offset", 0.5F}}),
      function("HardSwish", "hard_swish", {},
               {{"offset", 3.0F}, {"scale", 6.0F}, {"threshold", 6.0F}}),
      function("LeakyRelu", "leaky_relu", {{"alpha", "alpha", 0.01F}}),
      function("Log", "log"),
      function("Mish", "mish", {}, {{"threshold", 20.0F}}),
      function("Not", "logical_not"),
      function("Reciprocal", "reciprocal"),
      function("Relu", "relu"),
      function("Selu", "selu", {{"alpha", "alpha", 1.67326319F}, {"gamma", "scale", 1.05070102F}}),
      function("Sigmoid", "sigmoid"),
      function("Sign", "sign"),
      function("Sin", "sin"),
      function("Softplus", "softplus", {}, {{"beta", 1.0F}, {"threshold", 20.0F}}),
      function("Softsign", "softsign"),
      function("Sqrt", "sqrt"),
      function("Tanh", "tanh"),
      combination("And", "logical_and"),
      combination("Div", "elementwise_div"),
      combination("Equal", "equal"),
      combination("Greater", "greater_than"),
      combination("GreaterOrEqual", "greater_equal"),
      combination("Less", "less_than"),
      combination("LessOrEqual", "less_equal"),
      combination("Max", "elementwise_max"),
      combination("Min", "elementwise_min"),
      combination("Mul", "elementwise_mul"),
      combination("Or", "logical_or"),
      combination("Sub", "elementwise_sub"),
      combination("Sum", "elementwise_add"),
      combination("Xor", "logical_xor"),
      reduction("ReduceMax", "reduce_max"),
      reduction("ReduceMean", "reduce_mean"),
      reduction("ReduceMin", "reduce_min"),
      reduction("ReduceProd", "reduce_prod"),
      reduction("ReduceSum", "reduce_sum"),
      position("ArgMax", "arg_max"),
      position("ArgMin", "arg_min"),
      softmax("LogSoftmax", "log_softmax"),
      softmax("Softmax", "softmax"),
      {"Add", write_add},
      {"Cast", write_cast, {"to", "saturate"}},
      {"CastLike", write_cast_like, {"saturate"}},
      {"Clip", write_clip},
      {"CumSum", write_cumulative_sum, {"exclusive", "reverse"}},
      {"Dropout", write_dropout, {"seed"}},
      {"Gelu", write_gelu, {"approximate"}},
      {"Identity", write_identity},
      {"IsNaN", write_is_nan},
      {"Mod", write_mod, {"fmod"}},
      {"Neg", write_neg},
      {"Pow", write_pow},
      {"PRelu", write_prelu},
      {"ReduceL1", write_reduce_l1, {"keepdims", "noop_with_empty_axes"}},
      {"ReduceL2", write_reduce_l2, {"keepdims", "noop_with_empty_axes"}},
      {"Round", write_round},
      {"Where", write_where},
  };
}

}  // namespace wring::paddle::writing
