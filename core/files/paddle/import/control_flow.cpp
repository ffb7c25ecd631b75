// Conditional blocks and loops.
//
// Such an operator lists under Out the outer variables that its blocks write. It may also have
// Results, which are its blocks' own variables: those under Then or Else for a conditional, and for
// a loop those under Next, which start as Initial and are called Arguments inside.
#include <algorithm>

#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"

namespace wring::paddle {
namespace {

std::optional<BlockIndex> block_of(const Operator& op, const std::string& attribute) {
  const auto found = op.attributes.find(attribute);
  const auto* block =
      found == op.attributes.end() ? nullptr : std::get_if<BlockIndex>(&found->second);
  return block == nullptr ? std::nullopt : std::optional(*block);
}

void translate_block(OperatorReader& op, const char* attribute) {
  op.ignore(attribute);
  if (const auto block = block_of(op.source(), attribute)) {
    op.translation().translate_block(block->index);
  }
}

void add_graph_output(OperatorReader& op, const std::string& tensor) {
  std::string copy = op.node("Identity", {tensor});
  op.translation().graph().outputs.push_back(std::move(copy));
}

Names joined(Names first, const Names& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A branch gives zeros for a variable that only the other writes, which nothing may then read.
Graph branch(OperatorReader& op, const std::string& role, const char* block, const Names& variables,
             const Names& results) {
  Translation& translation = op.translation();
  if (variables.size() != results.size()) {
    throw InputError("its branches give different numbers of results; export the model again");
  }
  translation.enter(role);
  translate_block(op, block);
  for (size_t i = 0; i < variables.size(); ++i) {
    const Variable& result = translation.declaration(results[i]);
    if (const Value* value = translation.find(variables[i])) {
      const std::string tensor = op.converted(*value, result.dtype);
      const bool lacks_axis = value->rank() == 0 && result.shape.size() == 1;
      add_graph_output(op, lacks_axis ? op.unsqueeze(tensor, {0}) : tensor);
    } else {
      add_graph_output(op,
                       op.filled(op.constant(Integers(result.shape.size(), 1)), 0, result.dtype));
    }
  }
  return translation.leave();
}

void add_owner(OperatorReader& op, const std::string& type, Names inputs, std::vector<Graph> graphs,
               const Names& results) {
  if (results.empty()) return;
  const Names made = op.node(type, std::move(inputs), {}, results.size());
  op.translation().graph().nodes.back().subgraphs = std::move(graphs);
  for (size_t i = 0; i < results.size(); ++i) op.output_variable(results[i], made[i]);
}

void conditional(OperatorReader& op) {
  op.ignore({"Input", "skip_eager_deletion_vars"});
  if (!op.flag("is_scalar_condition", true)) op.refuse("a condition on its inputs' sizes");
  const std::string condition = op.input_as(DType::kBool, "Cond");
  const Names written = op.results("Out");
  const Names results = joined(op.results("Results"), written);
  std::vector<Graph> graphs;
  graphs.push_back(
      branch(op, "then_branch", "sub_block", joined(op.variables("Then"), written), results));
  graphs.push_back(
      branch(op, "else_branch", "else_block", joined(op.variables("Else"), written), results));
  add_owner(op, "If", {condition}, std::move(graphs), results);
}

void select_input(OperatorReader& op) {
  const Names choices = op.variables("X");
  if (choices.size() != 2) op.refuse("a choice among other than two");
  const std::string condition = op.input_as(DType::kBool, "Mask");
  std::vector<Graph> graphs;
  graphs.push_back(branch(op, "then_branch", "", {choices[1]}, op.results()));
  graphs.push_back(branch(op, "else_branch", "", {choices[0]}, op.results()));
  add_owner(op, "If", {condition}, std::move(graphs), op.results());
}

void loop(OperatorReader& op) {
  op.ignore({"X", "skip_eager_deletion_vars"});
  Translation& translation = op.translation();
  Names written = op.results("Out");
  std::erase_if(written,
                [&](const std::string& name) { return translation.find(name) == nullptr; });
  const Names initial = joined(op.variables("Initial"), written);
  const Names arguments = joined(op.variables("Arguments"), written);
  const Names next = joined(op.variables("Next"), written);
  const Names results = joined(op.results("Results"), written);
  if (arguments.size() != initial.size() || next.size() != initial.size() ||
      results.size() != initial.size()) {
    throw InputError("its body does not give what it takes; export the model again");
  }
  Names inputs{"", op.scalar("Condition", 0, DType::kBool)};
  for (const std::string& variable : initial) inputs.push_back(translation.value(variable).tensor);

  translation.enter("body");
  translation.add_input("iteration", {DType::kInt64, std::vector<Dimension>()});
  translation.add_input("condition", {DType::kBool, std::vector<Dimension>()});
  for (const std::string& argument : arguments) {
    const Variable& declared = translation.declaration(argument);
    const TensorType type{declared.dtype, std::vector<Dimension>(declared.shape.size())};
    translation.bind(argument, translation.add_input(argument, type));
  }
  translate_block(op, "sub_block");
  add_graph_output(op, op.scalar({"NextCondition", "Condition"}, 0, DType::kBool));
  for (const std::string& variable : next) add_graph_output(op, translation.value(variable).tensor);
  std::vector<Graph> graphs;
  graphs.push_back(translation.leave());
  add_owner(op, "Loop", inputs, std::move(graphs), results);
}

// Its value is X, and it overwrites its other operand.
void assign_into(OperatorReader& op) {
  op.ignore("Output");
  op.output(op.input());
}

constexpr Rule kControlFlowRules[] = {
    {"", "assign_out_ X Output", assign_into},
    {"conditional_block", "if Cond", conditional, "Results"},
    {"select_input", "", select_input},
    {"while", "while Condition", loop, "Results"},
};

// Whether `ops` begin with two blocks that run on a condition and on its negation.
bool is_if_else(std::span<const Operator> ops) {
  if (ops.size() < 3 || ops[0].type != "conditional_block" || ops[1].type != "logical_not" ||
      ops[2].type != "conditional_block" || !block_of(ops[2], "sub_block")) {
    return false;
  }
  const std::string condition = sole_variable(ops[0].inputs, "Cond");
  const auto writes_condition = [&](const Operator& op) {
    const auto written = op.outputs.find("Out");
    return written != op.outputs.end() && std::ranges::count(written->second, condition) > 0;
  };
  return sole_variable(ops[1].inputs, "X") == condition &&
         sole_variable(ops[1].outputs, "Out") == sole_variable(ops[2].inputs, "Cond") &&
         std::ranges::none_of(ops.first(3), writes_condition);
}

// Moves into `both` the selections that `ops` begin with, after their mask. Returns their count.
size_t take_selections(std::span<Operator> ops, Operator& both) {
  if (ops.empty() || ops[0].type != "cast" ||
      sole_variable(ops[0].inputs, "X") != sole_variable(both.inputs, "Cond")) {
    return 0;
  }
  size_t count = 0;
  for (Operator& op : ops.subspan(1)) {
    if (op.type != "select_input" || op.inputs["X"].size() != 2 ||
        sole_variable(op.inputs, "Mask") != sole_variable(ops[0].outputs, "Out")) {
      break;
    }
    both.inputs["Else"].push_back(op.inputs["X"][0]);
    both.inputs["Then"].push_back(op.inputs["X"][1]);
    both.outputs["Results"].push_back(sole_variable(op.outputs, "Out"));
    ++count;
  }
  return count;
}

}  // namespace

Rules control_flow_rules() { return kControlFlowRules; }

void join_branches(Block& block) {
  std::vector<Operator> kept;
  for (std::span<Operator> ops = block.operators; !ops.empty();) {
    if (!is_if_else(ops)) {
      kept.push_back(std::move(ops[0]));
      ops = ops.subspan(1);
      continue;
    }
    Operator both = std::move(ops[0]);
    both.attributes["else_block"] = *block_of(ops[2], "sub_block");
    Names& written = both.outputs["Out"] = joined(both.outputs["Out"], ops[2].outputs["Out"]);
    std::ranges::sort(written);
    written.erase(std::ranges::unique(written).begin(), written.end());
    const size_t selections = take_selections(ops.subspan(3), both);
    kept.push_back(std::move(ops[1]));
    kept.push_back(std::move(both));
    if (selections > 0) kept.push_back(std::move(ops[3]));
    ops = ops.subspan(selections > 0 ? 4 + selections : 3);
  }
  block.operators = std::move(kept);
}

}  // namespace wring::paddle
