// From ONNX's messages to a Model.
#include <onnx/checker.h>
#include <onnx/defs/schema.h>

#include <algorithm>
#include <unordered_map>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"

namespace wring {
namespace {

using onnx::AttributeProto;

std::string plain_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

bool holds_strings(const AttributeProto& value) {
  return value.type() == AttributeProto::STRING || value.type() == AttributeProto::STRINGS ||
         value.t().data_type() == onnx::TensorProto::STRING;
}

// No Tensor holds strings, so a Constant of them stays a node, which cannot run.
bool is_constant_node(const onnx::NodeProto& node) {
  return node.op_type() == "Constant" && plain_domain(node.domain()).empty() &&
         std::ranges::none_of(node.attribute(), holds_strings);
}

void move_strings_into_nodes(onnx::GraphProto& graph) {
  auto& initializers = *graph.mutable_initializer();
  auto& inputs = *graph.mutable_input();
  const auto is_numeric = [](const onnx::TensorProto* tensor) {
    return tensor->data_type() != onnx::TensorProto::STRING;
  };
  const auto numeric = static_cast<int>(
      std::stable_partition(initializers.pointer_begin(), initializers.pointer_end(), is_numeric) -
      initializers.pointer_begin());
  while (initializers.size() > numeric) {
    onnx::NodeProto& node = *graph.add_node();
    node.set_op_type("Constant");
    AttributeProto& value = *node.add_attribute();
    value.set_name("value");
    value.set_type(AttributeProto::TENSOR);
    value.set_allocated_t(initializers.ReleaseLast());
    node.add_output(value.t().name());
    const auto listed = std::ranges::find(inputs, node.output(0), &onnx::ValueInfoProto::name);
    if (listed != inputs.end()) inputs.erase(listed);
  }
}

template <typename T, typename Field>
std::vector<T> to_vector(const Field& field) {
  return {field.begin(), field.end()};
}

int64_t newest_opset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

class Importer {
 public:
  Importer(TensorFiles& files, Model& model) : files_(files), model_(model) {
    checker_.set_ir_version(onnx::IR_VERSION);
    checker_.set_opset_imports({{"", static_cast<int>(model.opset)}});
    checker_.set_is_main_graph(false);
  }

  // A graph claims its names before its sub-graphs do, so the main graph keeps all of its own.
  Graph read_graph(onnx::GraphProto& proto) {
    Graph graph{.name = proto.name()};
    scopes_.emplace_back();
    move_strings_into_nodes(proto);
    read_initializers(proto, graph);
    for (const auto& input : proto.input()) {
      if (is_initializer(input.name(), graph)) continue;
      graph.inputs.push_back(define(input.name()));
      read_type(input, graph.inputs.back(), "input");
    }
    declare_nodes(proto, graph);
    auto node = graph.nodes.begin();
    for (onnx::NodeProto& source : *proto.mutable_node()) {
      if (!is_constant_node(source)) read_node(source, *node++);
    }
    for (const auto& output : proto.output()) {
      graph.outputs.push_back(resolve(output.name(), "an output of the graph"));
      if (output.has_type() && !is_foreign(output.type())) {
        read_type(output, graph.outputs.back(), "output");
      }
    }
    scopes_.pop_back();
    return graph;
  }

 private:
  std::string define(const std::string& name) {
    const auto [entry, is_new] = scopes_.back().try_emplace(name);
    if (!is_new) throw InputError("tensor '{}' is defined twice; export the model again", name);
    return entry->second = tensor_names_.make(name);
  }

  std::string resolve(const std::string& name, const std::string& reader) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      const auto found = scope->find(name);
      if (found != scope->end()) return found->second;
    }
    throw InputError("nothing defines tensor '{}', which is {}; export the model again", name,
                     reader);
  }

  bool is_initializer(const std::string& name, const Graph& graph) const {
    const auto found = scopes_.back().find(name);
    return found != scopes_.back().end() && graph.constants.contains(found->second);
  }

  void read_initializers(const onnx::GraphProto& proto, Graph& graph) {
    for (const auto& dense : proto.initializer()) {
      graph.constants[define(dense.name())] = files_.read(dense, dense.name());
    }
    for (const auto& sparse : proto.sparse_initializer()) {
      graph.constants[define(sparse.values().name())] = files_.read(sparse, sparse.values().name());
    }
  }

  void read_type(const onnx::ValueInfoProto& value, const std::string& name, const char* role) {
    if (const std::optional<TensorType> type = import_type(value.type())) {
      model_.types.try_emplace(name, *type);
      return;
    }
    if (scopes_.size() > 1) return;
    if (!value.type().has_tensor_type()) {
      const auto* kind =
          onnx::TypeProto::descriptor()->FindFieldByNumber(value.type().value_case());
      throw InputError("{} '{}' has {}; export the model with a tensor in its place", role, name,
                       kind != nullptr ? kind->name() : "no type");
    }
    try {
      dtype_from_onnx(value.type().tensor_type().elem_type());
    } catch (const InputError& error) {
      throw InputError("{} '{}': {}", role, name, error.what());
    }
  }

  // Makes the constants, and the other nodes with their names and outputs.
  void declare_nodes(const onnx::GraphProto& proto, Graph& graph) {
    for (const onnx::NodeProto& source : proto.node()) {
      if (is_constant_node(source)) {
        const Tensor value = read_constant(source);
        value.freeze();
        graph.constants[define(source.output(0))] = value;
        continue;
      }
      Node& node = graph.nodes.emplace_back();
      node.op = source.op_type();
      node.domain = plain_domain(source.domain());
      if (!source.name().empty()) node.name = node_names_.make(source.name());
      for (const std::string& output : source.output()) {
        node.outputs.push_back(output.empty() ? "" : define(output));
      }
    }
    for (Node& node : graph.nodes) {
      if (!node.name.empty()) continue;
      const auto output = std::ranges::find_if_not(node.outputs, &std::string::empty);
      node.name = node_names_.make(output == node.outputs.end() ? node.op : *output);
    }
  }

  Tensor read_constant(const onnx::NodeProto& node) {
    if (node.output_size() != 1 || node.attribute_size() != 1) {
      throw InputError("Constant node '{}' must have one value and one output", node.name());
    }
    const AttributeProto& value = node.attribute(0);
    switch (value.type()) {
      case AttributeProto::TENSOR:
        return files_.read(value.t(), node.output(0));
      case AttributeProto::SPARSE_TENSOR:
        return files_.read(value.sparse_tensor(), node.output(0));
      case AttributeProto::FLOAT:
        return Tensor::scalar(value.f());
      case AttributeProto::INT:
        return Tensor::scalar(value.i());
      case AttributeProto::FLOATS:
        return Tensor::of(to_vector<float>(value.floats()));
      case AttributeProto::INTS:
        return Tensor::of(to_vector<int64_t>(value.ints()));
      default:
        throw InputError("tensor '{}': a constant of {} is not supported; use numbers",
                         node.output(0), value.name());
    }
  }

  void read_node(onnx::NodeProto& source, Node& node) {
    const std::string reader = "an input of node '" + node.name + "'";
    for (const std::string& input : source.input()) {
      node.inputs.push_back(input.empty() ? "" : resolve(input, reader));
    }
    for (AttributeProto& attribute : *source.mutable_attribute()) {
      if (attribute.type() == AttributeProto::GRAPH) {
        node.subgraphs.push_back(read_graph(*attribute.mutable_g()));
        node.subgraphs.back().role = attribute.name();
        // Its nodes have been checked one by one.
        attribute.mutable_g()->Clear();
        attribute.mutable_g()->set_name(attribute.name());
      } else if (std::optional<Attribute> value = read_attribute(attribute, node)) {
        node.attributes[attribute.name()] = *std::move(value);
      } else {
        node.attributes[std::string(kOpaqueAttribute) + attribute.name()] =
            attribute.SerializeAsString();
      }
    }
    check(source, node);
  }

  std::optional<Attribute> read_attribute(AttributeProto& attribute, const Node& node) {
    switch (attribute.type()) {
      case AttributeProto::INT:
        return attribute.i();
      case AttributeProto::FLOAT:
        return attribute.f();
      case AttributeProto::STRING:
        return attribute.s();
      case AttributeProto::INTS:
        return to_vector<int64_t>(attribute.ints());
      case AttributeProto::FLOATS:
        return to_vector<float>(attribute.floats());
      case AttributeProto::STRINGS:
        return to_vector<std::string>(attribute.strings());
      case AttributeProto::TENSOR: {
        if (!find_dtype(attribute.t().data_type())) return std::nullopt;
        Tensor value = files_.read(attribute.t(), node.name + "." + attribute.name());
        // Leaves the checker an empty tensor, not a reference to a file.
        attribute.mutable_t()->Clear();
        attribute.mutable_t()->set_data_type(onnx::TensorProto::FLOAT);
        attribute.mutable_t()->add_dims(0);
        return value;
      }
      default:
        return std::nullopt;
    }
  }

  // Unknown operators pass, so that the runtime can list them all at once.
  void check(onnx::NodeProto& source, const Node& node) const {
    if (!node.domain.empty()) return;
    const onnx::OpSchema* schema =
        onnx::OpSchemaRegistry::Schema(node.op, static_cast<int>(model_.opset));
    if (schema == nullptr || schema->Deprecated()) return;
    source.clear_domain();
    try {
      onnx::checker::check_node(source, checker_, {});
    } catch (const onnx::checker::ValidationError& error) {
      throw InputError("node '{}' is not a valid {} of opset {} ({}); export the model again",
                       node.name, node.op, model_.opset, library_message(error));
    }
  }

  TensorFiles& files_;
  Model& model_;
  onnx::checker::CheckerContext checker_;
  NameMaker tensor_names_{Graph{}};
  NameMaker node_names_{Graph{}};
  // From the file's names to ours, for each graph that is being read, outermost first.
  std::vector<std::unordered_map<std::string, std::string>> scopes_;
};

}  // namespace

int64_t find_opset(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports) {
  int64_t opset = 0;
  for (const auto& entry : imports) {
    if (plain_domain(entry.domain()).empty()) opset = std::max(opset, entry.version());
  }
  return opset;
}

std::optional<TensorType> import_type(const onnx::TypeProto& proto) {
  const std::optional<DType> dtype = find_dtype(proto.tensor_type().elem_type());
  if (!dtype) return std::nullopt;
  TensorType type{.dtype = *dtype};
  if (!proto.tensor_type().has_shape()) return type;
  type.shape.emplace();
  for (const auto& dim : proto.tensor_type().shape().dim()) {
    type.shape->push_back(
        {dim.has_dim_value() ? std::max<int64_t>(dim.dim_value(), -1) : -1, dim.dim_param()});
  }
  return type;
}

bool is_foreign(const onnx::TypeProto& proto) {
  if (!proto.has_tensor_type()) return proto.value_case() != onnx::TypeProto::VALUE_NOT_SET;
  const int32_t code = proto.tensor_type().elem_type();
  return code != onnx::TensorProto::UNDEFINED && onnx::TensorProto::DataType_IsValid(code) &&
         !find_dtype(code);
}

Model import_model(onnx::ModelProto& proto, TensorFiles& files) {
  Model model{.opset = find_opset(proto.opset_import())};
  if (model.opset == 0) model.opset = kOldestOpset;  // it uses only other domains
  if (model.opset > newest_opset()) {
    throw InputError("its opset, {}, is newer than this build knows; export it at {} or lower",
                     model.opset, newest_opset());
  }
  model.graph = Importer(files, model).read_graph(*proto.mutable_graph());
  sort_nodes(model.graph);
  return model;
}

}  // namespace wring
