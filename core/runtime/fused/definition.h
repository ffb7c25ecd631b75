#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/graph/index.h"
#include "core/runtime/operator.h"

namespace wring {

// The nodes and constants that take the place of one fused node, in execution order.
class Definition {
 public:
  using Names = std::vector<std::string>;
  using Attributes = std::map<std::string, Attribute>;

  // `model` is asked only for types.
  Definition(const Node& fused, const Model& model, NameMaker& names)
      : fused_(fused), model_(model), names_(names) {}

  // Of the fused node; "" if absent.
  const std::string& input(size_t index) const { return fused_.input(index); }
  std::string output(size_t index) const;
  // Throws InputError unless it has the inputs `needed`, and at most so many inputs and outputs.
  void expect(const std::vector<size_t>& needed, size_t most_inputs, size_t most_outputs) const;
  // Absent if even the rank is unknown.
  std::optional<std::vector<Dimension>> input_shape(size_t index) const;
  std::optional<DType> input_dtype(size_t index) const;

  // Appends a node, and returns its output.
  std::string add(const std::string& op, Names inputs, Attributes attributes = {});
  // The same for the node that takes the fused node's name.
  std::string add_main(const std::string& op, Names inputs, Attributes attributes = {});
  // `x` plus `addend`, unless that is absent.
  std::string plus(const std::string& x, const std::string& addend);
  // The node appended last, to be given a domain or more outputs.
  Node& last() { return graph_.nodes.back(); }
  // Makes the last node's first output the fused node's output `index`.
  void give(size_t index) { last().outputs[0] = output(index); }

  std::string fresh(const std::string& what) { return names_.make(fused_.name + "/" + what); }
  std::string constant(const Tensor& value);
  std::string integers(const std::vector<int64_t>& values) { return constant(Tensor::of(values)); }
  // A scalar of the first input's type.
  std::string number(float value);

  Graph finish() && { return std::move(graph_); }

 private:
  const Node& fused_;
  const Model& model_;
  NameMaker& names_;
  Graph graph_;
};

std::string cast_to(Definition& body, const std::string& x, DType dtype);

// Those of `names` that the node has, as they are.
template <typename T>
void copy_attributes(NodeReader& node, std::initializer_list<const char*> names,
                     Definition::Attributes& to) {
  for (const char* name : names) {
    if (std::optional<T> value = node.find<T>(name)) to[name] = *std::move(value);
  }
}

struct FusedOperator {
  // Throws InputError for what it does not support.
  std::function<void(NodeReader&, Definition&)> define;
  // The inputs at which a constant is the weights of a layer, or a table. If there are any, the
  // definition is valid in a file.
  std::vector<size_t> weight_inputs;
};

using FusedOperators = std::map<std::string, FusedOperator>;

// Those that compute on integer codes. They have no `weight_inputs`, so steps keep them whole.
FusedOperators quantized_fused_operators();

// Null if the node is none of them.
const FusedOperator* find_fused_operator(const Node& node);

}  // namespace wring
