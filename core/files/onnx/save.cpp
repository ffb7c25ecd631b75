#include <algorithm>
#include <array>
#include <fstream>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"
#include "core/files/output_file.h"
#include "core/graph/index.h"
#include "core/graph/weight_bytes.h"

namespace wring {
namespace {

namespace fs = std::filesystem;
using onnx::AttributeProto;

// Smaller constants stay in the model, where shape inference can read them.
constexpr int64_t kSmallestExternalTensor = 1024;
constexpr int64_t kPageSize = 4096;

void write_tensor(const Tensor& tensor, const DataWriter& write_data, onnx::TensorProto& proto) {
  proto.set_data_type(static_cast<int32_t>(dtype_to_onnx(tensor.dtype())));
  proto.mutable_dims()->Assign(tensor.shape().begin(), tensor.shape().end());
  write_data(tensor, proto);
}

struct AttributeWriter {
  AttributeProto& proto;

  AttributeProto::AttributeType operator()(int64_t value) const {
    proto.set_i(value);
    return AttributeProto::INT;
  }
  AttributeProto::AttributeType operator()(float value) const {
    proto.set_f(value);
    return AttributeProto::FLOAT;
  }
  AttributeProto::AttributeType operator()(const std::string& value) const {
    proto.set_s(value);
    return AttributeProto::STRING;
  }
  AttributeProto::AttributeType operator()(const Tensor& value) const {
    write_tensor(value, write_inline, *proto.mutable_t());
    return AttributeProto::TENSOR;
  }
  AttributeProto::AttributeType operator()(const std::vector<int64_t>& values) const {
    proto.mutable_ints()->Assign(values.begin(), values.end());
    return AttributeProto::INTS;
  }
  AttributeProto::AttributeType operator()(const std::vector<float>& values) const {
    proto.mutable_floats()->Assign(values.begin(), values.end());
    return AttributeProto::FLOATS;
  }
  AttributeProto::AttributeType operator()(const std::vector<std::string>& values) const {
    proto.mutable_strings()->Assign(values.begin(), values.end());
    return AttributeProto::STRINGS;
  }
};

class Exporter {
 public:
  Exporter(const Model& model, const DataWriter& write_data)
      : model_(model), write_data_(write_data), names_(model.graph) {}

  void write_graph(const Graph& graph, onnx::GraphProto& proto) {
    proto.set_name(graph.name.empty() ? "graph" : graph.name);
    for (const std::string& input : graph.inputs) write_value(input, *proto.add_input());
    for (const std::string& output : graph.outputs) write_value(output, *proto.add_output());
    for (const auto& [name, value] : graph.constants) {
      onnx::TensorProto& initializer = *proto.add_initializer();
      initializer.set_name(name);
      write_tensor(value, write_data_, initializer);
    }
    for (const Node& node : graph.nodes) write_node(node, *proto.add_node());
  }

 private:
  void write_value(const std::string& name, onnx::ValueInfoProto& proto) const {
    proto.set_name(name);
    const auto type = model_.types.find(name);
    if (type != model_.types.end()) *proto.mutable_type() = export_type(type->second);
  }

  void write_node(const Node& node, onnx::NodeProto& proto) {
    proto.set_name(node.name);
    proto.set_op_type(node.op);
    if (!node.domain.empty()) proto.set_domain(node.domain);
    proto.mutable_input()->Assign(node.inputs.begin(), node.inputs.end());
    proto.mutable_output()->Assign(node.outputs.begin(), node.outputs.end());
    for (const auto& [name, value] : node.attributes) {
      AttributeProto& attribute = *proto.add_attribute();
      if (!name.starts_with(kOpaqueAttribute)) {
        attribute.set_name(name);
        attribute.set_type(std::visit(AttributeWriter{attribute}, value));
      } else if (!attribute.ParseFromString(node.text(name, ""))) {
        throw InputError("node '{}': attribute '{}' is damaged", node.name, name);
      }
    }
    for (const Graph& subgraph : node.subgraphs) {
      AttributeProto& attribute = *proto.add_attribute();
      attribute.set_name(subgraph.role);
      attribute.set_type(AttributeProto::GRAPH);
      write_graph(subgraph, *attribute.mutable_g());
      give_outputs_nodes(*attribute.mutable_g());
    }
  }

  // Runtimes want each output of a sub-graph to come from a node in it, and to differ from the
  // rest.
  void give_outputs_nodes(onnx::GraphProto& graph) {
    std::unordered_set<std::string> unclaimed;
    for (const auto& node : graph.node())
      unclaimed.insert(node.output().begin(), node.output().end());
    for (onnx::ValueInfoProto& output : *graph.mutable_output()) {
      if (unclaimed.erase(output.name()) != 0) continue;
      onnx::NodeProto& copy = *graph.add_node();
      copy.set_name(names_.make(output.name() + "_copy"));
      copy.set_op_type("Identity");
      copy.add_input(output.name());
      copy.add_output(copy.name());
      output.set_name(copy.name());
    }
  }

  const Model& model_;
  const DataWriter& write_data_;
  NameMaker names_;
};

// The IR version that was current when `opset` was released.
int64_t lowest_ir_version(int64_t opset) {
  constexpr int64_t kVersionOfOpset13 = 7;
  constexpr std::array<int64_t, 6> kOpsetsWithNewVersion{15, 19, 21, 23, 24, 25};
  return kVersionOfOpset13 + std::ranges::count_if(kOpsetsWithNewVersion,
                                                   [&](int64_t first) { return first <= opset; });
}

// Imports the domains in use, at the versions that the header gives.
void write_opsets(const Model& model, onnx::ModelProto& proto) {
  std::map<std::string, int64_t> versions;
  for_each_node(model.graph, [&](const Node& node) { versions.try_emplace(node.domain, 1); });
  for (const auto& entry : proto.opset_import()) {
    if (versions.contains(entry.domain())) versions[entry.domain()] = entry.version();
  }
  versions[""] = model.opset;
  proto.clear_opset_import();
  for (const auto& [domain, version] : versions) {
    onnx::OperatorSetIdProto& entry = *proto.add_opset_import();
    entry.set_domain(domain);
    entry.set_version(version);
  }
  proto.set_ir_version(lowest_ir_version(model.opset));
}

void restore_descriptions(const onnx::GraphProto& header, onnx::GraphProto& graph) {
  if (header.has_doc_string()) graph.set_doc_string(header.doc_string());
  *graph.mutable_metadata_props() = header.metadata_props();
  std::unordered_map<std::string, const onnx::ValueInfoProto*> values;
  for (const auto& value : header.value_info()) values[value.name()] = &value;
  for (auto* list : {graph.mutable_input(), graph.mutable_output()}) {
    for (onnx::ValueInfoProto& value : *list) {
      const auto found = values.find(value.name());
      if (found == values.end()) continue;
      if (is_foreign(found->second->type())) *value.mutable_type() = found->second->type();
      if (found->second->has_doc_string()) value.set_doc_string(found->second->doc_string());
      *value.mutable_metadata_props() = found->second->metadata_props();
    }
  }
  std::unordered_map<std::string, std::string> node_docs;
  for (const auto& node : header.node()) node_docs.try_emplace(node.name(), node.doc_string());
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    const auto found = node_docs.find(node.name());
    if (found != node_docs.end()) node.set_doc_string(found->second);
  }
}

int64_t next_page(int64_t offset) { return round_up(offset, kPageSize); }

int64_t constant_size(const Model& model, const std::string& name) {
  const Tensor& value = model.graph.constants.at(name);
  return stored_size(value.shape(), value.dtype());
}

void refer_to(const std::string& location, int64_t offset, int64_t length,
              onnx::TensorProto& proto) {
  proto.set_data_location(onnx::TensorProto::EXTERNAL);
  add_entry(proto, "location", location);
  add_entry(proto, "offset", std::to_string(offset));
  add_entry(proto, "length", std::to_string(length));
}

void write_external(const Tensor& tensor, const std::string& location, OutputFile& file,
                    onnx::TensorProto& proto) {
  const int64_t length = stored_size(tensor.shape(), tensor.dtype());
  if (length < kSmallestExternalTensor) {
    write_inline(tensor, proto);
    return;
  }
  const int64_t offset = next_page(file.stream().tellp());
  file.stream().seekp(offset);
  with_stored_bytes(tensor, [&](std::string_view bytes) { file.stream() << bytes; });
  file.check();
  refer_to(location, offset, length, proto);
}

// A file whose main graph's constants go straight from their tensors, so that no message holds a
// copy.
class ModelLayout {
 public:
  // `proto` has everything else.
  ModelLayout(onnx::ModelProto proto, const NamedTensors& constants)
      : constants_(constants), graph_(proto.release_graph()), size_(graph_->ByteSizeLong()) {
    for (const auto& [name, value] : constants) {
      onnx::TensorProto tensor;
      tensor.set_name(name);
      write_tensor(value, [](const Tensor&, onnx::TensorProto&) {}, tensor);
      const size_t length = stored_size(value.shape(), value.dtype());
      const std::string fields =
          tensor.SerializeAsString() + field_prefix(onnx::TensorProto::kRawDataFieldNumber, length);
      heads_.push_back(
          field_prefix(onnx::GraphProto::kInitializerFieldNumber, fields.size() + length) + fields);
      size_ += heads_.back().size() + length;
    }
    start_ = proto.SerializeAsString() + field_prefix(onnx::ModelProto::kGraphFieldNumber, size_);
    size_ += start_.size();
  }

  int64_t size() const { return static_cast<int64_t>(size_); }

  void write(const fs::path& path, std::ostream& stream) const {
    if (!std::in_range<int32_t>(size_)) {
      throw Error("cannot write {}: it would be over protobuf's limit of 2 GB", path.string());
    }
    stream << start_ << graph_->SerializeAsString();
    auto head = heads_.begin();
    for (const auto& [name, value] : constants_) {
      with_stored_bytes(value, [&](std::string_view bytes) { stream << *head++ << bytes; });
    }
  }

 private:
  NamedTensors constants_;
  std::unique_ptr<onnx::GraphProto> graph_;
  size_t size_;
  std::string start_;
  std::vector<std::string> heads_;
};

ModelLayout with_inline_constants(const Model& model) {
  Model rest = model;
  rest.graph.constants.clear();
  return {export_model(rest, write_inline), model.graph.constants};
}

}  // namespace

void write_inline(const Tensor& tensor, onnx::TensorProto& proto) {
  with_stored_bytes(tensor, [&](std::string_view bytes) { proto.set_raw_data(bytes); });
}

onnx::TypeProto export_type(const TensorType& type) {
  onnx::TypeProto proto;
  proto.mutable_tensor_type()->set_elem_type(static_cast<int32_t>(dtype_to_onnx(type.dtype)));
  if (!type.shape) return proto;
  onnx::TensorShapeProto& shape = *proto.mutable_tensor_type()->mutable_shape();
  for (const Dimension& dimension : *type.shape) {
    onnx::TensorShapeProto::Dimension& dim = *shape.add_dim();
    if (dimension.size >= 0) {
      dim.set_dim_value(dimension.size);
    } else if (!dimension.symbol.empty()) {
      dim.set_dim_param(dimension.symbol);
    }
  }
  return proto;
}

onnx::ModelProto export_model(const Model& model, const DataWriter& write_data) {
  onnx::ModelProto proto;
  if (!proto.ParseFromString(model.file_header)) proto.Clear();  // another format's header
  onnx::GraphProto graph;
  Exporter(model, write_data).write_graph(model.graph, graph);
  restore_descriptions(proto.graph(), graph);
  *proto.mutable_graph() = std::move(graph);
  write_opsets(model, proto);
  return proto;
}

fs::path external_data_path(const fs::path& model) { return model.string() + ".data"; }

std::map<std::string, int64_t> reserved_offsets(const Model& model,
                                                const std::vector<std::string>& reserved) {
  std::map<std::string, int64_t> offsets;
  int64_t end = 0;
  for (const std::string& name : reserved) {
    offsets[name] = end;
    end = next_page(end + constant_size(model, name));
  }
  return offsets;
}

int64_t count_onnx_bytes(const Model& model, const fs::path& path) {
  if (weight_bytes(model) <= kMostInlineModelBytes) return with_inline_constants(model).size();
  int64_t end = 0;
  const DataWriter count_data = [&](const Tensor& tensor, onnx::TensorProto& proto) {
    const int64_t length = stored_size(tensor.shape(), tensor.dtype());
    if (length < kSmallestExternalTensor) return write_inline(tensor, proto);
    refer_to(external_data_path(path).filename(), next_page(end), length, proto);
    end = next_page(end) + length;
  };
  const int64_t of_graph = ModelLayout(export_model(model, count_data), {}).size();
  return of_graph + end;
}

std::vector<fs::path> save_onnx(const Model& model, const fs::path& path, int64_t inline_limit,
                                const std::vector<std::string>& reserved) {
  std::vector<fs::path> written{path};
  OutputFile file(path);
  if (weight_bytes(model) > inline_limit || !reserved.empty()) {
    OutputFile data(written.emplace_back(external_data_path(path)));
    const std::string location = written.back().filename();
    const std::map<std::string, int64_t> offsets = reserved_offsets(model, reserved);
    if (!reserved.empty()) {
      data.stream().seekp(offsets.at(reserved.back()) + constant_size(model, reserved.back()));
    }
    const DataWriter write_data = [&](const Tensor& tensor, onnx::TensorProto& proto) {
      if (const auto offset = offsets.find(proto.name()); offset != offsets.end()) {
        refer_to(location, offset->second, constant_size(model, proto.name()), proto);
      } else {
        write_external(tensor, location, data, proto);
      }
    };
    ModelLayout(export_model(model, write_data), {}).write(path, file.stream());
    data.commit();
  } else {
    with_inline_constants(model).write(path, file.stream());
  }
  file.commit();
  return written;
}

}  // namespace wring
