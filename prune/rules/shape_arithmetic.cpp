#include <algorithm>

#include "core/files/onnx.h"
#include "core/runtime/operators/shapes.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

using Result = std::optional<Sizes>;

// Sums of numbers below this cannot overflow.
constexpr int64_t kLargestOperand = int64_t{1} << 48U;
// Squaring again and again must not double the work each time.
constexpr size_t kMostFactors = 16;

Result same(Flow& flow) {
  const Sizes* sizes = flow.sizes(0);
  return sizes != nullptr ? Result(*sizes) : std::nullopt;
}

Result cast(Flow& flow) {
  const int64_t to = flow.node().integer("to", 0);
  const bool is_exact = to == dtype_to_onnx(DType::kInt64) || to == dtype_to_onnx(DType::kInt32);
  return is_exact ? same(flow) : std::nullopt;
}

Result gather_sizes(Flow& flow) {
  const Sizes* sizes = flow.sizes(0);
  const auto indices = flow.numbers(1);
  if (sizes == nullptr || !indices) return std::nullopt;
  Sizes result;
  for (const int64_t index : *indices) {
    const std::optional<size_t> position = axis_within(index, sizes->size());
    if (!position) return std::nullopt;
    result.push_back((*sizes)[*position]);
  }
  return result;
}

Result slice_sizes(Flow& flow) {
  const Sizes* sizes = flow.sizes(0);
  const auto starts = flow.numbers(1);
  const auto ends = flow.numbers(2);
  const auto steps = flow.node().input(4).empty() ? std::vector<int64_t>{1} : flow.numbers(4);
  if (sizes == nullptr || !starts || !ends || !steps) return std::nullopt;
  if (starts->size() != 1 || ends->size() != 1 || steps->size() != 1) return std::nullopt;
  const int64_t step = steps->front();
  const SliceRange range = slice_range(starts->front(), ends->front(), step, std::ssize(*sizes));
  Sizes result;
  for (int64_t i = 0; i < range.count; ++i) result.push_back((*sizes)[range.first + i * step]);
  return result;
}

Result concat_sizes(Flow& flow) {
  Sizes result;
  for (size_t input = 0; input < flow.node().inputs.size(); ++input) {
    const Sizes* part = flow.sizes(input);
    if (part == nullptr) return std::nullopt;
    result.insert(result.end(), part->begin(), part->end());
  }
  return result;
}

Result constant_sizes(Flow& flow) {
  const auto shape = flow.numbers(0);
  const auto attribute = flow.node().attributes.find("value");
  if (!shape || attribute == flow.node().attributes.end()) return std::nullopt;
  const Tensor* value = std::get_if<Tensor>(&attribute->second);
  if (value == nullptr || value->dtype() != DType::kInt64) return std::nullopt;
  return Sizes(element_count(*shape), {value->item<int64_t>()});
}

// Applies `combine` to the inputs' elements, which are broadcast.
template <std::optional<Size> (*combine)(Symbols&, const Sizes&), size_t arity = 2>
Result each(Flow& flow) {
  if (flow.node().inputs.size() != arity) return std::nullopt;
  std::vector<const Sizes*> inputs;
  size_t length = 0;
  for (size_t input = 0; input < arity; ++input) {
    inputs.push_back(flow.sizes(input));
    if (inputs.back() == nullptr || inputs.back()->empty()) return std::nullopt;
    length = std::max(length, inputs.back()->size());
  }
  Sizes result;
  for (size_t i = 0; i < length; ++i) {
    Sizes operands;
    for (const Sizes* input : inputs) operands.push_back((*input)[i % input->size()]);
    std::optional<Size> element = combine(flow.symbols(), operands);
    if (!element || element->symbols.size() + element->lanes.size() > kMostFactors) return {};
    result.push_back(*std::move(element));
  }
  return result;
}

bool are_numbers(const Sizes& operands) {
  return std::ranges::all_of(operands, [](const Size& size) {
    return size.is_fixed() && size.factor > -kLargestOperand && size.factor < kLargestOperand;
  });
}

// A value that depends on the operands' lanes, but not in proportion.
Size irregular(Size value, const Sizes& operands) {
  value.lanes = (operands[0] * operands[1]).lanes;
  value.is_irregular = !value.lanes.empty();
  return value;
}

std::optional<Size> multiply(Symbols& /*symbols*/, const Sizes& x) { return x[0] * x[1]; }

template <int64_t sign>
std::optional<Size> add(Symbols& symbols, const Sizes& x) {
  return irregular(are_numbers(x) ? Size{x[0].factor + sign * x[1].factor} : symbols.unknown(), x);
}

std::optional<Size> divide(Symbols& symbols, const Sizes& x) {
  if (are_numbers(x) && !x[1].is(0)) return irregular({x[0].factor / x[1].factor}, x);
  const std::optional<Size> exact = symbols.divide(x[0], x[1]);
  return irregular(exact ? *exact : symbols.unknown(), x);
}

// Only integers that a cut leaves alone, or a size against a negative number, as in an Expand.
std::optional<Size> equal(Symbols& /*symbols*/, const Sizes& x) {
  const bool is_constant = (x[0] * x[1]).is_fixed() && (x[0] * x[1]).lanes.empty();
  if (is_constant) return Size{x[0].factor == x[1].factor ? 1 : 0};
  if (!x[0].is_irregular && x[0].factor > 0 && x[1].is(-1) && x[1].lanes.empty()) return Size{0};
  return std::nullopt;
}

std::optional<Size> where(Symbols& /*symbols*/, const Sizes& x) {
  if (!x[0].is_fixed()) return std::nullopt;
  return x[0].is(0) ? x[2] : x[1];
}

}  // namespace

std::optional<Sizes> evaluate_shape_arithmetic(Flow& flow) {
  static const std::unordered_map<std::string, Result (*)(Flow&)> kOperators{
      {"Identity", same},     {"Reshape", same},        {"Squeeze", same},
      {"Unsqueeze", same},    {"Cast", cast},           {"Gather", gather_sizes},
      {"Slice", slice_sizes}, {"Concat", concat_sizes}, {"ConstantOfShape", constant_sizes},
      {"Add", each<add<1>>},  {"Sub", each<add<-1>>},   {"Mul", each<multiply>},
      {"Div", each<divide>},  {"Equal", each<equal>},   {"Where", each<where, 3>},
  };
  const auto found = kOperators.find(flow.node().op);
  if (found == kOperators.end() || !flow.node().domain.empty()) return std::nullopt;
  return found->second(flow);
}

}  // namespace wring
