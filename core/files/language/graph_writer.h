#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/graph/index.h"

namespace wring::language {

// Appends nodes to a graph. They are named after a scope, as in `model.layers.3.mlp/Mul`, and a
// node's first output has the node's name. Copies write to the same graph.
class GraphWriter {
 public:
  using Names = std::vector<std::string>;
  using Attributes = std::map<std::string, Attribute>;

  // `graph` and `names` must outlive it. A model's graphs share one `names`.
  GraphWriter(Graph& graph, NameMaker& names, std::string scope)
      : graph_(graph), names_(names), scope_(std::move(scope)) {}

  GraphWriter within(const std::string& scope) const { return {graph_, names_, scope}; }
  GraphWriter of_body(Graph& body) const { return {body, names_, scope_}; }
  std::string fresh(const std::string& word) const { return names_.make(scope_ + "/" + word); }

  std::string node(const std::string& op, Names inputs, Attributes attributes = {}) const;
  Names outputs(size_t count, const std::string& op, Names inputs, Attributes attributes) const;
  // The node that stands for the scope itself, and takes its name.
  std::string module(const std::string& op, Names inputs, Attributes attributes = {}) const;
  Node& last_node() const { return graph_.nodes.back(); }

  std::string constant(const Tensor& value) const;
  std::string integer(int64_t value) const { return constant(Tensor::scalar(value)); }
  std::string integers(const Shape& values) const { return constant(Tensor::of(values)); }
  std::string real(double value) const { return constant(Tensor::scalar<float>(value)); }

  std::string as_float(const std::string& x) const;
  std::string reshape(const std::string& x, const Shape& shape) const;
  std::string transpose(const std::string& x, const Shape& order) const;
  Names split(const std::string& x, const Shape& sizes) const;  // along the last axis
  // `start` and `end` are scalars.
  std::string slice(const std::string& x, int64_t axis, const std::string& start,
                    const std::string& end) const;
  std::string range(const std::string& start, const std::string& end) const;
  std::string unsqueeze(const std::string& x, const Shape& axes) const;
  std::string times(const std::string& x, double factor) const;  // `x` itself for 1

 private:
  Graph& graph_;
  NameMaker& names_;
  std::string scope_;
};

}  // namespace wring::language
