#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/tensor/tensor.h"

// The one form of a model that every method works on. Operators and attributes are ONNX's.
//
// These are plain values: a copy is independent, and shares only tensors' storage. In a whole
// model, sub-graphs included, nodes are in execution order, every node has a unique name, and every
// tensor has a unique name and one definition. Whoever edits a graph keeps that true.
namespace wring {

struct Dimension {
  int64_t size = -1;   // -1 if not fixed
  std::string symbol;  // the name of a dynamic axis, if it has one
};

struct TensorType {
  DType dtype = DType::kFloat32;
  std::optional<std::vector<Dimension>> shape;  // absent if even the rank is unknown
};

using Attribute = std::variant<int64_t, float, std::string, Tensor, std::vector<int64_t>,
                               std::vector<float>, std::vector<std::string>>;

struct Graph;

struct Node {
  std::string name;
  std::string op;
  std::vector<std::string> inputs;   // "" marks an absent optional input
  std::vector<std::string> outputs;  // "" marks an output that is not wanted
  std::map<std::string, Attribute> attributes;
  std::vector<Graph> subgraphs;  // of If, Loop and Scan, told apart by Graph::role
  std::string domain;            // "" is ONNX's own

  // The input's name, or "" if it is absent.
  const std::string& input(size_t index) const;
  // Throws InputError, naming the node, if the attribute has another type.
  int64_t integer(const std::string& attribute, int64_t fallback) const;
  float real(const std::string& attribute, float fallback) const;
  std::string text(const std::string& attribute, const std::string& fallback) const;
  std::vector<int64_t> integers(const std::string& attribute) const;  // empty if absent
};

// A sub-graph may read any tensor of the graphs around it.
struct Graph {
  std::string name;
  std::string role;  // the attribute that holds this sub-graph: "then_branch", "body"
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  NamedTensors constants;  // initializers and the values of Constant nodes; frozen
  std::vector<Node> nodes;
};

// Elements of a layer's constant that are held at zero. Use it through mask.h.
struct Mask {
  Tensor keep;    // bool, false where an element is held
  Tensor backup;  // the constant before it was masked; undefined once that no longer fits the layer
};

struct Model {
  Graph graph;
  int64_t opset = 0;  // of ONNX's own domain
  // Always holds the main graph's inputs and outputs; for other tensors, what is known.
  std::map<std::string, TensorType> types;
  // The file's other content (metadata, producer, doc strings), which only its format interprets.
  std::string file_header;
  // By the name and input of the node that reads the constant. No file format holds them.
  std::map<std::pair<std::string, size_t>, Mask> masks;
};

// Visits `graph`, then its sub-graphs at any depth.
void for_each_graph(Graph& graph, const std::function<void(Graph&)>& visit);
void for_each_graph(const Graph& graph, const std::function<void(const Graph&)>& visit);

// Visits every node at any depth, in execution order; a sub-graph's nodes follow their owner.
void for_each_node(Graph& graph, const std::function<void(Node&)>& visit);
void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visit);

// The tensors of enclosing graphs that the node's sub-graphs read, sorted.
std::vector<std::string> captured_inputs(const Node& node);

// Fixed sizes, with -1 for the others; absent if the rank is unknown.
std::optional<Shape> known_shape(const Model& model, const std::string& tensor);

}  // namespace wring
