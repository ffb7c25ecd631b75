#include <algorithm>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle::writing {
namespace {

Shape counting(int64_t first, int64_t count) {
  Shape numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

int64_t from_front(int64_t axis, const Value& x) {
  return axis >= 0 ? axis : normalize_axis(axis, known_rank(x));
}

Shape from_front(Shape axes, const Value& x) {
  for (int64_t& axis : axes) axis = from_front(axis, x);
  return axes;
}

// -1 if it is not fixed.
int64_t size_along(const Builder& builder, size_t input, int64_t axis) {
  const std::optional<Shape> shape = builder.shape(builder.node().input(input));
  return shape ? shape->at(axis) : -1;
}

// Paddle takes the sizes that a model computes as int32.
Value sizes(Builder& builder, size_t input) {
  return converted(builder, builder.input(input), DType::kInt32);
}

Values write_shape(Builder& builder) {
  Value shape = shape_of(builder, builder.input(0));
  const int64_t start = builder.node().integer("start", 0);
  const int64_t end = builder.node().integer("end", INT64_MAX);
  if (start != 0 || end != INT64_MAX) shape = sliced(builder, shape, 0, start, end);
  return {converted(builder, shape, DType::kInt64)};
}

Values write_size(Builder& builder) {
  return {builder.emit({"size", {{"Input", builder.input(0)}}}, DType::kInt64, 0)};
}

// In Paddle a 0 always copies the input's size, which differs only for an empty tensor.
Values write_reshape(Builder& builder) {
  const Value x = builder.input(0);
  if (builder.constant(1) != nullptr) {
    const Shape shape = builder.integers(1, "sizes");
    if (builder.node().integer("allowzero", 0) != 0 && std::ranges::count(shape, 0) > 0) {
      throw InputError("makes an empty tensor");
    }
    return {reshaped(builder, x, shape)};
  }
  return {builder.emit({"reshape2",
                        {{"X", x}, {"Shape", sizes(builder, 1)}},
                        {{"shape", narrow(Shape{})}},
                        "Out",
                        {"XShape"}},
                       x.dtype, size_along(builder, 1, 0))};
}

Value merge_axes(Builder& builder, const Value& x, int64_t first, int64_t last) {
  if (first == last) return x;
  return builder.emit({"flatten_contiguous_range",
                       {{"X", x}},
                       {{"start_axis", narrow(first)}, {"stop_axis", narrow(last)}},
                       "Out",
                       {"XShape"}},
                      x.dtype, x.rank - (last - first));
}

Values write_flatten(Builder& builder) {
  const Value x = builder.input(0);
  const int64_t axis = from_front(builder.node().integer("axis", 1), x);
  if (axis == 0) return {reshaped(builder, x, {1, -1})};
  if (axis == known_rank(x)) return {reshaped(builder, x, {-1, 1})};
  return {merge_axes(builder, merge_axes(builder, x, axis, x.rank - 1), 0, axis - 1)};
}

Values write_squeeze(Builder& builder) {
  const Value x = builder.input(0);
  Shape axes = from_front(builder.integers(1, "axes"), x);
  for (int64_t axis = 0; !builder.has_input(1) && axis < known_rank(x); ++axis) {
    if (size_along(builder, 0, axis) < 0) throw InputError("needs axes, or a fixed shape");
    if (size_along(builder, 0, axis) == 1) axes.push_back(axis);
  }
  std::ranges::sort(axes);
  return {squeezed(builder, x, axes)};
}

Values write_unsqueeze(Builder& builder) {
  const Value x = builder.input(0);
  Shape axes = builder.integers(1, "axes");
  for (int64_t& axis : axes) axis += axis < 0 ? known_rank(x) + std::ssize(axes) : 0;
  std::ranges::sort(axes);
  return {unsqueezed(builder, x, axes)};
}

Values write_transpose(Builder& builder) {
  const Value x = builder.input(0);
  Shape order = builder.node().integers("perm");
  if (order.empty()) {
    order = counting(0, known_rank(x));
    std::ranges::reverse(order);
  }
  return {transposed(builder, x, order)};
}

Values write_concat(Builder& builder) {
  Call call{"concat", {}, {{"axis", narrow(builder.node().integer("axis", 0))}}};
  for (const std::string& input : builder.node().inputs) {
    const Tensor* constant = builder.index().constant(input);
    if (constant == nullptr || constant->size() > 0) {
      call.inputs.emplace_back("X", builder.value(input));
    }
  }
  return {builder.emit(call, builder.input(0).dtype, builder.input(0).rank)};
}

Values write_split(Builder& builder) {
  const Value x = builder.input(0);
  const int64_t axis = from_front(builder.node().integer("axis", 0), x);
  const int64_t parts = std::ssize(builder.node().outputs);
  const bool is_computed = builder.has_input(1) && builder.constant(1) == nullptr;
  Shape sections = is_computed ? Shape(parts, -1) : builder.integers(1, "sizes");
  if (const int64_t size = size_along(builder, 0, axis); sections.empty() && size > 0) {
    sections.assign(parts, divide_up(size, parts));
    sections.back() = size - sections.front() * (parts - 1);
  }
  Call call{"split",
            {{"X", x}},
            {{"axis", narrow(axis)},
             {"sections", narrow(sections)},
             {"num", sections.empty() ? narrow(parts) : 0}}};
  if (is_computed) {
    const Value all = sizes(builder, 1);
    for (int64_t i = 0; i < parts; ++i) {
      call.inputs.emplace_back("SectionsTensorList", sliced(builder, all, 0, i, i + 1));
    }
  }
  Values results;
  for (int64_t i = 0; i < parts; ++i) {
    call.other_results.emplace_back("Out",
                                    results.emplace_back(builder.temporary(x.dtype, x.rank)));
  }
  builder.emit(call);
  return results;
}

// Paddle reads an end of -1 in its own way when it steps backwards. So those axes are flipped,
// where index i becomes -1 - i.
Value flip_backward_axes(Builder& builder, const Shape& axes, Shape& steps, Shape& starts,
                         Shape& ends) {
  Shape flipped;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (steps[i] > 0) continue;
    if (starts.empty() || ends.empty()) throw InputError("needs constant bounds to step backwards");
    flipped.push_back(axes[i]);
    steps[i] = -narrow(steps[i]);
    starts[i] = -1 - starts[i];
    ends[i] = -1 - ends[i];
  }
  const Value x = builder.input(0);
  return flipped.empty() ? x : unary(builder, "flip", x, {{"axis", narrow(flipped)}});
}

Values write_slice(Builder& builder) {
  const auto bounds = [&](size_t input) {
    return builder.constant(input) != nullptr ? builder.integers(input, "bounds") : Shape{};
  };
  Shape starts = bounds(1);
  Shape ends = bounds(2);
  Shape axes = from_front(builder.integers(3, "axes"), builder.input(0));
  if (axes.empty()) axes = counting(0, std::max<int64_t>(size_along(builder, 1, 0), 0));
  if (axes.empty()) throw InputError("needs axes");
  Shape steps = builder.integers(4, "steps");
  const Value x = flip_backward_axes(builder, axes, steps, starts, ends);

  const Shape computed(axes.size(), -1);
  Call call{
      "slice",
      {{"Input", x}},
      {{"axes", narrow(axes)},
       {"starts", narrow(starts.empty() ? computed : starts)},
       {"ends", narrow(ends.empty() ? computed : ends)},
       {"infer_flags", narrow(starts.empty() || ends.empty() ? computed : Shape(axes.size(), 1))},
       {"decrease_axis", narrow(Shape{})}}};
  if (starts.empty()) call.inputs.emplace_back("StartsTensor", builder.input(1));
  if (ends.empty()) call.inputs.emplace_back("EndsTensor", builder.input(2));
  if (std::ranges::any_of(steps, [](int64_t step) { return step != 1; })) {
    call.type = "strided_slice";
    call.attributes["strides"] = narrow(steps);
  }
  return {builder.emit(call, x.dtype, x.rank)};
}

// Not every one of Paddle's kernels counts a negative index from the end.
Value indices_along(Builder& builder, int64_t axis) {
  const Tensor* indices = builder.constant(1);
  const auto is_negative = [](int64_t index) { return index < 0; };
  if (indices == nullptr || std::ranges::none_of(indices->to_vector<int64_t>(), is_negative)) {
    return builder.input(1);
  }
  const int64_t size = size_along(builder, 0, axis);
  if (size < 0) throw InputError("has negative indices along an axis of no fixed size");
  return builder.parameter(normalize_indices(*indices, size));
}

Value gather_rows(Builder& builder, const Value& x, const Value& indices) {
  const Value tuples = unsqueezed(builder, indices, {known_rank(indices)});
  return builder.emit({"gather_nd", {{"X", x}, {"Index", tuples}}}, x.dtype,
                      x.rank < 0 ? -1 : x.rank - 1 + indices.rank);
}

Value gather_along(Builder& builder, const Value& x, const Value& indices, int64_t axis) {
  if (known_rank(indices) == 0) {
    return squeezed(builder, gather_along(builder, x, unsqueezed(builder, indices, {0}), axis),
                    {axis});
  }
  // Paddle's `gather` has no kernel for narrower types.
  if (indices.rank == 1 && size_of(x.dtype) >= 4) return gathered(builder, x, indices, axis);
  if (axis == 0) return gather_rows(builder, x, indices);
  Shape to_front = counting(0, known_rank(x));
  std::rotate(to_front.begin(), to_front.begin() + axis, to_front.begin() + axis + 1);
  const Value rows = gather_rows(builder, transposed(builder, x, to_front), indices);
  Shape back = counting(0, rows.rank);
  std::rotate(back.begin(), back.begin() + indices.rank, back.begin() + indices.rank + axis);
  return transposed(builder, rows, back);
}

Values write_gather(Builder& builder) {
  const Value x = builder.input(0);
  const int64_t axis = from_front(builder.node().integer("axis", 0), x);
  if (const Tensor* index = builder.constant(1); index != nullptr && index->rank() == 0) {
    const auto at = index->item<int64_t>();
    return {squeezed(builder, sliced(builder, x, axis, at, at == -1 ? INT64_MAX : at + 1), {axis})};
  }
  const Value indices = indices_along(builder, axis);
  const bool is_table = builder.constant(0) != nullptr && x.rank == 2 && axis == 0 &&
                        (x.dtype == DType::kFloat32 || x.dtype == DType::kInt8);
  if (!is_table || indices.rank == 0) return {gather_along(builder, x, indices, axis)};
  return {builder.emit({"lookup_table_v2",
                        {{"W", x}, {"Ids", converted(builder, indices, DType::kInt64)}},
                        {{"padding_idx", int64_t{-1}}}},
                       x.dtype, builder.result_rank())};
}

Values write_gather_nd(Builder& builder) {
  if (builder.node().integer("batch_dims", 0) != 0) throw InputError("needs batch_dims = 0");
  const Value x = builder.input(0);
  return {builder.emit({"gather_nd", {{"X", x}, {"Index", builder.input(1)}}}, x.dtype,
                       builder.result_rank())};
}

Values write_gather_elements(Builder& builder) {
  const Value x = builder.input(0);
  const int64_t axis = from_front(builder.node().integer("axis", 0), x);
  return {builder.emit({"take_along_axis",
                        {{"Input", x}, {"Index", indices_along(builder, axis)}},
                        {{"Axis", narrow(axis)}},
                        "Result"},
                       x.dtype, x.rank)};
}

Value filled_to_input(Builder& builder, size_t shape, double value, DType dtype) {
  return filled(builder, sizes(builder, shape), size_along(builder, shape, 0), value, dtype);
}

Values write_constant_of_shape(Builder& builder) {
  const auto given = builder.node().attributes.find("value");
  if (given == builder.node().attributes.end())
    return {filled_to_input(builder, 0, 0, DType::kFloat32)};
  const auto& value = std::get<Tensor>(given->second);
  return {filled_to_input(builder, 0, value.item<double>(), value.dtype())};
}

// ONNX broadcasts both ways, and Paddle's expand_v2 only one.
Values write_expand(Builder& builder) {
  const Value x = builder.input(0);
  return {binary(builder, x.dtype == DType::kBool ? "logical_and" : "elementwise_mul",
                 filled_to_input(builder, 1, 1, x.dtype), x)};
}

Values write_tile(Builder& builder) {
  const Value x = builder.input(0);
  if (builder.constant(1) != nullptr) {
    return {unary(builder, "tile", x, {{"repeat_times", narrow(builder.integers(1, "repeats"))}})};
  }
  return {builder.emit(
      {"tile", {{"X", x}, {"RepeatTimes", builder.input(1)}}, {{"repeat_times", narrow(Shape{})}}},
      x.dtype, x.rank)};
}

Values write_range(Builder& builder) {
  const Arguments bounds{
      {"Start", builder.input(0)}, {"End", builder.input(1)}, {"Step", builder.input(2)}};
  return {builder.emit({"range", bounds}, builder.input(0).dtype, 1)};
}

Values write_random_normal_like(Builder& builder) {
  const Value x = builder.input(0);
  return {builder.emit({"gaussian_random",
                        {{"ShapeTensor", shape_of(builder, x)}},
                        {{"shape", Shape{}},
                         {"mean", builder.node().real("mean", 0)},
                         {"std", builder.node().real("scale", 1)},
                         {"seed", 0},
                         {"dtype", dtype_to_paddle(x.dtype)}}},
                       x.dtype, x.rank)};
}

Values write_trilu(Builder& builder) {
  const Shape diagonal = builder.integers(1, "diagonal");
  return {unary(builder, "tril_triu", builder.input(0),
                {{"diagonal", diagonal.empty() ? 0 : narrow(diagonal[0])},
                 {"lower", builder.node().integer("upper", 1) == 0}})};
}

Values write_top_k(Builder& builder) {
  const Value x = builder.input(0);
  const Value indices = builder.temporary(DType::kInt64, x.rank);
  const Call call{.type = "top_k_v2",
                  .inputs = {{"X", x}},
                  .attributes = {{"k", narrow(builder.integers(1, "k").at(0))},
                                 {"axis", narrow(builder.node().integer("axis", -1))},
                                 {"largest", builder.node().integer("largest", 1) != 0},
                                 {"sorted", true}},
                  .other_results = {{"Indices", indices}}};
  return {builder.emit(call, x.dtype, x.rank), indices};
}

Values write_one_hot(Builder& builder) {
  const Value indices = converted(builder, builder.input(0), DType::kInt64);
  const int64_t rank = known_rank(indices) + 1;
  if (normalize_axis(builder.node().integer("axis", -1), rank) != rank - 1) {
    throw InputError("can add only a last axis");
  }
  const Tensor* values = builder.constant(2);
  if (values == nullptr || values->to_vector<double>() != std::vector<double>{0, 1}) {
    throw InputError("needs the constant values 0 and 1");
  }
  const Call call{"one_hot_v2",
                  {{"X", indices}},
                  {{"depth", narrow(builder.integers(1, "depth").at(0))},
                   {"dtype", dtype_to_paddle(DType::kFloat32)}}};
  return {converted(builder, builder.emit(call, DType::kFloat32, rank), values->dtype())};
}

// pad3d, which alone has these modes, pads the last three of five axes and lists the last first.
Value pad_from_content(Builder& builder, const Value& x, const Shape& pairs,
                       const std::string& mode) {
  constexpr int64_t kRank = 5;
  if (mode == "wrap") throw InputError("in wrap mode has no translation");
  const int64_t padded = std::min<int64_t>(x.rank, 3);
  if (x.rank > kRank || std::any_of(pairs.begin(), pairs.end() - 2 * padded, std::identity())) {
    throw InputError("in {} mode can pad only the last three of up to five axes", mode);
  }
  Shape paddings(6);
  for (int64_t i = 0; i < padded; ++i) {
    std::copy_n(pairs.end() - 2 * (i + 1), 2, paddings.begin() + 2 * i);
  }
  const Shape added = counting(0, kRank - x.rank);
  const Attributes attributes{{"paddings", narrow(paddings)},
                              {"mode", mode == "edge" ? "replicate" : "reflect"},
                              {"value", 0.0F},
                              {"data_format", "NCDHW"}};
  return squeezed(builder, unary(builder, "pad3d", unsqueezed(builder, x, added), attributes),
                  added);
}

Values write_pad(Builder& builder) {
  const Value x = builder.input(0);
  const Shape pads = builder.integers(1, "pads");
  const Shape axes = builder.has_input(3) ? from_front(builder.integers(3, "axes"), x)
                                          : counting(0, known_rank(x));
  Shape pairs(2 * known_rank(x));
  for (size_t i = 0; i < axes.size(); ++i) {
    pairs.at(2 * axes[i]) = pads.at(i);
    pairs.at(2 * axes[i] + 1) = pads.at(axes.size() + i);
  }
  if (std::ranges::any_of(pairs, [](int64_t count) { return count < 0; })) {
    throw InputError("has negative pads");
  }
  const std::string mode = builder.node().text("mode", "constant");
  if (mode != "constant") return {pad_from_content(builder, x, pairs, mode)};
  const Tensor* value = builder.constant(2);
  if (builder.has_input(2) && value == nullptr) throw InputError("needs a constant value");
  return {unary(builder, "pad", x,
                {{"paddings", narrow(pairs)},
                 {"pad_value", value != nullptr ? value->item<float>() : 0.0F}})};
}

Values write_depth_to_space(Builder& builder) {
  Value x = builder.input(0);
  const int64_t factor = builder.node().integer("blocksize", 1);
  if (builder.node().text("mode", "DCR") == "DCR") {
    const int64_t channels = size_along(builder, 0, 1);
    if (channels < 0) throw InputError("in DCR mode needs a fixed number of channels");
    const Tensor order = swap_axes(reshape(iota(channels), {factor * factor, -1}), 0, 1);
    x = gathered(builder, x, builder.parameter(reshape(order, {-1})), 1);
  }
  return {unary(builder, "pixel_shuffle", x,
                {{"upscale_factor", narrow(factor)}, {"data_format", "NCHW"}})};
}

}  // namespace

Definitions array_definitions() {
  return {
      {"Concat", write_concat, {"axis"}},
      {"ConstantOfShape", write_constant_of_shape, {"value"}},
      {"DepthToSpace", write_depth_to_space, {"blocksize", "mode"}},
      {"Expand", write_expand},
      {"Flatten", write_flatten, {"axis"}},
      {"Gather", write_gather, {"axis"}},
      {"GatherElements", write_gather_elements, {"axis"}},
      {"GatherND", write_gather_nd, {"batch_dims"}},
      {"OneHot", write_one_hot, {"axis"}},
      {"Pad", write_pad, {"mode"}},
      {"RandomNormalLike", write_random_normal_like, {"mean", "scale"}},
      {"Range", write_range},
      {"Reshape", write_reshape, {"allowzero"}},
      {"Shape", write_shape, {"start", "end"}},
      {"Size", write_size},
      {"Slice", write_slice},
      {"Split", write_split, {"axis", "num_outputs"}},
      {"Squeeze", write_squeeze},
      {"Tile", write_tile},
      {"TopK", write_top_k, {"axis", "largest", "sorted"}},
      {"Transpose", write_transpose, {"perm"}},
      {"Trilu", write_trilu, {"upper"}},
      {"Unsqueeze", write_unsqueeze},
  };
}

}  // namespace wring::paddle::writing
