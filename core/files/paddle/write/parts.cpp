#include <algorithm>

#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"

namespace wring::paddle::writing {
namespace {

Value rearranged(Builder& builder, const std::string& type, const Value& x, Attributes attributes,
                 int64_t rank) {
  return builder.emit({type, {{"X", x}}, std::move(attributes), "Out", {"XShape"}}, x.dtype, rank);
}

int64_t rank_plus(const Value& x, int64_t change) { return x.rank < 0 ? -1 : x.rank + change; }

}  // namespace

int32_t narrow(int64_t value) {
  return static_cast<int32_t>(std::clamp<int64_t>(value, -INT32_MAX, INT32_MAX));
}

std::vector<int32_t> narrow(const Shape& values) {
  std::vector<int32_t> result;
  result.reserve(values.size());
  for (const int64_t value : values) result.push_back(narrow(value));
  return result;
}

int64_t known_rank(const Value& x) {
  if (x.rank < 0) throw InputError("needs the rank of its input, which shape inference lost");
  return x.rank;
}

Value unary(Builder& builder, const std::string& type, const Value& x, Attributes attributes) {
  return builder.emit({type, {{"X", x}}, std::move(attributes)}, x.dtype, x.rank);
}

// With an axis of -1, Paddle broadcasts as ONNX does.
Value binary(Builder& builder, const std::string& type, const Value& x, const Value& y) {
  const bool is_arithmetic = type.starts_with("elementwise_");
  Call call{type, {{"X", x}, {"Y", y}}};
  if (!type.starts_with("logical_")) call.attributes["axis"] = -1;
  return builder.emit(call, is_arithmetic ? x.dtype : DType::kBool,
                      std::min(x.rank, y.rank) < 0 ? -1 : std::max(x.rank, y.rank));
}

Value along(Builder& builder, const std::string& type, const Value& x, const Value& y,
            int64_t axis) {
  return builder.emit({type, {{"X", x}, {"Y", y}}, {{"axis", narrow(axis)}}}, x.dtype, x.rank);
}

Value affine(Builder& builder, const Value& x, float factor, float offset) {
  if (factor == 1 && offset == 0) return x;
  return unary(builder, "scale", x,
               {{"scale", factor}, {"bias", offset}, {"bias_after_scale", true}});
}

Value converted(Builder& builder, const Value& x, DType dtype) {
  if (x.dtype == dtype) return x;
  const Attributes types{{"in_dtype", dtype_to_paddle(x.dtype)},
                         {"out_dtype", dtype_to_paddle(dtype)}};
  return builder.emit({"cast", {{"X", x}}, types}, dtype, x.rank);
}

Value reshaped(Builder& builder, const Value& x, const Shape& shape) {
  return rearranged(builder, "reshape2", x, {{"shape", narrow(shape)}}, std::ssize(shape));
}

Value transposed(Builder& builder, const Value& x, const Shape& order) {
  return rearranged(builder, "transpose2", x, {{"axis", narrow(order)}}, std::ssize(order));
}

Value unsqueezed(Builder& builder, const Value& x, const Shape& axes) {
  if (axes.empty()) return x;
  return rearranged(builder, "unsqueeze2", x, {{"axes", narrow(axes)}},
                    rank_plus(x, std::ssize(axes)));
}

Value squeezed(Builder& builder, const Value& x, const Shape& axes) {
  if (axes.empty()) return x;
  return rearranged(builder, "squeeze2", x, {{"axes", narrow(axes)}},
                    rank_plus(x, -std::ssize(axes)));
}

Value sliced(Builder& builder, const Value& x, int64_t axis, int64_t start, int64_t end) {
  return builder.emit({"slice",
                       {{"Input", x}},
                       {{"axes", narrow(Shape{axis})},
                        {"starts", narrow(Shape{start})},
                        {"ends", narrow(Shape{end})},
                        {"infer_flags", narrow(Shape{1})},
                        {"decrease_axis", narrow(Shape{})}}},
                      x.dtype, x.rank);
}

Value gathered(Builder& builder, const Value& x, const Value& indices, int64_t axis) {
  return builder.emit({"gather", {{"X", x}, {"Index", indices}}, {{"axis", narrow(axis)}}}, x.dtype,
                      x.rank);
}

Value shape_of(Builder& builder, const Value& x) {
  return builder.emit({"shape", {{"Input", x}}}, DType::kInt32, 1);
}

// `str_value` keeps the digits that `value` lacks.
Value filled(Builder& builder, const Value& shape, int64_t rank, double value, DType dtype) {
  return builder.emit({"fill_constant",
                       {{"ShapeTensor", shape}},
                       {{"shape", Shape{}},
                        {"dtype", dtype_to_paddle(dtype)},
                        {"value", static_cast<float>(value)},
                        {"str_value", fmt::to_string(value)},
                        {"force_cpu", false}}},
                      dtype, rank);
}

}  // namespace wring::paddle::writing
