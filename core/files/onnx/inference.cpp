#include <onnx/defs/schema.h>
#include <onnx/shape_inference/implementation.h>

#include <algorithm>
#include <cctype>
#include <limits>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "core/base/log.h"
#include "core/files/foreign_values.h"
#include "core/files/onnx.h"
#include "core/files/onnx/fused_types.h"
#include "core/files/onnx/proto.h"
#include "core/graph/index.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

using Types = std::map<std::string, TensorType>;

// Shapes, axes and scales are far smaller than this.
constexpr int64_t kLargestInferenceInput = 256;

void write_if_small(const Tensor& tensor, onnx::TensorProto& proto) {
  if (tensor.size() <= kLargestInferenceInput) {
    write_inline(tensor, proto);
  } else {
    proto.set_data_location(onnx::TensorProto::EXTERNAL);
  }
}

void for_each_subgraph(onnx::GraphProto& graph,
                       const std::function<void(onnx::GraphProto&)>& visit) {
  for_each_node_proto(*graph.mutable_node(), [&](onnx::NodeProto& node) {
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) visit(*attribute.mutable_g());
    }
  });
}

void replace_quantizer(onnx::NodeProto& node) {
  if (node.domain() != kWringDomain) return;
  node.clear_domain();
  if (node.op_type() == kUnpackOp) return;
  node.set_op_type("Identity");
  node.clear_attribute();
  while (node.input_size() > 1) node.mutable_input()->RemoveLast();
}

void infer_unpacking(onnx::InferenceContext& context) {
  onnx::updateOutputElemType(context, 0, onnx::TensorProto::FLOAT);
  if (!onnx::hasInputShape(context, 0)) return;
  onnx::propagateShapeFromInputToOutput(context, 0, 0);
  auto& row = *onnx::getOutputShape(context, 0)->mutable_dim()->rbegin();
  const PackedFormat& format = find_packed_format(context.getAttribute("format")->s());
  if (row.has_dim_value()) row.set_dim_value(format.columns_in(row.dim_value()));
}

// Declared sizes may be stale, or true of a loop's first iteration only.
void forget_declared_sizes(onnx::GraphProto& subgraph) {
  for (onnx::ValueInfoProto& input : *subgraph.mutable_input()) {
    if (!input.type().tensor_type().has_shape()) continue;
    auto& shape = *input.mutable_type()->mutable_tensor_type()->mutable_shape();
    for (auto& dim : *shape.mutable_dim()) dim.Clear();
  }
  for (onnx::ValueInfoProto& output : *subgraph.mutable_output()) {
    if (output.has_type()) output.mutable_type()->mutable_tensor_type()->clear_shape();
  }
}

// The library multiplies by the scales in double precision, so that 10 * 0.7F gives it 6, not 7.
void scale_in_single_precision(onnx::InferenceContext& context) {
  const onnx::TensorProto* data = context.getNumInputs() > 2 ? context.getInputData(2) : nullptr;
  if (data == nullptr || !onnx::hasInputShape(context, 0)) return;
  const std::vector<float> scales = TensorFiles().read(*data, "scales").to_vector<float>();
  const onnx::AttributeProto* axes = context.getAttribute("axes");
  const onnx::TensorShapeProto& input = onnx::getInputShape(context, 0);
  for (int i = 0; i < std::ssize(scales); ++i) {
    const auto axis = static_cast<int>(
        normalize_axis(axes != nullptr ? axes->ints().at(i) : i, input.dim_size()));
    if (!input.dim(axis).has_dim_value()) continue;
    const float size = static_cast<float>(input.dim(axis).dim_value()) * scales[i];
    onnx::getOutputShape(context, 0)->mutable_dim(axis)->set_dim_value(static_cast<int64_t>(size));
  }
}

// The library spells a vector out, element by element, in case it is a shape.
template <typename Context>
bool is_long_vector(const Context& context, size_t input) {
  const onnx::TypeProto* type =
      input < context.getNumInputs() ? context.getInputType(input) : nullptr;
  if (type == nullptr) return false;
  const onnx::TensorShapeProto& shape = type->tensor_type().shape();
  return shape.dim_size() == 1 && shape.dim(0).dim_value() > kLargestInferenceInput;
}

onnx::OpSchema corrected(onnx::OpSchema schema) {
  const std::string op = schema.Name();
  const onnx::InferenceFunction infer = schema.GetTypeAndShapeInferenceFunction();
  if (op == "Resize" && schema.since_version() >= 11) {
    schema.TypeAndShapeInferenceFunction([infer](onnx::InferenceContext& context) {
      infer(context);
      scale_in_single_precision(context);
    });
  }
  if (op == "ConstantOfShape" || op == "Expand" || op == "Reshape") {
    const size_t shape = op == "ConstantOfShape" ? 0 : 1;
    schema.TypeAndShapeInferenceFunction([infer, shape](onnx::InferenceContext& context) {
      if (!is_long_vector(context, shape)) infer(context);
    });
  }
  if (schema.has_data_propagation_function() && op != "Shape") {
    schema.PartialDataPropagationFunction(
        [propagate = schema.GetDataPropagationFunction()](onnx::DataPropagationContext& context) {
          for (size_t input = 0; input < context.getNumInputs(); ++input) {
            if (is_long_vector(context, input)) return;
          }
          propagate(context);
        });
  }
  return schema;
}

// The library's schemas, but where they infer a size that runtimes do not produce, or take memory
// in step with the sizes that a model names.
class Schemas : public onnx::ISchemaRegistry {
 public:
  const onnx::OpSchema* GetSchema(const std::string& op, int opset,
                                  const std::string& domain) const override {
    static const onnx::OpSchema kUnpacking =
        onnx::OpSchema().TypeAndShapeInferenceFunction(infer_unpacking);
    if (domain.empty() && op == kUnpackOp) return &kUnpacking;
    if (domain.empty() && op == "Resize" && opset >= 11) opset = std::numeric_limits<int>::max();
    // Before opset 22, ceil_mode is inferred to keep a last window that starts in the padding.
    if (domain.empty() && op.ends_with("Pool")) opset = std::max(opset, 22);
    const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(op, opset, domain);
    // Its schema of Scaler infers nothing.
    if (schema == nullptr || op == "Scaler") return find_fused_schema(op, domain);
    const std::scoped_lock lock(mutex_);
    if (!corrected_.contains(schema)) corrected_.emplace(schema, corrected(*schema));
    return &corrected_.at(schema);
  }

 private:
  mutable std::mutex mutex_;
  mutable std::map<const onnx::OpSchema*, onnx::OpSchema> corrected_;
};

// What follows from the model's inputs and constants alone.
onnx::GraphProto inferred_graph(const Model& model) {
  onnx::ModelProto proto = export_model(model, write_if_small);
  onnx::GraphProto& graph = *proto.mutable_graph();
  graph.clear_output();
  for_each_node_proto(*graph.mutable_node(), replace_quantizer);
  for_each_subgraph(graph, forget_declared_sizes);
  try {
    static const Schemas schemas;
    const onnx::ShapeInferenceOptions options(false, 0, /*data_prop_val=*/true);
    onnx::shape_inference::InferShapes(proto, &schemas, options);
  } catch (const std::exception& error) {
    log_debug("shape inference stopped early: " + library_message(error));
  }
  return std::move(graph);
}

Types run_inference(const Model& model) {
  onnx::GraphProto graph = inferred_graph(model);
  Types types;
  const auto collect = [&](onnx::GraphProto& scope) {
    for (const auto* values : {&scope.input(), &scope.output(), &scope.value_info()}) {
      for (const onnx::ValueInfoProto& value : *values) {
        if (auto type = import_type(value.type())) types[value.name()] = *std::move(type);
      }
    }
  };
  collect(graph);
  for_each_subgraph(graph, collect);
  return types;
}

// Inference invents a symbol for each size that it does not know.
void forget_invented_symbols(const Model& model, Types& types) {
  std::unordered_set<std::string> declared;
  for (const std::string& input : model.graph.inputs) {
    const auto type = model.types.find(input);
    if (type == model.types.end() || !type->second.shape) continue;
    for (const Dimension& dimension : *type->second.shape) declared.insert(dimension.symbol);
  }
  for (auto& [name, type] : types) {
    if (!type.shape) continue;
    for (Dimension& dimension : *type.shape) {
      if (!declared.contains(dimension.symbol)) dimension.symbol.clear();
    }
  }
}

// An output stays as it was declared, but for what inference contradicts.
void keep_declaration(const TensorType& declared, TensorType& inferred) {
  if (!inferred.shape) inferred.shape = declared.shape;
  if (!declared.shape || declared.shape->size() != inferred.shape->size()) return;
  for (size_t axis = 0; axis < declared.shape->size(); ++axis) {
    Dimension& dimension = (*inferred.shape)[axis];
    const bool is_unknown = dimension.size < 0 && dimension.symbol.empty();
    if (is_unknown || (*declared.shape)[axis].size < 0) dimension = (*declared.shape)[axis];
  }
}

std::string word_for_foreign(const onnx::TypeProto& type) {
  if (!type.has_tensor_type()) {
    const std::string field(
        onnx::TypeProto::descriptor()->FindFieldByNumber(type.value_case())->name());
    return field.substr(0, field.rfind("_type"));
  }
  std::string word = onnx::TensorProto::DataType_Name(type.tensor_type().elem_type());
  for (char& letter : word) letter = static_cast<char>(std::tolower(letter));
  return word;
}

ForeignValues foreign_among(const onnx::GraphProto& graph) {
  ForeignValues found;
  for (const onnx::ValueInfoProto& value : graph.value_info()) {
    if (is_foreign(value.type())) found[value.name()] = word_for_foreign(value.type());
  }
  return found;
}

}  // namespace

ForeignValues foreign_outputs(const Model& model) {
  onnx::ModelProto header;
  if (!header.ParseFromString(model.file_header)) return {};  // another format's
  ForeignValues found = foreign_among(header.graph());
  std::erase_if(found, [&](const auto& entry) {
    return std::ranges::count(model.graph.outputs, entry.first) == 0;
  });
  return found;
}

ForeignValues foreign_values(const Model& model) {
  ForeignValues found = foreign_outputs(model);
  found.merge(foreign_among(inferred_graph(model)));
  return found;
}

void for_each_node_proto(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
                         const std::function<void(onnx::NodeProto&)>& visit) {
  for (onnx::NodeProto& node : nodes) {
    visit(node);
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) for_each_node_proto(*attribute.mutable_g()->mutable_node(), visit);
    }
  }
}

void infer_types(Model& model) {
  Types types = run_inference(model);
  forget_invented_symbols(model, types);
  const GraphIndex index(model.graph);
  std::erase_if(types, [&](const auto& entry) { return index.scope(entry.first) == nullptr; });
  for_each_graph(std::as_const(model.graph), [&](const Graph& graph) {
    for (const auto& [name, value] : graph.constants) {
      TensorType& type = types[name] = {value.dtype(), std::vector<Dimension>{}};
      for (const int64_t size : value.shape()) type.shape->push_back({size});
    }
  });
  for (const std::string& output : model.graph.outputs) {
    const TensorType& declared = model.types[output];
    keep_declaration(declared, types.try_emplace(output, declared).first->second);
  }
  model.types = std::move(types);
}

}  // namespace wring
