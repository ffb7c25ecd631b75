// Operators that work on each element alone.
#include <cmath>
#include <limits>

#include "core/files/paddle/import/operator_reader.h"

namespace wring::paddle {
namespace {

// An ONNX operator's type, as a template's argument.
template <size_t kSize>
struct Onnx {
  constexpr Onnx(const char (&text)[kSize]) { std::char_traits<char>::copy(type, text, kSize); }
  char type[kSize]{};
};

std::string times(OperatorReader& op, const std::string& x, double factor) {
  return factor == 1 ? x : op.node("Mul", {x, op.number(factor)});
}

std::string plus(OperatorReader& op, const std::string& x, double term) {
  return term == 0 ? x : op.node("Add", {x, op.number(term)});
}

std::string clamp(OperatorReader& op, const std::string& x, double low, double high) {
  return op.node("Clip", {x, op.number(low), op.number(high)});
}

template <Onnx kOp>
void unary(OperatorReader& op) {
  op.output(op.node(kOp.type, {op.input()}));
}

void identity(OperatorReader& op) { op.output(op.input()); }
void cast(OperatorReader& op) { op.output(op.input_as(op.result().dtype)); }
void square(OperatorReader& op) { op.output(op.node("Mul", {op.input(), op.input()})); }
void rsqrt(OperatorReader& op) {
  op.output(op.node("Reciprocal", {op.node("Sqrt", {op.input()})}));
}
void relu6(OperatorReader& op) { op.output(clamp(op, op.input(), 0, op.real("threshold", 6))); }
void increment(OperatorReader& op) {
  op.output(plus(op, op.input(), op.real({"step", "value"}, 1)));
}

void logical_not(OperatorReader& op) { op.output(op.node("Not", {op.input_as(DType::kBool)})); }

void bitwise_not(OperatorReader& op) {
  if (op.result().dtype != DType::kBool) op.refuse("an integer input");
  logical_not(op);
}

// Halves go away from zero in Paddle 2, and to the even neighbour in Paddle 3.
void round(OperatorReader& op) {
  const std::string x = op.input();
  if (op.is_pir()) return op.output(op.node("Round", {x}));
  const std::string magnitude = op.node("Floor", {plus(op, op.node("Abs", {x}), 0.5)});
  op.output(op.node("Mul", {magnitude, op.node("Sign", {x})}));
}

void hard_tanh(OperatorReader& op) {
  op.output(clamp(op, op.input(), op.real("t_min", 0), op.real("t_max", 24)));
}

void clip(OperatorReader& op) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const DType dtype = op.result().dtype;
  op.output(op.node("Clip", {op.input(), op.scalar({"Min", "min"}, -kLargest, dtype),
                             op.scalar({"Max", "max"}, kLargest, dtype)}));
}

void leaky_relu(OperatorReader& op) {
  const float slope = op.single({"alpha", "negative_slope"}, 0.02);
  op.output(op.node("LeakyRelu", {op.input()}, {{"alpha", slope}}));
}

void elu(OperatorReader& op) {
  op.output(op.node("Elu", {op.input()}, {{"alpha", op.single("alpha", 1)}}));
}

void selu(OperatorReader& op) {
  op.output(op.node("Selu", {op.input()},
                    {{"alpha", op.single("alpha", 1.6732632423543772)},
                     {"gamma", op.single("scale", 1.0507009873554805)}}));
}

void prelu(OperatorReader& op) {
  const bool is_by_channel = op.choice("mode", {"all", "channel", "element"}) == 1;
  const bool needs_axes = !op.is_channels_last() && is_by_channel && op.rank("Alpha") == 1;
  const std::string slopes =
      op.unsqueeze(op.input("Alpha"), range(1, needs_axes ? op.rank() - 1 : 1));
  op.output(op.node("PRelu", {op.input(), slopes}));
}

void hard_sigmoid(OperatorReader& op) {
  op.output(op.node("HardSigmoid", {op.input()},
                    {{"alpha", op.single("slope", 0.2)}, {"beta", op.single("offset", 0.5)}}));
}

void hard_swish(OperatorReader& op) {
  const double offset = op.real("offset", 3);
  const double scale = op.real("scale", 6);
  const double threshold = op.real("threshold", 6);
  const std::string x = op.input();
  if (offset == 3 && scale == 6 && threshold == 6) return op.output(op.node("HardSwish", {x}));
  const std::string gate = clamp(op, plus(op, x, offset), 0, threshold);
  op.output(op.node("Div", {op.node("Mul", {x, gate}), op.number(scale)}));
}

void swish(OperatorReader& op) {
  const std::string x = op.input();
  op.output(op.node("Mul", {x, op.node("Sigmoid", {times(op, x, op.real("beta", 1))})}));
}

// In the order that runtimes recognize.
void gelu(OperatorReader& op) {
  const std::string x = op.input();
  std::string curve;
  if (op.flag("approximate")) {
    const std::string cube = op.node("Pow", {x, op.number(3)});
    const std::string inner = op.node("Add", {x, times(op, cube, 0.044715)});
    curve = op.node("Tanh", {times(op, inner, M_2_SQRTPI * M_SQRT1_2)});
  } else {
    curve = op.node("Erf", {op.node("Div", {x, op.number(M_SQRT2)})});
  }
  op.output(times(op, op.node("Mul", {x, plus(op, curve, 1)}), 0.5));
}

// Past `threshold`, Paddle takes softplus for the identity. From 17 on, float32 does so anyway.
std::string soft_ramp(OperatorReader& op, const std::string& x, double threshold) {
  constexpr double kExactFrom = 17;
  std::string curve = op.node("Softplus", {x});
  if (threshold >= kExactFrom) return curve;
  return op.node("Where", {op.node("Greater", {x, op.number(threshold)}), x, curve});
}

void softplus(OperatorReader& op) {
  const double beta = op.real("beta", 1);
  const std::string ramp = soft_ramp(op, times(op, op.input(), beta), op.real("threshold", 20));
  op.output(beta == 1 ? ramp : op.node("Div", {ramp, op.number(beta)}));
}

void mish(OperatorReader& op) {
  const std::string x = op.input();
  const std::string ramp = soft_ramp(op, x, op.real({"threshold", "lambda"}, 20));
  op.output(op.node("Mul", {x, op.node("Tanh", {ramp})}));
}

void power(OperatorReader& op) {
  const std::string exponent = op.scalar({"FactorTensor", "factor", "y"}, 1, op.result().dtype);
  op.output(op.node("Pow", {op.input(), exponent}));
}

void scale(OperatorReader& op) {
  const Keys factor{"ScaleTensor", "scale"};
  const double bias = op.real("bias", 0);
  const bool adds_last = op.flag("bias_after_scale", true);
  std::string x = plus(op, op.input(), adds_last ? 0 : bias);
  x = op.is_fixed(factor) ? times(op, x, op.real(factor, 1))
                          : op.node("Mul", {x, op.scalar(factor, 1, op.result().dtype)});
  op.output(plus(op, x, adds_last ? bias : 0));
}

void dropout(OperatorReader& op) {
  op.ignore("Seed");
  const double rate = op.real({"dropout_prob", "p"}, 0.5);
  const bool scales = op.choice({"mode", "dropout_implementation"},
                                {"downgrade_in_infer", "upscale_in_train"}) == 0;
  op.output(times(op, op.input(), scales ? 1 - rate : 1));
}

// X and Y as `dtype`. The one with fewer axes lines up with the other from `axis` on.
Names operands(OperatorReader& op, DType dtype) {
  Names both{op.input_as(dtype, "X"), op.input_as(dtype, "Y")};
  const int64_t axis = op.integer("axis", -1);
  const int64_t fewer = std::min(op.rank("X"), op.rank("Y"));
  if (axis < 0 || fewer == 0) return both;
  std::string& shorter = both[op.rank("X") < op.rank("Y") ? 0 : 1];
  shorter = op.unsqueeze(shorter, range(fewer, std::max(op.rank("X"), op.rank("Y")) - axis));
  return both;
}

template <Onnx kOp>
void binary(OperatorReader& op) {
  op.output(op.node(kOp.type, operands(op, op.result().dtype)));
}

template <Onnx kOp>
void bitwise(OperatorReader& op) {
  if (op.result().dtype != DType::kBool) op.refuse("an integer input");
  binary<kOp>(op);
}

Names compared(OperatorReader& op) {
  const DType other = op.value("Y").dtype;
  return operands(op,
                  is_floating(other) && !is_floating(op.value().dtype) ? other : op.value().dtype);
}

template <Onnx kOp>
void comparison(OperatorReader& op) {
  op.output(op.node(kOp.type, compared(op)));
}

void not_equal(OperatorReader& op) { op.output(op.node("Not", {op.node("Equal", compared(op))})); }

// It has the divisor's sign.
std::string remainder_of(OperatorReader& op, const Names& both) {
  if (!is_floating(op.result().dtype)) return op.node("Mod", both);
  const std::string multiple = op.node("Mul", {op.node("Floor", {op.node("Div", both)}), both[1]});
  return op.node("Sub", {both[0], multiple});
}

void remainder(OperatorReader& op) { op.output(remainder_of(op, operands(op, op.result().dtype))); }

void floor_divide(OperatorReader& op) {
  Names both = operands(op, op.result().dtype);
  if (is_floating(op.result().dtype)) return op.output(op.node("Floor", {op.node("Div", both)}));
  both[0] = op.node("Sub", {both[0], remainder_of(op, both)});
  op.output(op.node("Div", both));
}

void add_all(OperatorReader& op) {
  std::string total;
  for (const Value& item : op.values("X")) {
    const std::string term = op.converted(item, op.result().dtype);
    total = total.empty() ? term : op.node("Add", {total, term});
  }
  op.output(total);
}

void where(OperatorReader& op) {
  op.output(op.node("Where", {op.input("Condition"), op.input("X"), op.input("Y")}));
}

constexpr Rule kElementwiseRules[] = {
    {"abs", "abs", unary<"Abs">},
    {"assign", "assign", identity},
    {"bitwise_and", "bitwise_and X Y", bitwise<"And">},
    {"bitwise_not", "bitwise_not", bitwise_not},
    {"bitwise_or", "bitwise_or X Y", bitwise<"Or">},
    {"brelu", "hardtanh", hard_tanh},
    {"cast", "cast", cast},
    {"ceil", "ceil", unary<"Ceil">},
    {"clip", "clip X Min Max", clip},
    {"cos", "cos", unary<"Cos">},
    {"dropout", "dropout X Seed p", dropout},
    {"elementwise_add", "add X Y", binary<"Add">},
    {"elementwise_div", "divide X Y", binary<"Div">},
    {"elementwise_floordiv", "floor_divide X Y", floor_divide},
    {"elementwise_max", "maximum X Y", binary<"Max">},
    {"elementwise_min", "minimum X Y", binary<"Min">},
    {"elementwise_mod", "remainder X Y", remainder},
    {"elementwise_mul", "multiply X Y", binary<"Mul">},
    {"elementwise_pow", "elementwise_pow X Y", binary<"Pow">},
    {"elementwise_sub", "subtract X Y", binary<"Sub">},
    {"elu", "elu", elu},
    {"equal", "equal X Y", comparison<"Equal">},
    {"erf", "erf", unary<"Erf">},
    {"exp", "exp", unary<"Exp">},
    {"floor", "floor", unary<"Floor">},
    {"gelu", "gelu", gelu},
    {"greater_equal", "greater_equal X Y", comparison<"GreaterOrEqual">},
    {"greater_than", "greater_than X Y", comparison<"Greater">},
    {"hard_sigmoid", "hardsigmoid", hard_sigmoid},
    {"hard_swish", "hardswish", hard_swish},
    {"increment", "increment", increment},
    {"isnan_v2", "isnan", unary<"IsNaN">},
    {"leaky_relu", "leaky_relu", leaky_relu},
    {"less_equal", "less_equal X Y", comparison<"LessOrEqual">},
    {"less_than", "less_than X Y", comparison<"Less">},
    {"log", "log", unary<"Log">},
    {"logical_and", "logical_and X Y", binary<"And">},
    {"logical_not", "logical_not", logical_not},
    {"logical_or", "logical_or X Y", binary<"Or">},
    {"logical_xor", "logical_xor X Y", binary<"Xor">},
    {"mish", "mish", mish},
    {"not_equal", "not_equal X Y", not_equal},
    {"pow", "pow", power},
    {"prelu", "prelu X Alpha", prelu},
    {"reciprocal", "reciprocal", unary<"Reciprocal">},
    {"relu", "relu", unary<"Relu">},
    {"relu6", "relu6", relu6},
    {"round", "round", round},
    {"rsqrt", "rsqrt", rsqrt},
    {"scale", "scale X ScaleTensor", scale},
    {"selu", "selu", selu},
    {"sigmoid", "sigmoid", unary<"Sigmoid">},
    {"sign", "sign", unary<"Sign">},
    {"silu", "silu", swish},
    {"sin", "sin", unary<"Sin">},
    {"softplus", "softplus", softplus},
    {"softsign", "softsign", unary<"Softsign">},
    {"sqrt", "sqrt", unary<"Sqrt">},
    {"square", "square", square},
    {"sum", "add_n", add_all},
    {"swish", "swish", swish},
    {"tanh", "tanh", unary<"Tanh">},
    {"where", "where Condition X Y", where},
};

}  // namespace

Rules elementwise_rules() { return kElementwiseRules; }

}  // namespace wring::paddle
