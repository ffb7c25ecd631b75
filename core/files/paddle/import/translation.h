#pragma once

#include <deque>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/files/paddle/program.h"
#include "core/graph/graph.h"
#include "core/graph/index.h"

namespace wring::paddle {

using Names = std::vector<std::string>;
using Attributes = std::map<std::string, wring::Attribute>;

// What a variable holds at one point of the program.
struct Value {
  std::string tensor;
  DType dtype = DType::kFloat32;
  Shape shape;            // as declared: the rank is sure, the sizes only by fixed_size()
  bool is_codes = false;  // int8 here, where Paddle keeps whole numbers in floats

  int64_t rank() const { return std::ssize(shape); }
};

// The graph that is being made of a program, and the tensor that each variable holds so far.
class Translation {
 public:
  // `program` must outlive it.
  Translation(const Program& program, const NamedTensors& parameters);

  Model translate() &&;

  // Nodes go into a sub-graph from enter() to leave(). Variables written there keep their earlier
  // values outside it.
  void enter(const std::string& role);
  void translate_block(int64_t index);
  Graph leave();
  Graph& graph() { return scopes_.back().graph; }

  const Variable& declaration(const std::string& variable) const;
  const Value* find(const std::string& variable) const;  // null if nothing has written it
  const Value& value(const std::string& variable) const;
  // The value takes the variable's declared type.
  Value& bind(const std::string& variable, const std::string& tensor);
  // Adds an input to the current graph.
  std::string add_input(const std::string& name, TensorType type);

  // -1 unless it is known. Sizes inferred from dynamic ones are wrong in older programs.
  int64_t fixed_size(const Value& value, int64_t axis) const;

  std::string add_constant(const std::string& name, const Tensor& value);
  const Tensor* constant(const std::string& tensor) const;  // null if it is not one
  std::string tensor_name(const std::string& wanted) { return tensor_names_.make(wanted); }
  std::string node_name(const std::string& wanted) { return node_names_.make(wanted); }

 private:
  struct Scope {
    Graph graph;
    std::unordered_map<std::string, Value> values;
  };

  void add_inputs();
  void add_output(const std::string& variable, const std::string& name);

  const Program& program_;
  Model model_;
  std::deque<Scope> scopes_;
  std::unordered_map<std::string, const Variable*> declarations_;
  std::unordered_map<std::string, Tensor> constants_;
  std::set<int64_t> translated_blocks_;
  NameMaker tensor_names_{Graph()};
  NameMaker node_names_{Graph()};
  bool has_fixed_inputs_ = true;
};

}  // namespace wring::paddle
