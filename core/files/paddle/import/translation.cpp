#include "core/files/paddle/import/translation.h"

#include <algorithm>

#include "core/base/context.h"
#include "core/base/text.h"
#include "core/files/paddle/import/operator_reader.h"
#include "core/files/paddle/import/rules.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"

namespace wring::paddle {
namespace {

constexpr int64_t kOpset = 17;  // the first with LayerNormalization
constexpr size_t kDeepestBlock = 16;

bool is_feed_or_fetch(const Operator& op) { return op.type == "feed" || op.type == "fetch"; }

const std::map<std::string, const Rule*>& rules_by_type() {
  static const auto by_type = [] {
    std::map<std::string, const Rule*> all;
    for (const Rules rules :
         {control_flow_rules(), elementwise_rules(), indexing_rules(), layer_rules(),
          quantization_rules(), reduction_rules(), shape_rules(), window_rules()}) {
      for (const Rule& rule : rules) {
        if (!rule.type.empty()) all.emplace(rule.type, &rule);
        if (!rule.pir.empty()) all.emplace(std::string(kPirPrefix) + words_of(rule.pir)[0], &rule);
      }
    }
    return all;
  }();
  return by_type;
}

void require_rules(const Program& program) {
  std::set<std::string> unknown;
  for (const Block& block : program.blocks) {
    for (const Operator& op : block.operators) {
      if (!is_feed_or_fetch(op) && find_rule(op.type) == nullptr) unknown.insert(op.type);
    }
  }
  if (unknown.empty()) return;
  throw InputError(
      "wring cannot read Paddle's operator{} {}; export the model without {}, or convert it with "
      "paddle2onnx",
      unknown.size() > 1 ? "s" : "", join({unknown.begin(), unknown.end()}),
      unknown.size() > 1 ? "them" : "it");
}

// The variables of the `feed` or `fetch` operators, by column.
Names interface_of(const Block& block, const std::string& type) {
  std::multimap<int32_t, std::string> by_column;
  for (const Operator& op : block.operators) {
    if (op.type != type) continue;
    const auto attribute = op.attributes.find("col");
    const int32_t* column =
        attribute == op.attributes.end() ? nullptr : std::get_if<int32_t>(&attribute->second);
    by_column.emplace(column == nullptr ? 0 : *column, type == "feed"
                                                           ? sole_variable(op.outputs, "Out")
                                                           : sole_variable(op.inputs, "X"));
  }
  if (by_column.empty()) {
    throw InputError(
        "the program has no {} operator, so it is not an inference model; save it with "
        "paddle.jit.save or paddle.static.save_inference_model",
        type);
  }
  Names variables;
  for (const auto& [column, variable] : by_column) variables.push_back(variable);
  return variables;
}

}  // namespace

const Rule* find_rule(const std::string& type) {
  const auto found = rules_by_type().find(type);
  return found == rules_by_type().end() ? nullptr : found->second;
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  for (size_t start = 0; start < text.size(); start += words.back().size() + 1) {
    words.emplace_back(text.substr(start, text.find(' ', start) - start));
  }
  return words;
}

const std::string& sole_variable(const Slots& slots, const std::string& slot) {
  static const std::string none;
  const auto found = slots.find(slot);
  return found != slots.end() && found->second.size() == 1 ? found->second[0] : none;
}

Translation::Translation(const Program& program, const NamedTensors& parameters)
    : program_(program), model_{.opset = kOpset} {
  require_rules(program);
  for (const Block& block : program.blocks) {
    for (const Variable& variable : block.variables)
      declarations_.emplace(variable.name, &variable);
  }
  scopes_.push_back({.graph = {.name = "main"}});
  for (const auto& [name, value] : parameters) bind(name, add_constant(name, value));
}

Model Translation::translate() && {
  add_inputs();
  // The outputs' names are kept for their variables' last values.
  const Names fetched = interface_of(program_.blocks.front(), "fetch");
  Names names;
  for (const std::string& variable : fetched) names.push_back(tensor_name(variable));
  translate_block(0);
  for (size_t i = 0; i < fetched.size(); ++i) add_output(fetched[i], names[i]);
  model_.graph = std::move(graph());
  return std::move(model_);
}

void Translation::add_inputs() {
  for (const std::string& name : interface_of(program_.blocks.front(), "feed")) {
    const Variable& variable = declaration(name);
    TensorType type{variable.dtype, std::vector<Dimension>()};
    for (size_t axis = 0; axis < variable.shape.size(); ++axis) {
      const int64_t size = variable.shape[axis];
      type.shape->push_back(size >= 0 ? Dimension{size}
                                      : Dimension{-1, fmt::format("{}_{}", name, axis)});
      has_fixed_inputs_ = has_fixed_inputs_ && (axis == 0 || size >= 0);
    }
    bind(name, add_input(name, std::move(type)));
  }
}

void Translation::add_output(const std::string& variable, const std::string& name) {
  const Value& result = value(variable);
  TensorType& type = model_.types[name] = {result.dtype, std::vector<Dimension>()};
  for (int64_t axis = 0; axis < result.rank(); ++axis) {
    type.shape->push_back({fixed_size(result, axis)});
  }
  graph().outputs.push_back(name);
  graph().nodes.push_back({node_name(name), "Identity", {result.tensor}, {name}});
}

std::string Translation::add_input(const std::string& name, TensorType type) {
  const std::string& tensor = graph().inputs.emplace_back(tensor_name(name));
  model_.types[tensor] = std::move(type);
  return tensor;
}

void Translation::enter(const std::string& role) {
  if (scopes_.size() > kDeepestBlock) {
    throw InputError("its blocks nest more than {} deep; simplify the model", kDeepestBlock);
  }
  scopes_.push_back({.graph = {.name = node_name(role), .role = role}});
}

void Translation::translate_block(int64_t index) {
  if (index < 0 || index >= std::ssize(program_.blocks) ||
      !translated_blocks_.insert(index).second) {
    throw InputError("block {} is missing, or used twice; export the model again", index);
  }
  for (const Operator& op : program_.blocks[index].operators) {
    if (!is_feed_or_fetch(op)) OperatorReader::translate(op, *this);
  }
}

Graph Translation::leave() {
  Graph finished = std::move(graph());
  scopes_.pop_back();
  return finished;
}

const Variable& Translation::declaration(const std::string& variable) const {
  const auto found = declarations_.find(variable);
  if (found == declarations_.end() || found->second->kind != VariableKind::kTensor) {
    throw InputError("the variable '{}' is not declared as a tensor; export the model again",
                     variable);
  }
  return *found->second;
}

const Value* Translation::find(const std::string& variable) const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    const auto found = scope->values.find(variable);
    if (found != scope->values.end()) return &found->second;
  }
  return nullptr;
}

const Value& Translation::value(const std::string& variable) const {
  const Value* found = find(variable);
  if (found == nullptr) {
    throw InputError(
        "the variable '{}' is read, but it is no input, parameter or result that wring computes; "
        "export the model without it",
        variable);
  }
  return *found;
}

Value& Translation::bind(const std::string& variable, const std::string& tensor) {
  const Variable& declared = declaration(variable);
  const Tensor* known = constant(tensor);
  return scopes_.back().values[variable] = known != nullptr
                                               ? Value{tensor, known->dtype(), known->shape()}
                                               : Value{tensor, declared.dtype, declared.shape};
}

int64_t Translation::fixed_size(const Value& value, int64_t axis) const {
  const int64_t size = value.shape[normalize_axis(axis, value.rank())];
  return size > 0 && (has_fixed_inputs_ || constant(value.tensor) != nullptr) ? size : -1;
}

std::string Translation::add_constant(const std::string& name, const Tensor& value) {
  std::string tensor = tensor_name(name);
  value.freeze();
  graph().constants[tensor] = constants_[tensor] = value;
  return tensor;
}

const Tensor* Translation::constant(const std::string& tensor) const {
  const auto found = constants_.find(tensor);
  return found == constants_.end() ? nullptr : &found->second;
}

}  // namespace wring::paddle
