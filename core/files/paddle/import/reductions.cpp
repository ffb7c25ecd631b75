// Reductions, and the losses and accuracies of models that take a label.
#include <algorithm>
#include <cmath>

#include "core/files/paddle/import/operator_reader.h"
#include "core/tensor/layout.h"

namespace wring::paddle {
namespace {

std::string reduced(OperatorReader& op, const std::string& type, const std::string& x,
                    const Integers& axes, bool keeps_axes) {
  if (axes.empty()) return x;
  Attributes attributes{{"keepdims", int64_t{keeps_axes}}};
  if (type == "ReduceSum") return op.node(type, {x, op.constant(axes)}, attributes);
  attributes["axes"] = axes;
  return op.node(type, {x}, attributes);
}

// Over the axes that the operator names, or else all.
std::string reduced(OperatorReader& op, const std::string& type, const std::string& x) {
  Integers axes = op.integers({"dim", "axis"});
  const bool is_whole = op.flag({"reduce_all", "asvector"}) || axes.empty() || op.rank() == 0;
  if (is_whole) axes = range(0, op.rank());
  return reduced(op, type, x, axes, op.flag({"keep_dim", "keepdim"}));
}

void reduce(OperatorReader& op, const char* type) {
  op.output_reduced(reduced(op, type, op.input_as(op.result().dtype)));
}

void reduce_bools(OperatorReader& op, const char* type) {
  const std::string numbers = op.cast(op.input_as(DType::kBool), DType::kInt32);
  op.output_reduced(op.cast(reduced(op, type, numbers), DType::kBool));
}

void sum(OperatorReader& op) { reduce(op, "ReduceSum"); }
void mean(OperatorReader& op) { reduce(op, "ReduceMean"); }
void greatest(OperatorReader& op) { reduce(op, "ReduceMax"); }
void least(OperatorReader& op) { reduce(op, "ReduceMin"); }
void product(OperatorReader& op) { reduce(op, "ReduceProd"); }
void all(OperatorReader& op) { reduce_bools(op, "ReduceMin"); }
void any(OperatorReader& op) { reduce_bools(op, "ReduceMax"); }

void norm(OperatorReader& op) {
  op.ignore("epsilon");
  const double order = op.real("porder", 2);
  if (order != 1 && order != 2) op.refuse("an order other than 1 or 2");
  reduce(op, order == 1 ? "ReduceL1" : "ReduceL2");
}

void extreme_index(OperatorReader& op, const char* type) {
  const bool flattens = op.flag("flatten");
  const bool keeps_axes = op.flag("keepdims");
  const int64_t axis = op.integer("axis", -1);
  std::string y = op.node(type, {flattens ? op.reshape(op.input(), {-1}) : op.input()},
                          {{"axis", flattens ? 0 : axis}, {"keepdims", int64_t{keeps_axes}}});
  if (flattens) y = op.reshape(y, Integers(op.result().shape.size(), 1));
  op.output_reduced(op.converted({y, DType::kInt64}, op.result().dtype));
}

void arg_max(OperatorReader& op) { extreme_index(op, "ArgMax"); }
void arg_min(OperatorReader& op) { extreme_index(op, "ArgMin"); }

void cumulative_sum(OperatorReader& op) {
  const std::string x = op.input_as(op.result().dtype);
  op.output(op.node(
      "CumSum",
      {op.flag("flatten") ? op.reshape(x, {-1}) : x, op.scalar("axis", -1, DType::kInt64)},
      {{"exclusive", int64_t{op.flag("exclusive")}}, {"reverse", int64_t{op.flag("reverse")}}}));
}

// The share of rows whose label is among their Indices.
void accuracy(OperatorReader& op) {
  op.ignore("Out");
  const std::string labels = op.reshape(op.input_as(DType::kInt64, "Label"), {-1, 1});
  const std::string matches =
      op.cast(op.node("Equal", {op.input("Indices"), labels}), DType::kFloat32);
  const std::string hits = reduced(op, "ReduceMax", matches, {1}, false);
  op.output_reduced(reduced(op, "ReduceMean", hits, {0}, false));
  op.output_reduced(op.cast(reduced(op, "ReduceSum", hits, {0}, false), DType::kInt32), "Correct");
  op.output_reduced(op.cast(op.node("Size", {hits}), DType::kInt32), "Total");
}

// Each sample's loss, with the axis of classes kept at size 1.
std::string entropy_of(OperatorReader& op, const std::string& logarithms, int64_t rank) {
  const int64_t axis = normalize_axis(op.integer("axis", -1), rank);
  const std::string ignored = op.scalar("ignore_index", -100, DType::kInt64);
  if (op.flag("soft_label")) {
    const std::string terms = op.node("Mul", {logarithms, op.input("Label")});
    return op.node("Neg", {reduced(op, "ReduceSum", terms, {axis}, true)});
  }
  std::string labels = op.input_as(DType::kInt64, "Label");
  if (op.rank("Label") < rank) labels = op.unsqueeze(labels, {axis});
  const std::string is_ignored = op.node("Equal", {labels, ignored});
  labels = op.node("Where", {is_ignored, op.number(0, DType::kInt64), labels});
  const std::string chosen = op.node("GatherElements", {logarithms, labels}, {{"axis", axis}});
  return op.node("Where", {is_ignored, op.number(0), op.node("Neg", {chosen})});
}

void cross_entropy(OperatorReader& op) {
  op.output(entropy_of(op, op.node("Log", {op.input()}), op.rank()));
}

void softmax_with_cross_entropy(OperatorReader& op) {
  op.ignore("numeric_stable_mode");
  const std::string x = op.input("Logits");
  const Attributes axis{{"axis", op.integer("axis", -1)}};
  const bool takes_logits = op.flag("use_softmax", true);
  op.output(takes_logits ? op.node("Softmax", {x}, axis) : x);
  const std::string logarithms =
      takes_logits ? op.node("LogSoftmax", {x}, axis) : op.node("Log", {x});
  op.output(entropy_of(op, logarithms, op.rank("Logits")), "Loss");
}

constexpr Rule kReductionRules[] = {
    {"accuracy", "accuracy Out Indices Label", accuracy, "Accuracy Correct Total"},
    {"arg_max", "argmax X axis", arg_max},
    {"arg_min", "argmin X axis", arg_min},
    {"cross_entropy", "", cross_entropy, "Y"},
    {"cross_entropy2", "", cross_entropy, "Y"},
    {"cumsum", "cumsum X axis", cumulative_sum},
    {"mean", "", mean},
    {"p_norm", "p_norm", norm},
    {"reduce_all", "all", all},
    {"reduce_any", "any", any},
    {"reduce_max", "max X axis", greatest},
    {"reduce_mean", "mean X axis", mean},
    {"reduce_min", "min X axis", least},
    {"reduce_prod", "prod X axis", product},
    {"reduce_sum", "sum X axis", sum},
    {"softmax_with_cross_entropy", "cross_entropy_with_softmax Logits Label",
     softmax_with_cross_entropy, "Softmax Loss"},
};

}  // namespace

Rules reduction_rules() { return kReductionRules; }

}  // namespace wring::paddle
