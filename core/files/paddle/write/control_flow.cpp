#include <algorithm>

#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"

namespace wring::paddle::writing {
namespace {

// Its outputs are left unset unless the condition holds.
Values write_branch(Builder& builder, const std::string& role, const Value& condition) {
  const Graph& branch = *std::ranges::find(builder.node().subgraphs, role, &Graph::role);
  const Call call{"conditional_block", {{"Cond", condition}}, {{"is_scalar_condition", true}}};
  return builder.nest({call, "Input", "Scope"}, [&] { return builder.inline_graph(branch, {}); });
}

Values write_if(Builder& builder) {
  const Value condition = builder.input(0);
  const Values taken = write_branch(builder, "then_branch", condition);
  const Values other =
      write_branch(builder, "else_branch", unary(builder, "logical_not", condition));
  const Value mask = converted(builder, condition, DType::kInt32);
  Values results;
  for (size_t i = 0; i < taken.size(); ++i) {
    results.push_back(
        builder.emit({"select_input", {{"X", other[i]}, {"X", taken[i]}, {"Mask", mask}}},
                     taken[i].dtype, taken[i].rank == other[i].rank ? taken[i].rank : -1));
  }
  return results;
}

Values copies(Builder& builder, Values values) {
  for (Value& value : values) value = unary(builder, "assign", value);
  return values;
}

// The state is the body's inputs: the count of iterations, whether to go on, and what is carried.
// Paddle's `while` overwrites it in place.
Values write_loop(Builder& builder) {
  const Node& node = builder.node();
  const Graph& body = node.subgraphs.front();
  if (body.outputs.size() + 1 != body.inputs.size()) throw InputError("has scan outputs");
  const auto goes_on = [&](const Value& count, const Value& condition) {
    Value wanted = reshaped(builder, condition, {});
    if (!builder.has_input(0)) return wanted;
    const Value most = reshaped(builder, builder.input(0), {});
    return binary(builder, "logical_and", wanted, binary(builder, "less_than", count, most));
  };
  const Value zero = builder.parameter(Tensor::scalar(int64_t{0}));
  const Value always = builder.parameter(Tensor::scalar(true));
  Values state{zero, goes_on(zero, builder.has_input(1) ? builder.input(1) : always)};
  for (size_t i = 2; i < node.inputs.size(); ++i) state.push_back(builder.input(i));
  state = copies(builder, state);

  const auto iterate = [&] {
    Values next = builder.inline_graph(body, state);
    next.insert(next.begin(), affine(builder, state[0], 1, 1));
    next[1] = goes_on(next[0], builder.has_input(1) ? next[1] : always);
    for (size_t i = 0; i < next.size(); ++i) {
      if (next[i].rank != state[i].rank) throw InputError("changes the rank of what it carries");
    }
    return copies(builder, next);
  };
  const Call call{"while", {{"Condition", state[1]}}, {{"is_test", true}}};
  builder.nest({call, "X", "StepScopes"}, iterate, state);
  return copies(builder, {state.begin() + 2, state.end()});
}

}  // namespace

Definitions control_flow_definitions() { return {{"If", write_if}, {"Loop", write_loop}}; }

}  // namespace wring::paddle::writing
