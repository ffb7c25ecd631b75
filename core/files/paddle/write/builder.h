#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/files/paddle/program.h"
#include "core/files/paddle/weight_form.h"
#include "core/graph/graph.h"
#include "core/graph/index.h"

// Translation of the one graph into a Paddle program. It leaves alone what differs between Paddle's
// releases, and writes the forms that Paddle Inference's passes know from Paddle's own models.
namespace wring::paddle::writing {

// A variable of the program.
struct Value {
  std::string name;
  DType dtype = DType::kFloat32;
  int64_t rank = -1;  // -1 if unknown
};

using Values = std::vector<Value>;
using Attributes = std::map<std::string, Attribute>;
using Arguments = std::vector<std::pair<std::string, Value>>;  // a list repeats its slot

struct Call {
  std::string type;
  Arguments inputs;
  Attributes attributes;
  std::string result = "Out";
  std::vector<std::string> unused_results;  // that Paddle demands all the same
  Arguments other_results;
};

// An operator that runs a block, and its names for two slots that the builder fills.
struct BlockOwner {
  Call call;
  std::string captures;
  std::string scopes;
};

struct Translation {
  Program program;
  NamedTensors parameters;
};

class Builder {
 public:
  // `model` has up-to-date types, and outlives the builder.
  Builder(const Model& model, WeightForm weight_form);

  // Throws one InputError that lists all that cannot be written.
  Translation translate() &&;

  // The rest serves definitions.

  const Node& node() const { return *node_; }
  const GraphIndex& index() const { return index_; }
  WeightForm weight_form() const { return weight_form_; }
  bool has_input(size_t input) const { return !node_->input(input).empty(); }
  Value input(size_t input) { return value(node_->input(input)); }
  Value value(const std::string& tensor);
  const Tensor* constant(size_t input) const { return index_.constant(node_->input(input)); }
  // Throws InputError, which calls the input `what`, unless it is a constant. Empty if absent.
  Shape integers(size_t input, const std::string& what) const;
  std::optional<Shape> shape(const std::string& tensor) const;
  int64_t result_rank() const;  // of the node's first output; -1 if unknown

  // A persistable variable, named after `owner`. One that was made before is used again.
  Value parameter(const std::string& owner, const std::string& role,
                  const std::function<Tensor()>& make);
  // One of the node's own.
  Value parameter(const Tensor& values);

  Value temporary(DType dtype, int64_t rank);
  // What no output of the model depends on is dropped in the end.
  Value emit(const Call& call, DType dtype, int64_t rank);
  void emit(const Call& call);  // with `other_results` alone

  // Fills a new block by calling `body`, and emits `owner`, which runs it. The block ends by
  // copying what `body` gave into `targets`, which are made if there are none, and returned.
  Values nest(const BlockOwner& owner, const std::function<Values()>& body, Values targets = {});
  // Emits a sub-graph's nodes, and gives its outputs.
  Values inline_graph(const Graph& graph, const Values& inputs);

 private:
  void translate_nodes(const Graph& graph);
  void translate_node(const Node& node);
  void bind(const std::string& tensor, Value result, size_t first_operator, size_t first_variable);
  Value declare(const std::string& name, DType dtype, const std::optional<Shape>& shape);
  void add_boundary();
  Block& block() { return result_.program.blocks[block_]; }

  const Model& model_;
  WeightForm weight_form_;
  GraphIndex index_;
  NameMaker names_;
  Translation result_;
  int32_t block_ = 0;
  const Node* node_ = nullptr;
  std::map<std::string, Value> values_;                              // by tensor
  std::map<std::pair<std::string, std::string>, Value> parameters_;  // by owner and role
  std::map<std::string, std::vector<std::string>> problems_;         // the nodes that have each
};

// How one ONNX operator is written. It gives a value for each output, or throws InputError with a
// reason that reads on after the operator's name.
struct Definition {
  std::string op;
  std::function<Values(Builder&)> write;
  std::vector<std::string> attributes;  // that it honours; any other is refused
};
using Definitions = std::vector<Definition>;

// One table for each file; builder.cpp lists them.
Definitions array_definitions();
Definitions control_flow_definitions();
Definitions elementwise_definitions();
Definitions layer_definitions();
Definitions quantization_definitions();
Definitions recurrent_definitions();

// What definitions are made of, in parts.cpp.

// Most of Paddle's attributes have 32 bits. Greater values, which mean "to the end", are clamped.
int32_t narrow(int64_t value);
std::vector<int32_t> narrow(const Shape& values);
int64_t known_rank(const Value& x);  // throws InputError if it is not

Value unary(Builder& builder, const std::string& type, const Value& x, Attributes attributes = {});
Value binary(Builder& builder, const std::string& type, const Value& x, const Value& y);
// x + y or the like, where the vector `y` runs along `axis` of `x`.
Value along(Builder& builder, const std::string& type, const Value& x, const Value& y,
            int64_t axis);
Value affine(Builder& builder, const Value& x, float factor, float offset);
Value converted(Builder& builder, const Value& x, DType dtype);
Value reshaped(Builder& builder, const Value& x, const Shape& shape);
Value transposed(Builder& builder, const Value& x, const Shape& order);
// `axes` are ascending and not negative.
Value unsqueezed(Builder& builder, const Value& x, const Shape& axes);
Value squeezed(Builder& builder, const Value& x, const Shape& axes);
Value sliced(Builder& builder, const Value& x, int64_t axis, int64_t start, int64_t end);
// `indices` is a vector.
Value gathered(Builder& builder, const Value& x, const Value& indices, int64_t axis);
Value shape_of(Builder& builder, const Value& x);  // int32
// `shape` is an int32 vector of `rank` sizes.
Value filled(Builder& builder, const Value& shape, int64_t rank, double value, DType dtype);

// Another arrangement of a layer's weights, which moves each axis `a` to `axes[a]`.
struct Arrangement {
  std::string name;
  std::function<Tensor(const Tensor&)> apply;
  Shape axes;
};

// The input, stored in that arrangement, if it is a constant or the constant codes of one.
std::optional<Value> arranged_weights(Builder& builder, size_t input,
                                      const Arrangement& arrangement);

}  // namespace wring::paddle::writing
