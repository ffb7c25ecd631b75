// Paddle's quantizers, as QuantizeLinear and DequantizeLinear. Its "scale" is the threshold: the
// value of the highest code.
#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle {
namespace {

// A threshold of 0 stands for a tensor of zeros, but a step must be positive.
constexpr float kSmallestStep = std::numeric_limits<float>::min();

struct Grid {
  std::string step;
  std::string zero_point;
  Attributes axis;  // empty if there is one step
};

int64_t highest_code(int64_t bits) {
  if (bits < 2 || bits > 8) OperatorReader::refuse(fmt::format("quantization to {} bits", bits));
  return (int64_t{1} << (bits - 1)) - 1;
}

int64_t highest_code(OperatorReader& op) {
  const int64_t highest = highest_code(op.integer("bit_length", 8));
  // Newer releases state it.
  const int64_t stated = op.integer("qmax", highest);
  op.ignore("qmin");
  if (stated < 1 || stated > range_of(DType::kInt8).highest) op.refuse("a qmax beyond int8");
  return stated;
}

void check_thresholds(OperatorReader& op, const Tensor& thresholds) {
  const auto is_valid = [](float value) {
    return value >= 0 && value <= std::numeric_limits<float>::max();
  };
  if (thresholds.size() == 0 || !std::ranges::all_of(thresholds.to_vector<float>(), is_valid)) {
    throw InputError("its scale is negative or not finite; calibrate the model again");
  }
  if (thresholds.size() == 1) return;
  const Value x = op.value();
  const int64_t axis = normalize_axis(op.integer("quant_axis", 0), x.rank());
  if (x.shape[axis] >= 0 && x.shape[axis] != thresholds.size()) {
    throw InputError("it has {} scales for axis {} of {}; export the model again",
                     thresholds.size(), axis, to_string(x.shape));
  }
}

Grid fixed_grid(OperatorReader& op, const Tensor& thresholds, double highest) {
  check_thresholds(op, thresholds);
  std::vector<float> steps = thresholds.to_vector<float>();
  for (float& step : steps) step = std::max(step / static_cast<float>(highest), kSmallestStep);
  const Shape shape = steps.size() == 1 ? Shape{} : Shape{std::ssize(steps)};
  const int64_t axis = op.integer("quant_axis", 0);
  return {op.constant(Tensor::of(shape, steps)), op.constant(full(shape, 0, DType::kInt8)),
          shape.empty() ? Attributes() : Attributes{{"axis", axis}}};
}

// For a threshold that the model may compute.
Grid grid_of(OperatorReader& op, const std::string& threshold, double highest) {
  if (const Tensor* known = op.translation().constant(threshold))
    return fixed_grid(op, *known, highest);
  const std::string step =
      op.node("Div", {op.reshape(threshold, {}), op.number(highest, DType::kFloat32)});
  return {op.node("Max", {step, op.number(kSmallestStep, DType::kFloat32)}),
          op.number(0, DType::kInt8)};
}

// Rounding mode 0 reaches one code below the negated highest; mode 1 does not.
std::string quantized(OperatorReader& op, const Grid& grid, int64_t default_mode) {
  const int64_t highest = highest_code(op);
  const IntegerRange range{op.integer("round_type", default_mode) == 0 ? -highest - 1 : -highest,
                           highest};
  std::string codes =
      op.node("QuantizeLinear", {op.input(), grid.step, grid.zero_point}, grid.axis);
  if (range == range_of(DType::kInt8)) return codes;
  return op.node("Clip", {codes, op.number(static_cast<double>(range.lowest), DType::kInt8),
                          op.number(static_cast<double>(range.highest), DType::kInt8)});
}

std::string dequantized(OperatorReader& op, const std::string& codes, const Grid& grid) {
  return op.node("DequantizeLinear", {codes, grid.step, grid.zero_point}, grid.axis);
}

// X as int8, or empty if it may hold other numbers.
std::string codes_of(OperatorReader& op) {
  const Value x = op.value();
  if (x.is_codes || x.dtype == DType::kInt8) return x.tensor;
  const Tensor* known = op.translation().constant(x.tensor);
  if (known == nullptr) return "";
  const Tensor codes = cast(*known, DType::kInt8);
  if (codes.to_vector<float>() != known->to_vector<float>()) return "";
  return op.translation().add_constant(x.tensor + "/codes", codes);
}

void dequantize(OperatorReader& op, const Grid& grid) {
  if (const std::string codes = codes_of(op); !codes.empty()) {
    return op.output(dequantized(op, codes, grid));
  }
  const int64_t axis =
      grid.axis.empty() ? op.rank() : normalize_axis(op.integer("quant_axis", 0), op.rank());
  op.output(op.node(
      "Mul", {op.input_as(DType::kFloat32), op.unsqueeze(grid.step, range(1, op.rank() - axis))}));
}

// What only training updates, and the zero point, which Paddle's kernels never read.
void ignore_state(OperatorReader& op) {
  op.ignore(
      {"ZeroPoint", "InAccum", "InState", "Iter", "round_type", "quant_axis", "qmin", "qmax"});
}

void observer(OperatorReader& op) {
  ignore_state(op);
  op.ignore("Scale");
  op.output(op.input());
}

Grid linear_grid(OperatorReader& op) {
  ignore_state(op);
  return grid_of(op, op.input("Scale"), static_cast<double>(highest_code(op)));
}

void quantize_linear(OperatorReader& op) {
  if (op.flag("only_observer")) return observer(op);
  op.output_codes(quantized(op, linear_grid(op), 0));
}

void dequantize_linear(OperatorReader& op) {
  if (op.flag("only_observer")) return observer(op);
  dequantize(op, linear_grid(op));
}

// The recorded threshold, or else the largest magnitude in X or in each of its channels.
std::string fake_threshold(OperatorReader& op) {
  if (op.has("InScale")) return op.input("InScale");
  const bool is_by_channel = op.source().type.find("channel_wise") != std::string::npos;
  if (!is_by_channel && !op.is_fixed("X")) {
    return op.node("ReduceMax", {op.node("Abs", {op.input()})}, {{"keepdims", int64_t{0}}});
  }
  Integers axes = range(0, op.rank());
  if (is_by_channel)
    axes.erase(axes.begin() + normalize_axis(op.integer("quant_axis", 0), op.rank()));
  return op.constant(reduce(ReduceOp::kAbsMax, op.constant_input("X"), axes, false));
}

Grid fake_grid(OperatorReader& op) {
  ignore_state(op);
  const std::string threshold = fake_threshold(op);
  op.output_reduced(threshold, "OutScale");
  return grid_of(op, threshold, static_cast<double>(highest_code(op)));
}

void fake_quantize(OperatorReader& op) { op.output_codes(quantized(op, fake_grid(op), 1)); }

void fake_quantize_dequantize(OperatorReader& op) {
  const Grid grid = fake_grid(op);
  op.output(dequantized(op, quantized(op, grid, 1), grid));
}

void fake_dequantize(OperatorReader& op) {
  const double highest = op.real("max_range", 0);
  if (!(highest > 0)) op.refuse("a max_range that is not positive");
  dequantize(op, grid_of(op, op.input("Scale"), highest));
}

void fake_dequantize_by_channel(OperatorReader& op) {
  op.ignore("x_num_col_dims");
  if (op.values("Scales").size() != 1) op.refuse("a second scale that follows no quantized layer");
  const int64_t highest = highest_code(op.integer("quant_bits", 8));
  dequantize(op, fixed_grid(op, op.constant_input("Scales"), static_cast<double>(highest)));
}

// A code's sign is the value's, and its other seven bits index the magnitudes in Dict.
void dequantize_logarithmic(OperatorReader& op) {
  constexpr int64_t kMagnitudes = 128;
  const Tensor magnitudes =
      reshape(cast(op.constant_input("Dict"), DType::kFloat32), {kMagnitudes});
  const Tensor table = concatenate({magnitudes, magnitudes * -1.0}, 0);
  op.output(op.node("Gather", {op.constant(table), op.input_as(DType::kInt32)}));
}

constexpr Rule kQuantizationRules[] = {
    {"dequantize_abs_max", "", fake_dequantize},
    {"dequantize_linear", "dequantize_linear X Scale ZeroPoint InAccum InState", dequantize_linear,
     "Y"},
    {"dequantize_log", "", dequantize_logarithmic},
    {"fake_channel_wise_dequantize_max_abs", "", fake_dequantize_by_channel},
    {"fake_channel_wise_quantize_dequantize_abs_max",
     "fake_channel_wise_quantize_dequantize_abs_max", fake_quantize_dequantize},
    {"fake_dequantize_max_abs", "", fake_dequantize},
    {"fake_quantize_abs_max", "", fake_quantize},
    {"fake_quantize_dequantize_abs_max", "fake_quantize_dequantize_abs_max",
     fake_quantize_dequantize},
    {"fake_quantize_dequantize_moving_average_abs_max",
     "fake_quantize_dequantize_moving_average_abs_max X InScale InAccum InState",
     fake_quantize_dequantize},
    {"fake_quantize_moving_average_abs_max", "", fake_quantize},
    {"fake_quantize_range_abs_max", "", fake_quantize},
    {"moving_average_abs_max_scale", "", observer},
    {"quantize_linear", "quantize_linear X Scale ZeroPoint InAccum InState", quantize_linear, "Y"},
};

template <typename T>
T attribute_of(const Operator& op, const std::string& name, const T& fallback) {
  const auto found = op.attributes.find(name);
  const T* value = found == op.attributes.end() ? nullptr : std::get_if<T>(&found->second);
  return value == nullptr ? fallback : *value;
}

// Finds each layer that takes codes and whose result is then scaled by both inputs' thresholds.
class ScaledLayers {
 public:
  explicit ScaledLayers(Block& block) : block_(block) {
    for (const Variable& variable : block.variables) declared_.emplace(variable.name, variable);
    for (const Operator& op : block.operators) {
      for (const auto& [slot, variables] : op.inputs) {
        for (const std::string& variable : variables) ++reads_[variable];
      }
    }
  }

  void rewrite() {
    for (Operator& op : block_.operators) {
      if (op.type.starts_with("fake_") && op.type.ends_with("_dequantize_max_abs")) move_back(op);
      for (const char* slot : {"Out", "Output"}) writers_[sole_variable(op.outputs, slot)] = &op;
      writers_.erase("");
    }
    std::vector<Operator> all;
    for (Operator& op : block_.operators) {
      for (Operator& added : added_before_[&op]) all.push_back(std::move(added));
      all.push_back(std::move(op));
    }
    block_.operators = std::move(all);
  }

 private:
  void move_back(Operator& scaling) {
    const std::string result = sole_variable(scaling.inputs, "X");
    Operator* layer = writers_[result];
    if (layer == nullptr || reads_[result] != 1) return;
    const bool is_convolution = layer->type.find("conv") != std::string::npos;
    if (!is_convolution && layer->type != "mul" && !layer->type.starts_with("matmul")) return;
    const char* data = is_convolution ? "Input" : "X";
    const char* weights = is_convolution ? "Filter" : "Y";
    const Operator* quantizer = writers_[sole_variable(layer->inputs, data)];
    const bool is_by_channel = scaling.inputs.contains("Scales");
    Names& scales = scaling.inputs[is_by_channel ? "Scales" : "Scale"];
    if (quantizer == nullptr || !quantizer->type.starts_with("fake_quantize_") ||
        scales.size() != (is_by_channel ? 2 : 1)) {
      return;
    }

    // Paddle computes result * T / max_range, or by channel result * T_w * T / (Q_w * Q).
    const auto highest =
        static_cast<float>(highest_code(attribute_of(*quantizer, "bit_length", 8)));
    insert(*layer, data,
           {"fake_dequantize_max_abs", {{"Scale", {scales.back()}}}, {}, {{"max_range", highest}}});
    Operator of_weights = scaling;
    if (is_by_channel) {
      of_weights.inputs["Scales"].pop_back();
      auto bits = attribute_of(scaling, "quant_bits", std::vector<int32_t>{8});
      bits.resize(1);
      of_weights.attributes["quant_bits"] = bits;
    } else {
      of_weights.inputs["Scale"] = {add_number(*layer, highest)};
    }
    insert(*layer, weights, std::move(of_weights));
    scaling = {"assign", {{"X", {result}}}, scaling.outputs};
  }

  std::string declare(Variable variable) {
    variable.name += fmt::format(".dequantized_{}", block_.variables.size());
    variable.dtype = DType::kFloat32;
    variable.persistable = false;
    return block_.variables.emplace_back(std::move(variable)).name;
  }

  std::string add_number(const Operator& layer, float value) {
    std::string name = declare({.name = "highest"});
    added_before_[&layer].push_back({"fill_constant", {}, {{"Out", {name}}}, {{"value", value}}});
    return name;
  }

  // Makes the layer read its slot through `op`.
  void insert(Operator& layer, const char* slot, Operator op) {
    op.inputs["X"] = layer.inputs[slot];
    op.outputs["Out"] = layer.inputs[slot] = {declare(declared_[sole_variable(op.inputs, "X")])};
    added_before_[&layer].push_back(std::move(op));
  }

  Block& block_;
  std::map<std::string, Variable> declared_;
  std::map<std::string, int64_t> reads_;
  std::map<std::string, Operator*> writers_;
  std::map<const Operator*, std::vector<Operator>> added_before_;
};

}  // namespace

Rules quantization_rules() { return kQuantizationRules; }

void dequantize_before_layers(Block& block) { ScaledLayers(block).rewrite(); }

}  // namespace wring::paddle
