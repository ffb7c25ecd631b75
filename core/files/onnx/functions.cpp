// A model's local functions, and those by which ONNX defines operators.
#include <onnx/checker.h>
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>
#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <map>
#include <tuple>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"

namespace wring {
namespace {

using onnx::AttributeProto;

void add_default_attribute(const AttributeProto& fallback, onnx::NodeProto& node) {
  if (std::ranges::count(node.attribute(), fallback.name(), &AttributeProto::name) == 0) {
    *node.add_attribute() = fallback;
  }
}

using FunctionKey = std::tuple<std::string, std::string, std::string>;

// Functions that each call the next twice would fill any memory. They must not call in a cycle.
void check_inlined_size(onnx::ModelProto& proto) {
  constexpr double kMostAddedBytes = 64 << 20;
  std::map<FunctionKey, onnx::FunctionProto*> functions;
  for (onnx::FunctionProto& function : *proto.mutable_functions()) {
    functions[{function.domain(), function.name(), function.overload()}] = &function;
  }
  std::map<const onnx::FunctionProto*, double> sizes;
  const auto called_bytes = [&](const auto& self, auto& nodes) -> double {
    double bytes = 0;
    for_each_node_proto(nodes, [&](const onnx::NodeProto& call) {
      const auto found = functions.find({call.domain(), call.op_type(), call.overload()});
      if (found == functions.end()) return;
      onnx::FunctionProto* function = found->second;
      if (!sizes.contains(function)) {
        const double inner = self(self, *function->mutable_node());
        sizes[function] = static_cast<double>(function->ByteSizeLong()) + inner;
      }
      bytes += sizes.at(function);
    });
    return bytes;
  };
  if (called_bytes(called_bytes, *proto.mutable_graph()->mutable_node()) > kMostAddedBytes) {
    throw Error("written out at each call, they are over the limit of 64 MiB");
  }
}

// The inliner ignores the default values of a function's attributes.
void pass_default_attributes(onnx::ModelProto& proto) {
  std::multimap<FunctionKey, const AttributeProto*> defaults;
  for (const onnx::FunctionProto& function : proto.functions()) {
    for (const AttributeProto& fallback : function.attribute_proto()) {
      defaults.emplace(FunctionKey{function.domain(), function.name(), function.overload()},
                       &fallback);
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
    check_inlined_size(proto);
    if (needs_conversion) onnx::shape_inference::InferShapes(proto);
    onnx::inliner::InlineLocalFunctions(proto, needs_conversion);
  } catch (const std::exception& error) {
    throw InputError("its local functions cannot be inlined ({}); export it without them",
                     library_message(error));
  }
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

}  // namespace wring
