#include <onnx/checker.h>
#include <onnx/common/version.h>
#include <onnx/defs/parser.h>
#include <onnx/inliner/inliner.h>
#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <unordered_map>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/onnx.h"
#include "core/graph/onnx/proto.h"

namespace wring {
namespace {

using onnx::AttributeProto;

std::string plain_domain(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

bool is_constant_node(const onnx::NodeProto& node) {
  return node.op_type() == "Constant" && plain_domain(node.domain()).empty();
}

template <typename T, typename Field>
std::vector<T> to_vector(const Field& field) {
  return {field.begin(), field.end()};
}

// Of ONNX's own domain; 0 if it is not imported.
int64_t find_opset(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports) {
  int64_t opset = 0;
  for (const auto& entry : imports) {
    if (plain_domain(entry.domain()).empty()) opset = std::max(opset, entry.version());
  }
  return opset;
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
      if (output.has_type()) read_type(output, graph.outputs.back(), "output");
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
      throw InputError(
          "{} '{}' has {}, but only tensors are supported; export the model with "
          "tensors for inputs and outputs",
          role, name, kind != nullptr ? kind->name() : "no type");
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

void add_default_attribute(const AttributeProto& fallback, onnx::NodeProto& node) {
  if (std::ranges::count(node.attribute(), fallback.name(), &AttributeProto::name) == 0) {
    *node.add_attribute() = fallback;
  }
}

// The inliner ignores the default values of a function's attributes.
void pass_default_attributes(onnx::ModelProto& proto) {
  using Key = std::tuple<std::string, std::string, std::string>;
  std::multimap<Key, const AttributeProto*> defaults;
  for (const onnx::FunctionProto& function : proto.functions()) {
    for (const AttributeProto& fallback : function.attribute_proto()) {
      defaults.emplace(Key{function.domain(), function.name(), function.overload()}, &fallback);
    }
  }
  const auto complete = [&](onnx::NodeProto& call) {
    const auto [first, last] =
        defaults.equal_range({call.domain(), call.op_type(), call.overload()});
    for (auto entry = first; entry != last; ++entry) add_default_attribute(*entry->second, call);
  };
  for_each_node_proto(*proto.mutable_graph()->mutable_node(), complete);
  for (auto& function : *proto.mutable_functions()) {
    for_each_node_proto(*function.mutable_node(), complete);
  }
}

void inline_functions(onnx::ModelProto& proto) {
  if (proto.functions().empty()) return;
  pass_default_attributes(proto);
  int64_t opset = find_opset(proto.opset_import());
  bool needs_conversion = false;
  for (const onnx::FunctionProto& function : proto.functions()) {
    const int64_t own = find_opset(function.opset_import());
    if (opset == 0 && own != 0) proto.add_opset_import()->set_version(opset = own);
    needs_conversion = needs_conversion || (own != 0 && own != opset);
  }
  try {
    onnx::checker::check_function_call_cycles(proto);
    if (needs_conversion) onnx::shape_inference::InferShapes(proto);
    onnx::inliner::InlineLocalFunctions(proto, needs_conversion);
  } catch (const std::exception& error) {
    throw InputError("its local functions cannot be inlined ({}); export it without them",
                     library_message(error));
  }
}

// What Model::file_header keeps: the message without its tensors and operators.
std::string make_header(onnx::ModelProto& proto) {
  onnx::GraphProto described;
  const onnx::GraphProto& graph = proto.graph();
  if (graph.has_doc_string()) described.set_doc_string(graph.doc_string());
  *described.mutable_metadata_props() = graph.metadata_props();
  for (const auto* values : {&graph.input(), &graph.output()}) {
    for (const onnx::ValueInfoProto& value : *values) {
      if (value.doc_string().empty() && value.metadata_props().empty()) continue;
      *described.add_value_info() = value;
    }
  }
  for (const onnx::NodeProto& node : graph.node()) {
    if (node.doc_string().empty() || node.output().empty()) continue;
    onnx::NodeProto& kept = *described.add_node();
    kept.set_name(node.name().empty() ? node.output(0) : node.name());
    kept.set_doc_string(node.doc_string());
  }
  *proto.mutable_graph() = std::move(described);
  proto.clear_functions();
  if (!proto.training_info().empty()) log_warning("the model's training_info is not kept");
  proto.clear_training_info();
  proto.clear_configuration();
  return proto.SerializeAsString();
}

Model finish_loading(onnx::ModelProto& proto, TensorFiles& files) {
  inline_functions(proto);
  Model model = import_model(proto, files);
  if (model.graph.outputs.empty()) throw InputError("the graph has no output; export it again");
  model.file_header = make_header(proto);
  infer_types(model);
  raise_opset(model, kOldestOpset);
  return model;
}

template <typename Read>
auto read_file(const std::filesystem::path& path, const Read& read) {
  TensorFiles files(path);
  try {
    return read(files);
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
}

// The newest definition that uses no operator newer than `opset`.
std::optional<onnx::FunctionProto> find_function(const onnx::OpSchema& schema,
                                                 const onnx::FunctionBodyBuildContext& context,
                                                 int opset) {
  for (int version = opset; version > 0; --version) {
    if (schema.HasContextDependentFunctionWithOpsetVersion(version)) {
      onnx::FunctionProto function;
      if (!schema.BuildContextDependentFunction(context, function, version)) return std::nullopt;
      return function;
    }
    if (std::ranges::count(schema.function_opset_versions(), version) != 0) {
      return *schema.GetFunction(version);
    }
  }
  return std::nullopt;
}

// A model of one node, with the node's inputs and outputs.
Model model_of(const Node& node, int64_t opset,
               const std::vector<std::optional<TensorType>>& input_types) {
  Model model{.graph = {.name = node.name, .nodes = {node}}, .opset = opset};
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const std::string& input = node.inputs[i];
    if (input.empty() || std::ranges::count(model.graph.inputs, input) != 0) continue;
    model.graph.inputs.push_back(input);
    model.types[input] = input_types.at(i).value_or(TensorType{});
  }
  for (const std::string& output : node.outputs) {
    if (!output.empty()) model.graph.outputs.push_back(output);
  }
  return model;
}

}  // namespace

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

Model load_onnx(const std::filesystem::path& path) {
  return read_file(path, [](TensorFiles& files) {
    onnx::ModelProto proto = files.parse_model();
    return finish_loading(proto, files);
  });
}

Model parse_onnx(const std::string& text) {
  onnx::ModelProto proto;
  try {
    const onnx::Common::Status status = onnx::OnnxParser::Parse(proto, text.c_str());
    if (!status.IsOK()) throw Error(status.ErrorMessage());
  } catch (const std::exception& error) {
    throw InputError("the text is not an ONNX model: {}", library_message(error));
  }
  TensorFiles none;
  return finish_loading(proto, none);
}

Tensor load_onnx_tensor(const std::filesystem::path& path) {
  return read_file(path, [](TensorFiles& files) {
    const onnx::TensorProto proto = files.parse_tensor();
    return files.read(proto, proto.name());
  });
}

std::vector<std::filesystem::path> onnx_files(const std::filesystem::path& path) {
  return read_file(path, [](TensorFiles& files) {
    files.parse_model();
    return files.paths();
  });
}

std::optional<Graph> function_body(const Node& node, int64_t opset,
                                   const std::vector<std::optional<TensorType>>& input_types) {
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op, static_cast<int>(opset));
  if (schema == nullptr || !node.domain.empty()) return std::nullopt;
  onnx::ModelProto proto = export_model(model_of(node, opset, input_types), write_inline);
  onnx::NodeProto& call = *proto.mutable_graph()->mutable_node(0);
  for (const auto& [name, attribute] : schema->attributes()) {
    if (attribute.default_value.has_name()) add_default_attribute(attribute.default_value, call);
  }
  std::vector<onnx::TypeProto> types;
  types.reserve(input_types.size());
  for (const auto& type : input_types) {
    types.push_back(type ? export_type(*type) : onnx::TypeProto{});
  }
  std::optional<onnx::FunctionProto> function = find_function(
      *schema, onnx::FunctionBodyBuildContextImpl(call, types), static_cast<int>(opset));
  if (!function) return std::nullopt;

  // Calling it as a local function has the inliner bind its names and attributes.
  function->set_domain("local");
  call.set_domain("local");
  *proto.mutable_opset_import() = function->opset_import();
  *proto.add_functions() = *std::move(function);
  inline_functions(proto);
  TensorFiles none;
  Model body = import_model(proto, none);
  raise_opset(body, opset);
  return std::move(body.graph);
}

std::string library_message(const std::exception& error) {
  std::string message = error.what();
  // A failed assertion starts with its place in the library's source.
  constexpr std::string_view kAssertion = "` failed: ";
  const size_t found = message.find(kAssertion);
  if (found != std::string::npos) message.erase(0, found + kAssertion.size());
  std::ranges::replace(message, '\n', ' ');
  return message;
}

std::string onnx_library_version() { return onnx::LAST_RELEASE_VERSION; }

}  // namespace wring
