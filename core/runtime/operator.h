#pragma once

#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// A node, as an operator's builder sees it. It records which attributes were asked for; any other
// that the node has is an error, so partial support never computes something else.
class NodeReader {
 public:
  NodeReader(const Node& node, int64_t opset) : node_(node), opset_(opset) {}

  const Node& node() const { return node_; }
  int64_t opset() const { return opset_; }  // never below kOldestOpset
  bool has_input(size_t index) const;
  bool wants_output(size_t index) const;

  // T is one of Attribute's alternatives. These throw InputError if it has another type.
  template <typename T>
  std::optional<T> find(const std::string& attribute) {
    const Attribute* value = read(attribute);
    if (value == nullptr) return std::nullopt;
    if (!std::holds_alternative<T>(*value)) refuse(attribute, "has the wrong type");
    return std::get<T>(*value);
  }
  template <typename T>
  T get(const std::string& attribute, T fallback) {
    return find<T>(attribute).value_or(std::move(fallback));
  }
  template <typename T>
  T require(const std::string& attribute) {
    std::optional<T> value = find<T>(attribute);
    if (!value) refuse(attribute, "is missing");
    return *std::move(value);
  }
  bool flag(const std::string& attribute, bool fallback);
  // A string attribute that must be one of `supported`; the first is the default.
  std::string choice(const std::string& attribute, const std::vector<std::string>& supported);

  // Throws InputError: "attribute 'x' <problem>".
  [[noreturn]] void refuse(const std::string& attribute, const std::string& problem) const;

  std::vector<std::string> unread_attributes() const;

 private:
  const Attribute* read(const std::string& attribute);

  const Node& node_;
  int64_t opset_;
  std::set<std::string> read_;
};

// Computes a node's outputs, in order; unwanted ones may be left off the end or undefined. Threads
// call one kernel at once, so it keeps no state. It may move from its inputs, and should where that
// lets core/tensor work in place. Use optional_input for those that may be absent. The executor
// adds the node's name and input shapes to any Error.
using Kernel = std::function<Tensors(Tensors& inputs)>;

// Undefined if absent.
Tensor optional_input(const Tensors& inputs, size_t index);

// A kernel's result, without the copy that a braced list would make.
Tensors single(Tensor output);

struct Operator {
  std::string op;
  // Reads the attributes, once a plan. Throws InputError for what it does not support.
  std::function<Kernel(NodeReader&)> build;
  bool is_random = false;  // never folded into a constant
};

// One table for each file in operators/; registry.cpp lists them.
using OperatorTable = std::vector<Operator>;

}  // namespace wring
