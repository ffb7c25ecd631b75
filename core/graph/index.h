#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// Who makes and who reads each tensor, across all sub-graphs. It points into the graph, so adding
// or removing a node or constant invalidates it.
class GraphIndex {
 public:
  struct Use {
    const Node* node;
    size_t input;
  };

  explicit GraphIndex(const Graph& graph);

  const Node* producer(const std::string& tensor) const;    // null for inputs and constants
  const Tensor* constant(const std::string& tensor) const;  // null if not a constant
  // In execution order, nodes inside sub-graphs included.
  const std::vector<Use>& uses(const std::string& tensor) const;
  // Whether it is an output of the graph or of a sub-graph.
  bool is_output(const std::string& tensor) const;
  // The node that reads it, if one node reads it once, in the same graph, and it is not an output.
  const Node* sole_consumer(const std::string& tensor) const;
  // The graph that defines it, or null.
  const Graph* scope(const std::string& tensor) const;

 private:
  struct Entry {
    const Graph* scope = nullptr;
    const Node* producer = nullptr;
    const Tensor* constant = nullptr;
    std::vector<Use> uses;
    bool is_output = false;
    bool is_captured = false;
  };
  void add_definitions(const Graph& graph);
  void add_uses(const Graph& graph);
  const Entry& find(const std::string& tensor) const;

  std::unordered_map<std::string, Entry> entries_;
};

// Makes names that no tensor or node of a graph has, and that it has not made before.
class NameMaker {
 public:
  explicit NameMaker(const Graph& graph);

  // `wanted` itself if it is free, otherwise with a number appended.
  std::string make(const std::string& wanted);

 private:
  std::unordered_set<std::string> taken_;
  std::unordered_map<std::string, int64_t> next_number_;
};

}  // namespace wring
