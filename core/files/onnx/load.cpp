#include <onnx/common/version.h>
#include <onnx/defs/parser.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"

namespace wring {
namespace {

// What Model::file_header keeps: the message without its tensors and operators.
std::string make_header(onnx::ModelProto& proto) {
  onnx::GraphProto described;
  const onnx::GraphProto& graph = proto.graph();
  if (graph.has_doc_string()) described.set_doc_string(graph.doc_string());
  *described.mutable_metadata_props() = graph.metadata_props();
  for (const auto* values : {&graph.input(), &graph.output()}) {
    for (const onnx::ValueInfoProto& value : *values) {
      const bool is_described = !value.doc_string().empty() || !value.metadata_props().empty();
      if (is_described || is_foreign(value.type())) *described.add_value_info() = value;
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

}  // namespace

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
