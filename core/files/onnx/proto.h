#pragma once

#include <onnx/onnx_pb.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "core/base/mapped_file.h"
#include "core/graph/graph.h"
#include "core/graph/spill.h"

// Between wring's values and ONNX's messages. Only this folder includes it.
namespace wring {

// Starts the name of an attribute of a kind that Attribute lacks, which is kept as its serialized
// message. No operator that wring runs has one.
inline constexpr std::string_view kOpaqueAttribute = "serialized:";

// The files that hold a model's tensors. Large tensors never enter a message: they stay in the
// mapped file, and the message says where. Errors are InputError, without the model's path.
class TensorFiles {
 public:
  TensorFiles() = default;  // for messages that hold all their data
  explicit TensorFiles(const std::filesystem::path& path);

  onnx::ModelProto parse_model();
  onnx::TensorProto parse_tensor();
  // The parsed file, and the external data that it names.
  std::vector<std::filesystem::path> paths();

  // The result is frozen. `name` is for messages.
  Tensor read(const onnx::TensorProto& proto, const std::string& name);
  Tensor read(const onnx::SparseTensorProto& proto, const std::string& name);

 private:
  bool parse(google::protobuf::Message& message);
  bool copy_without_weights(std::string_view message, const google::protobuf::Descriptor& type,
                            int depth, std::string& copy);
  void note_location(std::string_view serialized_entry);
  std::shared_ptr<const MappedFile> external_file(const std::string& location);
  Tensor read_values(const onnx::TensorProto& proto);
  Tensor read_mapped(const onnx::TensorProto& proto, const Shape& shape, DType dtype);

  std::filesystem::path path_;
  std::shared_ptr<const MappedFile> file_;
  std::set<std::string> locations_;
  std::map<std::string, std::shared_ptr<const MappedFile>> external_files_;
  Spill spill_;
};

std::optional<DType> find_dtype(int64_t onnx_code);

// What precedes the content of a bytes or message field in a serialized message.
std::string field_prefix(int number, size_t length);

// Adds to a tensor's external_data.
void add_entry(onnx::TensorProto& proto, const std::string& key, const std::string& value);

// How many bytes a file takes for the elements, and those bytes, valid during the call of `use`.
int64_t stored_size(const Shape& shape, DType dtype);
void with_stored_bytes(const Tensor& tensor, const std::function<void(std::string_view)>& use);

// Absent for what is not a tensor of one of wring's types.
std::optional<TensorType> import_type(const onnx::TypeProto& proto);
// Whether it is a type, but not one of those (see foreign_values.h).
bool is_foreign(const onnx::TypeProto& proto);
onnx::TypeProto export_type(const TensorType& type);

// Of ONNX's own domain; 0 if it is not imported.
int64_t find_opset(const google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>& imports);

// Puts the bodies of the model's local functions in place of their calls. Throws InputError.
void inline_functions(onnx::ModelProto& proto);

// The graph and the declared types of its inputs and outputs, at the message's own opset. Checks
// every node, sorts them, and makes names unique. Consumes the message.
Model import_model(onnx::ModelProto& proto, TensorFiles& files);

// Puts a constant's elements in its message, or says where they are.
using DataWriter = std::function<void(const Tensor&, onnx::TensorProto&)>;
void write_inline(const Tensor& tensor, onnx::TensorProto& proto);
onnx::ModelProto export_model(const Model& model, const DataWriter& write_data);

// Visits the nodes of sub-graphs too.
void for_each_node_proto(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes,
                         const std::function<void(onnx::NodeProto&)>& visit);

// One of the ONNX library's messages, on one line.
std::string library_message(const std::exception& error);

}  // namespace wring
