// Operators that select elements.
#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"
#include "core/tensor/layout.h"

namespace wring::paddle {
namespace {

constexpr int64_t kBeforeFirst = std::numeric_limits<int64_t>::min();

// Going backward, Paddle 2 takes an end of -1 for the place before the first element.
std::string slice_ends(OperatorReader& op, const Keys& ends, const Keys& steps) {
  std::string given = op.list(ends);
  const Integers fixed_steps = op.integers(steps);
  if (op.is_pir() || std::ranges::none_of(fixed_steps, [](int64_t step) { return step < 0; })) {
    return given;
  }
  Integers meant;
  for (const int64_t step : fixed_steps) meant.push_back(step < 0 ? kBeforeFirst : -1);
  const std::string is_last = op.node("Equal", {given, op.number(-1, DType::kInt64)});
  return op.node("Where", {is_last, op.constant(meant), given});
}

void slice(OperatorReader& op) {
  const Keys steps{"StridesTensor", "StridesTensorList", "strides"};
  Names inputs{op.input("Input"), op.list({"StartsTensor", "StartsTensorList", "starts"}),
               slice_ends(op, {"EndsTensor", "EndsTensorList", "ends"}, steps), op.list("axes")};
  if (op.has(steps)) inputs.push_back(op.list(steps));
  Integers dropped = op.integers("decrease_axis");
  // Older programs keep one axis.
  if (std::ssize(dropped) == op.rank("Input") && !dropped.empty() && !op.result().shape.empty()) {
    dropped.pop_back();
  }
  op.output(op.squeeze(op.node("Slice", inputs), dropped));
}

void flip(OperatorReader& op) {
  const Integers axes = op.integers("axis");
  const std::string backward = op.constant(Integers(axes.size(), -1));
  op.output(
      op.node("Slice", {op.input(), backward, op.constant(Integers(axes.size(), kBeforeFirst)),
                        op.constant(axes), backward}));
}

// A column of indices counts as a vector.
void gather(OperatorReader& op) {
  op.ignore("overwrite");
  const std::string indices = op.squeeze(op.input("Index"), range(1, op.rank("Index")));
  op.output(
      op.node("Gather", {op.input(), indices}, {{"axis", op.integer({"Axis", "dim", "axis"}, 0)}}));
}

void gather_nd(OperatorReader& op) {
  op.output_reduced(op.node("GatherND", {op.input(), op.input_as(DType::kInt64, "Index")}));
}

void take_along_axis(OperatorReader& op) {
  op.output(op.node("GatherElements", {op.input("Input"), op.input("Index")},
                    {{"axis", op.integer({"Axis", "axis"}, 0)}}));
}

void one_hot(OperatorReader& op) {
  op.ignore("allow_out_of_range");
  const std::string depth = op.scalar({"depth_tensor", "depth"}, 0, DType::kInt64);
  op.output(op.node("OneHot", {op.input_as(DType::kInt64), depth,
                               op.constant(Tensor::of(std::vector<float>{0, 1}))}));
}

void triangle(OperatorReader& op) {
  const bool is_lower = op.flag("lower", op.source().type.ends_with("tril"));
  op.output(op.node("Trilu", {op.input(), op.scalar("diagonal", 0, DType::kInt64)},
                    {{"upper", int64_t{!is_lower}}}));
}

void top_k(OperatorReader& op) {
  op.ignore("sorted");
  const Names made = op.node(
      "TopK", {op.input(), op.list({"K", "k"})},
      {{"axis", op.integer("axis", -1)}, {"largest", int64_t{op.flag("largest", true)}}}, 2);
  op.output(made[0]);
  op.output(made[1], "Indices");
}

constexpr Rule kIndexingRules[] = {
    {"flip", "flip", flip},
    {"gather", "gather X Index Axis", gather},
    {"gather_nd", "gather_nd X Index", gather_nd},
    {"index_select", "index_select X Index", gather},
    {"one_hot_v2", "one_hot X depth", one_hot},
    {"slice", "slice Input starts ends", slice},
    {"strided_slice", "strided_slice Input starts ends strides", slice},
    {"take_along_axis", "take_along_axis Input Index", take_along_axis, "Result"},
    {"top_k", "", top_k, "Out Indices"},
    {"top_k_v2", "topk X K", top_k, "Out Indices"},
    {"tril_triu", "tril", triangle},
    {"", "triu", triangle},
};

}  // namespace

Rules indexing_rules() { return kIndexingRules; }

}  // namespace wring::paddle
