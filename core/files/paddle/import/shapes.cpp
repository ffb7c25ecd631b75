// Operators that make tensors, or rearrange all of their elements.
#include <algorithm>
#include <cstdlib>

#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle {
namespace {

// Shapes and axes are far smaller. A larger fill is left to the model.
constexpr int64_t kLargestConstantFill = 64;

const Keys kShape{"ShapeTensorList", "ShapeTensor", "Shape", "shape"};

Attributes along(int64_t axis) { return {{"axis", axis}}; }

void reshape(OperatorReader& op) { op.output(op.node("Reshape", {op.input(), op.list(kShape)})); }

void transpose(OperatorReader& op) {
  Integers order = op.integers({"perm", "axis"});
  if (std::ssize(order) != op.rank()) op.refuse("an order that omits or adds axes");
  for (int64_t& axis : order) axis = normalize_axis(axis, op.rank());
  op.output(order.empty() ? op.input() : op.node("Transpose", {op.input()}, {{"perm", order}}));
}

// Paddle passes over an axis whose size is not 1.
void squeeze(OperatorReader& op) {
  const Value x = op.value();
  Integers axes = op.integers("axes");
  if (axes.empty()) axes = range(0, x.rank());
  if (x.rank() - std::ssize(axes) != std::ssize(op.result().shape)) {
    std::erase_if(axes, [&](int64_t axis) { return x.shape[normalize_axis(axis, x.rank())] != 1; });
  }
  const std::string y = op.squeeze(op.input(), axes);
  if (std::ssize(axes) == x.rank()) return op.output_reduced(y);
  op.output(y);
}

// Each axis counts among those that exist by then.
void unsqueeze(OperatorReader& op) {
  Integers added;
  for (int64_t axis : op.integers({"AxesTensorList", "AxesTensor", "axes"})) {
    axis = normalize_axis(axis, op.rank() + std::ssize(added) + 1);
    for (int64_t& earlier : added) earlier += earlier >= axis ? 1 : 0;
    added.push_back(axis);
    check_declared_shape(Shape(added.size()));
  }
  std::ranges::sort(added);
  op.output(op.unsqueeze(op.input(), added));
}

void flatten_to_matrix(OperatorReader& op) {
  op.output(op.node("Flatten", {op.input()}, along(op.integer("axis", 1))));
}

void flatten_range(OperatorReader& op) {
  const std::string x = op.input();
  const int64_t rank = std::max<int64_t>(op.rank(), 1);
  const int64_t first = normalize_axis(op.integer("start_axis", 1), rank);
  const int64_t end = normalize_axis(op.integer("stop_axis", 1), rank) + 1;
  if (first == 1 && end == rank) return op.output(op.node("Flatten", {x}));
  Integers leading(first, 0);
  leading.push_back(-1);
  std::string shape = op.constant(leading);
  if (end < rank) shape = op.node("Concat", {shape, op.sizes(x, end, rank)}, along(0));
  op.output(op.node("Reshape", {x, shape}));
}

Names all_inputs(OperatorReader& op) {
  Names parts;
  for (const Value& item : op.values("X")) parts.push_back(op.converted(item, op.result().dtype));
  return parts;
}

void concat(OperatorReader& op) {
  op.output(op.node("Concat", all_inputs(op), along(op.integer({"AxisTensor", "axis"}, 0))));
}

void stack(OperatorReader& op) {
  const int64_t axis = op.integer("axis", 0);
  Names parts = all_inputs(op);
  for (std::string& part : parts) part = op.unsqueeze(part, {axis});
  op.output(op.node("Concat", parts, along(axis)));
}

// A section of -1 takes what the others leave.
std::string section_sizes(OperatorReader& op, const Keys& sections, int64_t axis) {
  if (op.is_fixed(sections) && std::ranges::count(op.integers(sections), -1) == 0) {
    return op.list(sections);
  }
  const std::string given = op.list(sections);
  const std::string is_rest = op.node("Less", {given, op.number(0, DType::kInt64)});
  axis = normalize_axis(axis, op.rank());
  const std::string spare =
      op.node("Sub", {op.sizes(op.input(), axis, axis + 1), op.node("ReduceSum", {given})});
  return op.node("Where", {is_rest, op.node("Add", {given, spare}), given});
}

void split(OperatorReader& op) {
  op.ignore("num");
  const int64_t axis = op.integer({"AxisTensor", "axis"}, 0);
  Names inputs{op.input()};
  if (const Keys sections{"SectionsTensorList", "sections"}; op.has(sections)) {
    inputs.push_back(section_sizes(op, sections, axis));
  }
  if (!op.results().empty()) op.outputs(op.node("Split", inputs, along(axis), op.results().size()));
}

void unstack(OperatorReader& op) {
  op.ignore("num");
  const int64_t axis = op.integer("axis", 0);
  if (op.results().empty()) return;
  Names parts = op.node("Split", {op.input()}, along(axis), op.results().size());
  for (std::string& part : parts) part = op.squeeze(part, {axis});
  op.outputs(parts);
}

// A size of -1 keeps the input's, as 1 does.
void expand(OperatorReader& op) {
  const Keys keys{"Shape", "expand_shapes_tensor", "shape"};
  std::string shape = op.list(keys);
  if (op.is_fixed(keys)) {
    Integers sizes = op.integers(keys);
    std::ranges::replace(sizes, -1, 1);
    shape = op.constant(sizes);
  } else {
    shape = op.node("Abs", {shape});
  }
  op.output(op.node("Expand", {op.input(), shape}));
}

void expand_as(OperatorReader& op) {
  op.ignore("target_shape");
  const std::string shape =
      op.has("Y") ? op.node("Shape", {op.input("Y")}) : op.list("target_shape");
  op.output(op.node("Expand", {op.input(), shape}));
}

// The counts line up with the last axes.
void tile(OperatorReader& op) {
  const Keys keys{"RepeatTimes", "repeat_times_tensor", "repeat_times"};
  const int64_t spare = op.list_size(keys) - op.rank();
  std::string counts = op.list(keys);
  if (spare < 0) counts = op.node("Concat", {op.constant(Integers(-spare, 1)), counts}, along(0));
  op.output(op.node("Tile", {op.unsqueeze(op.input(), range(0, spare)), counts}));
}

// `pairs` hold what goes before and after each axis from `first_axis` on.
void pad_axes(OperatorReader& op, const Integers& pairs, int64_t first_axis, int64_t axes) {
  const int64_t rank = op.rank();
  if (std::ssize(pairs) != 2 * axes || first_axis + axes > rank) {
    throw InputError("its paddings do not suit its input; export the model again");
  }
  Integers pads(2 * rank, 0);
  for (int64_t axis = 0; axis < axes; ++axis) {
    pads[first_axis + axis] = pairs[2 * axis];
    pads[rank + first_axis + axis] = pairs[2 * axis + 1];
  }
  constexpr const char* kModes[] = {"constant", "reflect", "edge", "edge"};
  const std::string mode = kModes[op.choice("mode", {"constant", "reflect", "replicate", "edge"})];
  const std::string value = op.scalar({"pad_value", "value"}, 0, op.result().dtype);
  op.output(op.node("Pad", {op.input(), op.constant(pads), value}, {{"mode", mode}}));
}

void pad(OperatorReader& op) { pad_axes(op, op.integers("paddings"), 0, op.rank()); }

// Its pairs run from the last axis to the first.
void pad3d(OperatorReader& op) {
  Integers pairs = op.integers({"Paddings", "paddings"});
  if (pairs.size() == 6) std::swap_ranges(pairs.begin(), pairs.begin() + 2, pairs.begin() + 4);
  pad_axes(op, pairs, op.is_channels_last() ? 1 : 2, 3);
}

void shape(OperatorReader& op) {
  op.output(
      op.converted({op.node("Shape", {op.input("Input")}), DType::kInt64}, op.result().dtype));
}

void numel(OperatorReader& op) { op.output_reduced(op.node("Size", {op.input("Input")})); }

// Text, where there is any, holds the value more exactly than the float does.
double fill_value(OperatorReader& op) {
  const double value = op.real({"ValueTensor", "value"}, 0);
  const std::string text = op.text("str_value", "");
  return text.empty() || op.has("ValueTensor") ? value : std::strtod(text.c_str(), nullptr);
}

void fill_shape(OperatorReader& op, const std::string& shape) {
  const DType dtype = op.result().dtype;
  const Keys value{"ValueTensor", "value"};
  op.ignore("str_value");
  op.output(op.is_fixed(value) ? op.filled(shape, fill_value(op), dtype)
                               : op.node("Expand", {op.scalar(value, 0, dtype), shape}));
}

void fill(OperatorReader& op) {
  if (op.is_fixed(kShape) && op.is_fixed("ValueTensor")) {
    const Shape sizes = op.integers(kShape);
    check_declared_shape(sizes);
    if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }))
      op.refuse("a negative size");
    if (element_count(sizes) <= kLargestConstantFill) {
      const Tensor value = scalar_of(fill_value(op), op.result().dtype);
      return op.output(op.constant(row_major(broadcast_to(value, sizes))));
    }
  }
  fill_shape(op, op.list(kShape));
}

void fill_like(OperatorReader& op) { fill_shape(op, op.node("Shape", {op.input()})); }

// One size comes from the input.
void fill_with_batch_size(OperatorReader& op) {
  const Integers sizes = op.integers("shape");
  const int64_t from = normalize_axis(op.integer("input_dim_idx", 0), op.rank("Input"));
  const auto place =
      sizes.begin() + normalize_axis(op.integer("output_dim_idx", 0), std::ssize(sizes));
  fill_shape(op, op.node("Concat",
                         {op.constant(Integers(sizes.begin(), place)),
                          op.sizes(op.input("Input"), from, from + 1),
                          op.constant(Integers(place + 1, sizes.end()))},
                         along(0)));
}

void listed_values(OperatorReader& op) {
  op.ignore("Output");
  const Keys keys{"values",       "value",        "fp32_values", "fp64_values",
                  "int64_values", "int32_values", "bool_values"};
  const Tensor values = *op.translation().constant(op.list(keys, op.result().dtype));
  const Shape sizes = op.integers("shape", op.result().shape);
  check_declared_shape(sizes);
  op.output(op.constant(wring::reshape(values, sizes)));
}

void arange(OperatorReader& op) {
  const DType dtype = op.result().dtype;
  op.output(op.node("Range", {op.scalar("Start", 0, dtype), op.scalar("End", 0, dtype),
                              op.scalar("Step", 1, dtype)}));
}

void gaussian(OperatorReader& op) {
  op.output(op.node("RandomNormalLike", {op.filled(op.list(kShape), 0, op.result().dtype)},
                    {{"mean", op.single("mean", 0)}, {"scale", op.single("std", 1)}}));
}

constexpr Rule kShapeRules[] = {
    {"assign_value", "assign_value_ Output", listed_values},
    {"", "full_int_array", listed_values},
    {"concat", "concat X AxisTensor", concat},
    {"expand_as_v2", "expand_as X Y", expand_as},
    {"expand_v2", "expand X Shape", expand},
    {"fill_any_like", "full_like X ValueTensor", fill_like},
    {"fill_constant", "full", fill},
    {"", "full_with_tensor ValueTensor ShapeTensor", fill},
    {"fill_constant_batch_size_like", "", fill_with_batch_size},
    {"fill_zeros_like", "", fill_like},
    {"flatten2", "", flatten_to_matrix},
    {"flatten_contiguous_range", "flatten", flatten_range},
    {"gaussian_random", "gaussian ShapeTensor", gaussian},
    {"pad", "pad X pad_value", pad},
    {"pad3d", "pad3d X Paddings", pad3d},
    {"range", "arange Start End Step", arange},
    {"reshape", "", reshape},
    {"reshape2", "reshape X Shape", reshape},
    {"shape", "shape64 Input", shape},
    {"", "shape Input", shape},
    {"size", "numel Input", numel},
    {"split", "split X sections axis", split},
    {"", "split_with_num X axis", split},
    {"squeeze2", "squeeze X axes", squeeze},
    {"stack", "stack", stack, "Y"},
    {"tile", "tile X RepeatTimes", tile},
    {"transpose", "", transpose},
    {"transpose2", "transpose", transpose},
    {"unsqueeze2", "unsqueeze X axes", unsqueeze},
    {"unstack", "unstack", unstack, "Y"},
};

}  // namespace

Rules shape_rules() { return kShapeRules; }

}  // namespace wring::paddle
