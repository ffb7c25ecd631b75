#include "core/files/paddle/write/builder.h"

#include <algorithm>
#include <set>
#include <span>

#include "core/base/error.h"
#include "core/base/text.h"

namespace wring::paddle::writing {
namespace {

// Programs that say they are older have a vector of one element for a scalar.
constexpr int64_t kProgramVersion = 2'006'000;

constexpr size_t kMostNamedNodes = 3;

using Names = std::set<std::string>;

std::map<std::string, Definition> index_definitions() {
  std::map<std::string, Definition> by_op;
  for (const Definitions& table :
       {array_definitions(), control_flow_definitions(), elementwise_definitions(),
        layer_definitions(), quantization_definitions(), recurrent_definitions()}) {
    for (const Definition& definition : table) by_op.emplace(definition.op, definition);
  }
  return by_op;
}

const Definition& find_definition(const Node& node) {
  static const std::map<std::string, Definition> kDefinitions = index_definitions();
  const auto found = kDefinitions.find(node.op);
  if (found == kDefinitions.end() || !node.domain.empty()) throw InputError("has no translation");
  for (const auto& [name, value] : node.attributes) {
    if (std::ranges::count(found->second.attributes, name) == 0) {
      throw InputError("has the attribute '{}', which has no translation", name);
    }
  }
  return found->second;
}

Slots as_slots(const Arguments& arguments) {
  Slots slots;
  for (const auto& [slot, value] : arguments) slots[slot].push_back(value.name);
  return slots;
}

void insert_names(const Slots& slots, Names& names) {
  for (const auto& [slot, variables] : slots) names.insert(variables.begin(), variables.end());
}

// Keeps what the variables `needed` depend on, and gives all that this reads.
Names drop_unused(Block& block, Names needed) {
  Names mentioned;
  std::vector<Operator> kept;
  for (auto op = block.operators.rbegin(); op != block.operators.rend(); ++op) {
    Names results;
    insert_names(op->outputs, results);
    const auto is_needed = [&](const std::string& name) { return needed.contains(name); };
    if (std::ranges::none_of(results, is_needed)) continue;
    insert_names(op->inputs, needed);
    mentioned.merge(results);
    kept.push_back(std::move(*op));
  }
  std::ranges::reverse(kept);
  block.operators = std::move(kept);
  std::erase_if(block.variables, [&](const Variable& variable) {
    return !needed.contains(variable.name) && !mentioned.contains(variable.name);
  });
  return needed;
}

void rename(Slots& slots, const std::string& from, const std::string& to) {
  for (auto& [slot, variables] : slots) std::ranges::replace(variables, from, to);
}

std::optional<Shape> any_shape(int64_t rank) {
  return rank < 0 ? std::nullopt : std::optional(Shape(rank, -1));
}

}  // namespace

Builder::Builder(const Model& model, WeightForm weight_form)
    : model_(model), weight_form_(weight_form), index_(model.graph), names_(model.graph) {
  result_.program = {.blocks = {Block()}, .version = kProgramVersion};
}

Translation Builder::translate() && {
  for (const char* name : {"feed", "fetch"}) {
    if (index_.scope(name) == nullptr) continue;
    throw InputError("Paddle keeps the name '{}' for itself; rename that tensor", name);
  }
  int32_t column = 0;
  for (const std::string& input : model_.graph.inputs) {
    if (!shape(input)) throw InputError("Paddle must be told the rank of the input '{}'", input);
    values_[input] = declare(input, model_.types.at(input).dtype, shape(input));
    block().operators.push_back(
        {"feed", {{"X", {"feed"}}}, {{"Out", {input}}}, {{"col", column++}}});
  }
  translate_nodes(model_.graph);
  if (!problems_.empty()) {
    std::string lines;
    for (const auto& [problem, nodes] : problems_) {
      lines += fmt::format("\n  {} (at {})", problem, join(nodes, kMostNamedNodes));
    }
    throw InputError(
        "Paddle's format cannot hold these nodes; write ONNX, or export the model without them:{}",
        lines);
  }
  add_boundary();
  return std::move(result_);
}

void Builder::add_boundary() {
  int32_t column = 0;
  for (const std::string& output : model_.graph.outputs) {
    block().operators.push_back(
        {"fetch", {{"X", {value(output).name}}}, {{"Out", {"fetch"}}}, {{"col", column++}}});
  }
  block().variables.push_back({.name = "feed", .kind = VariableKind::kFeed, .persistable = true});
  block().variables.push_back({.name = "fetch", .kind = VariableKind::kFetch, .persistable = true});
  Names ends(model_.graph.inputs.begin(), model_.graph.inputs.end());
  ends.insert("fetch");
  const Names read = drop_unused(block(), std::move(ends));
  std::erase_if(result_.parameters, [&](const auto& entry) { return !read.contains(entry.first); });
  // Paddle Inference refuses a program that has no parameter.
  if (result_.parameters.empty()) parameter(Tensor::scalar(0.0F));
}

void Builder::translate_nodes(const Graph& graph) {
  const int32_t own_block = block_;
  for (const Node& node : graph.nodes) {
    try {
      translate_node(node);
    } catch (const InputError& error) {
      block_ = own_block;
      problems_[fmt::format("{} {}", node.op, error.what())].push_back(node.name);
      // Stand-ins, so that the nodes after it are checked too.
      for (const std::string& output : node.outputs) {
        const auto type = model_.types.find(output);
        const DType dtype = type == model_.types.end() ? DType::kFloat32 : type->second.dtype;
        const std::optional<Shape> sizes = shape(output);
        values_[output] = {output, dtype, sizes ? std::ssize(*sizes) : -1};
      }
    }
  }
}

void Builder::translate_node(const Node& node) {
  node_ = &node;
  const size_t first_operator = block().operators.size();
  const size_t first_variable = block().variables.size();
  const Values results = find_definition(node).write(*this);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const std::string& output = node.outputs[i];
    if (i < results.size() && !output.empty()) {
      bind(output, results[i], first_operator, first_variable);
    } else if (!output.empty() && (index_.is_output(output) || !index_.uses(output).empty())) {
      throw InputError("cannot give its output number {}", i + 1);
    }
  }
}

// The variable that holds a node's result takes the tensor's name and type.
void Builder::bind(const std::string& tensor, Value result, size_t first_operator,
                   size_t first_variable) {
  const auto find_own = [&] {
    const std::span own = std::span(block().variables).subspan(first_variable);
    const auto found = std::ranges::find(own, result.name, &Variable::name);
    return found == own.end() || found->persistable ? nullptr : &*found;
  };
  if (find_own() == nullptr) result = unary(*this, "assign", result);
  for (Operator& op : std::span(block().operators).subspan(first_operator)) {
    rename(op.inputs, result.name, tensor);
    rename(op.outputs, result.name, tensor);
  }
  Variable& variable = *find_own();
  variable.name = result.name = tensor;
  if (const std::optional<Shape> sizes = shape(tensor)) {
    variable.shape = *sizes;
    result.rank = std::ssize(*sizes);
  }
  if (result.rank < 0) throw InputError("has a result of unknown rank, which Paddle must be told");
  values_[tensor] = result;
}

Value Builder::value(const std::string& tensor) {
  const Tensor* values = index_.constant(tensor);
  if (values == nullptr) return values_.at(tensor);
  return parameter(tensor, "", [&] { return *values; });
}

Shape Builder::integers(size_t input, const std::string& what) const {
  if (!has_input(input)) return {};
  if (constant(input) == nullptr) throw InputError("needs constant {}", what);
  return constant(input)->to_vector<int64_t>();
}

std::optional<Shape> Builder::shape(const std::string& tensor) const {
  return known_shape(model_, tensor);
}

int64_t Builder::result_rank() const {
  const std::optional<Shape> sizes = shape(node_->outputs.front());
  return sizes ? std::ssize(*sizes) : -1;
}

Value Builder::parameter(const std::string& owner, const std::string& role,
                         const std::function<Tensor()>& make) {
  if (const auto found = parameters_.find({owner, role}); found != parameters_.end()) {
    return found->second;
  }
  const Tensor values = make();
  dtype_to_paddle(values.dtype());
  const std::string name = role.empty() ? owner : names_.make(owner + "@" + role);
  result_.parameters[name] = values;
  result_.program.blocks.front().variables.push_back(
      {.name = name, .dtype = values.dtype(), .shape = values.shape(), .persistable = true});
  return parameters_[{owner, role}] = {name, values.dtype(), values.rank()};
}

Value Builder::parameter(const Tensor& values) {
  return parameter(names_.make("constant"), "", [&] { return values; });
}

Value Builder::declare(const std::string& name, DType dtype, const std::optional<Shape>& shape) {
  dtype_to_paddle(dtype);
  block().variables.push_back({.name = name, .dtype = dtype, .shape = shape.value_or(Shape{-1})});
  return {name, dtype, shape ? std::ssize(*shape) : -1};
}

Value Builder::temporary(DType dtype, int64_t rank) {
  return declare(names_.make("tmp"), dtype, any_shape(rank));
}

Value Builder::emit(const Call& call, DType dtype, int64_t rank) {
  Value result = temporary(dtype, rank);
  emit(call);
  block().operators.back().outputs[call.result] = {result.name};
  return result;
}

void Builder::emit(const Call& call) {
  Operator op{call.type, as_slots(call.inputs), as_slots(call.other_results), call.attributes};
  for (const std::string& slot : call.unused_results) {
    op.outputs[slot] = {temporary(call.inputs.front().second.dtype, -1).name};
  }
  block().operators.push_back(std::move(op));
}

Values Builder::inline_graph(const Graph& graph, const Values& inputs) {
  const Node* owner = node_;
  for (size_t i = 0; i < inputs.size(); ++i) values_[graph.inputs.at(i)] = inputs[i];
  translate_nodes(graph);
  node_ = owner;
  Values outputs;
  for (const std::string& output : graph.outputs) outputs.push_back(value(output));
  return outputs;
}

Values Builder::nest(const BlockOwner& owner, const std::function<Values()>& body, Values targets) {
  std::vector<Block>& blocks = result_.program.blocks;
  const auto inner = static_cast<int32_t>(blocks.size());
  blocks.push_back({.parent = std::exchange(block_, inner)});
  const Values sources = body();
  block_ = blocks[inner].parent;

  Call call = owner.call;
  const bool has_targets = !targets.empty();
  Names written;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!has_targets) targets.push_back(temporary(sources[i].dtype, sources[i].rank));
    blocks[inner].operators.push_back(
        {"assign", {{"X", {sources[i].name}}}, {{"Out", {targets[i].name}}}});
    call.other_results.emplace_back("Out", targets[i]);
    written.insert(targets[i].name);
  }
  Names captured = drop_unused(blocks[inner], written);
  for (const Variable& variable : blocks[inner].variables) captured.erase(variable.name);
  if (!has_targets)
    std::erase_if(captured, [&](const auto& name) { return written.contains(name); });

  const std::string scopes = names_.make("scopes");
  block().variables.push_back({.name = scopes, .kind = VariableKind::kStepScopes});
  call.attributes["sub_block"] = BlockIndex{inner};
  emit(call);
  block().operators.back().inputs[owner.captures] = {captured.begin(), captured.end()};
  block().operators.back().outputs[owner.scopes] = {scopes};
  return targets;
}

}  // namespace wring::paddle::writing
