// What ONNX Runtime's operators on integer codes compute. Their arithmetic is done in float32.
#include "core/base/error.h"
#include "core/runtime/fused/definition.h"

namespace wring {
namespace {

constexpr int64_t kBitsInByte = 8;

std::string widened(Definition& body, const std::string& x) {
  return cast_to(body, x, DType::kFloat32);
}

// An absent input stays absent.
std::string shaped(Definition& body, const std::string& x, const Shape& shape) {
  return x.empty() ? x : body.add("Reshape", {x, body.integers(shape)});
}

std::string less_zero_point(Definition& body, const std::string& codes, const std::string& zero) {
  const std::string values = widened(body, codes);
  return zero.empty() ? values : body.add("Sub", {values, widened(body, zero)});
}

// A scale or zero point that must be one number.
std::string only_number(Definition& body, size_t input) {
  return shaped(body, body.input(input), {});
}

// From an input of codes, which its scale and zero point follow.
std::string decoded_input(Definition& body, size_t input) {
  return body.add("DequantizeLinear",
                  {body.input(input), only_number(body, input + 1), only_number(body, input + 2)});
}

// Onto the grid whose scale is input `scale`, in codes of the type of input `like`.
void give_encoded(Definition& body, const std::string& values, size_t scale, size_t like) {
  std::string zero = only_number(body, scale + 1);
  if (zero.empty()) {
    zero = body.add("CastLike", {body.constant(Tensor::scalar(0.0F)), body.input(like)});
  }
  body.add("QuantizeLinear", {values, only_number(body, scale), zero});
  body.give(0);
}

// The sums of a product of codes, times both scales. They broadcast against the sums.
std::string scaled_sums(Definition& body, const std::string& sums, const std::string& left_scale,
                        const std::string& right_scale) {
  return body.add("Mul",
                  {sums, body.add("Mul", {widened(body, left_scale), widened(body, right_scale)})});
}

void define_dynamic_matmul(NodeReader& /*node*/, Definition& body) {
  enum : uint8_t { kValues, kCodes, kScale, kZero, kBias };
  body.expect({kValues, kCodes, kScale}, kBias + 1, 1);
  const std::string codes = body.add("DynamicQuantizeLinear", {body.input(kValues)});
  const std::string scale = body.fresh("scale");
  const std::string zero = body.fresh("zero_point");
  body.last().outputs = {codes, scale, zero};
  const std::string sums =
      body.add_main("MatMul", {less_zero_point(body, codes, zero),
                               less_zero_point(body, body.input(kCodes), body.input(kZero))});
  body.plus(scaled_sums(body, sums, scale, body.input(kScale)), body.input(kBias));
  body.give(0);
}

void define_matmul_to_float(NodeReader& /*node*/, Definition& body) {
  enum : uint8_t { kLeft, kRight, kLeftScale, kRightScale, kLeftZero, kRightZero, kBias };
  body.expect({kLeft, kRight, kLeftScale, kRightScale}, kBias + 1, 1);
  const std::string sums = body.add_main(
      "MatMul", {less_zero_point(body, body.input(kLeft), only_number(body, kLeftZero)),
                 less_zero_point(body, body.input(kRight), body.input(kRightZero))});
  const std::string product =
      scaled_sums(body, sums, body.input(kLeftScale), body.input(kRightScale));
  body.plus(cast_to(body, product, body.input_dtype(kLeftScale).value_or(DType::kFloat32)),
            body.input(kBias));
  body.give(0);
}

void define_integer_gemm(NodeReader& node, Definition& body) {
  enum : uint8_t { kLeft, kLeftScale, kLeftZero, kRight, kRightScale, kRightZero, kBias, kScale };
  body.expect({kLeft, kLeftScale, kRight, kRightScale}, kScale + 2, 1);
  Definition::Attributes attributes;
  copy_attributes<int64_t>(node, {"transA", "transB"}, attributes);
  const Shape columns = node.flag("transB", false) ? Shape{-1, 1} : Shape{-1};
  const std::string sums = body.add_main(
      "Gemm",
      {less_zero_point(body, body.input(kLeft), only_number(body, kLeftZero)),
       less_zero_point(body, body.input(kRight), shaped(body, body.input(kRightZero), columns)),
       node.has_input(kBias) ? widened(body, body.input(kBias)) : ""},
      attributes);
  const std::string left_scale = body.add(
      "Mul",
      {only_number(body, kLeftScale), body.constant(Tensor::scalar(node.get("alpha", 1.0F)))});
  const std::string product = scaled_sums(body, sums, left_scale, body.input(kRightScale));
  if (!node.has_input(kScale) && !node.has_input(kScale + 1)) {
    body.give(0);
    return;
  }
  body.expect({kScale, kScale + 1}, kScale + 2, 1);
  give_encoded(body, product, kScale, kLeft);
}

std::string first_columns(Definition& body, const std::string& matrix, int64_t count) {
  return body.add("Slice",
                  {matrix, body.integers({0}), body.integers({count}), body.integers({1})});
}

// A matrix of the codes in `bytes`, which hold the earlier code in the lower bits.
std::string unpacked_codes(Definition& body, const std::string& bytes, int64_t rows, int64_t bits) {
  if (bits == kBitsInByte) return shaped(body, bytes, {rows, -1});
  std::vector<uint8_t> shifts;
  for (int64_t shift = 0; shift < kBitsInByte; shift += bits) shifts.push_back(shift);
  const std::string shifted =
      body.add("BitShift", {shaped(body, bytes, {rows, -1, 1}), body.constant(Tensor::of(shifts))},
               {{"direction", "RIGHT"}});
  const std::string count = body.constant(Tensor::scalar<uint8_t>(1 << bits));
  return shaped(body, body.add("Mod", {shifted, count}), {rows, -1});
}

int64_t read_positive(NodeReader& node, const std::string& attribute) {
  const auto value = node.require<int64_t>(attribute);
  if (value < 1) node.refuse(attribute, "must be positive");
  return value;
}

void define_packed_matmul(NodeReader& node, Definition& body) {
  enum : uint8_t { kValues, kCodes, kScales, kZeros, kGroups, kBias };
  body.expect({kValues, kCodes, kScales}, kBias + 1, 1);
  if (node.has_input(kGroups)) throw InputError("input 4, g_idx, is not supported");
  if (node.flag("weight_prepacked", false)) node.refuse("weight_prepacked", "is not supported");
  node.find<int64_t>("accuracy_level");  // the least precision allowed, and float32 meets them all
  const auto bits = node.get<int64_t>("bits", 4);
  if (bits != 2 && bits != 4 && bits != kBitsInByte) node.refuse("bits", "must be 2, 4 or 8");
  const int64_t depth = read_positive(node, "K");
  const int64_t rows = read_positive(node, "N");
  const int64_t block = read_positive(node, "block_size");
  const int64_t blocks = (depth - 1) / block + 1;

  std::string zeros = body.input(kZeros);
  if (zeros.empty()) {
    zeros = body.constant(Tensor::scalar(static_cast<float>(1 << (bits - 1))));
  } else {
    if (!is_floating(body.input_dtype(kZeros).value_or(DType::kUInt8))) {
      zeros = first_columns(body, unpacked_codes(body, zeros, rows, bits), blocks);
    }
    zeros = shaped(body, zeros, {rows, blocks, 1});
  }
  const std::string codes =
      shaped(body, unpacked_codes(body, body.input(kCodes), rows, bits), {rows, blocks, block});
  const std::string padded =
      body.add("Mul", {less_zero_point(body, codes, zeros),
                       widened(body, shaped(body, body.input(kScales), {rows, blocks, 1}))});
  const std::string weights =
      cast_to(body, first_columns(body, shaped(body, padded, {rows, -1}), depth),
              body.input_dtype(kScales).value_or(DType::kFloat32));
  body.plus(body.add_main("MatMul", {body.input(kValues), body.add("Transpose", {weights})}),
            body.input(kBias));
  body.give(0);
}

FusedOperator on_two_codes(const std::string& op) {
  return {[op](NodeReader& /*node*/, Definition& body) {
    body.expect({0, 1, 3, 4, 6}, 8, 1);
    give_encoded(body, body.add_main(op, {decoded_input(body, 0), decoded_input(body, 3)}), 6, 0);
  }};
}

using AttributesOf = void (*)(NodeReader&, Definition::Attributes&);

FusedOperator on_codes(const std::string& op, AttributesOf read = nullptr) {
  return {[op, read](NodeReader& node, Definition& body) {
    body.expect({0, 1, 3}, 5, 1);
    Definition::Attributes attributes;
    if (read != nullptr) read(node, attributes);
    give_encoded(body, body.add_main(op, {decoded_input(body, 0)}, attributes), 3, 0);
  }};
}

void read_leak(NodeReader& node, Definition::Attributes& to) {
  copy_attributes<float>(node, {"alpha"}, to);
}

void read_channels_first(NodeReader& node, Definition::Attributes& /*to*/) {
  if (node.flag("channels_last", false)) node.refuse("channels_last", "is not supported");
}

void read_pool_window(NodeReader& node, Definition::Attributes& to) {
  read_channels_first(node, to);
  copy_attributes<std::string>(node, {"auto_pad"}, to);
  copy_attributes<int64_t>(node, {"ceil_mode", "count_include_pad"}, to);
  copy_attributes<std::vector<int64_t>>(node, {"kernel_shape", "pads", "strides"}, to);
}

// Before opset 13, Softmax spans all the axes from `axis` on.
void read_softmax_axis(NodeReader& node, Definition::Attributes& to) {
  const auto axis = node.get<int64_t>("axis", -1);
  if (node.require<int64_t>("opset") < 13 && axis != -1) {
    node.refuse("axis", "must be -1 below opset 13");
  }
  to["axis"] = axis;
}

void define_concat_of_codes(NodeReader& node, Definition& body) {
  constexpr size_t kFirst = 2;
  const size_t count = node.node().inputs.size();
  body.expect({0, 1, kFirst}, count, 1);
  Definition::Names parts;
  for (size_t input = kFirst; input < count; input += 3) {
    body.expect({input, input + 1}, count, 1);
    parts.push_back(decoded_input(body, input));
  }
  give_encoded(body, body.add_main("Concat", parts, {{"axis", node.require<int64_t>("axis")}}), 0,
               kFirst);
}

}  // namespace

FusedOperators quantized_fused_operators() {
  return {
      {"DynamicQuantizeMatMul", {define_dynamic_matmul}},
      {"MatMulIntegerToFloat", {define_matmul_to_float}},
      {"MatMulNBits", {define_packed_matmul}},
      {"QGemm", {define_integer_gemm}},
      {"QLinearAdd", on_two_codes("Add")},
      {"QLinearAveragePool", on_codes("AveragePool", read_pool_window)},
      {"QLinearConcat", {define_concat_of_codes}},
      {"QLinearGlobalAveragePool", on_codes("GlobalAveragePool", read_channels_first)},
      {"QLinearLeakyRelu", on_codes("LeakyRelu", read_leak)},
      {"QLinearMul", on_two_codes("Mul")},
      {"QLinearSigmoid", on_codes("Sigmoid")},
      {"QLinearSoftmax", on_codes("Softmax", read_softmax_axis)},
  };
}

}  // namespace wring
