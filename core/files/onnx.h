#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// Older models are converted as they load, so no other code meets an older operator.
constexpr int64_t kOldestOpset = 13;

// Loads a model, checks it, inlines its local functions and infers its types. External data is
// mapped, not copied. Batch norms are left as they are. Throws InputError.
Model load_onnx(const std::filesystem::path& path);

// The same, from ONNX's text syntax.
Model parse_onnx(const std::string& text);

// Loads a file that holds one TensorProto, as ONNX's test cases do. Throws InputError.
Tensor load_onnx_tensor(const std::filesystem::path& path);

constexpr int64_t kMostInlineModelBytes = int64_t{1800} << 20U;

// Writes `path`, and external_data_path(path) if the constants take more than `inline_limit` bytes
// or some are `reserved`. Those, of the main graph, are not read: the caller writes their elements
// into the data file, at reserved_offsets(). Equal models give equal bytes. Returns the files that
// it wrote.
std::vector<std::filesystem::path> save_onnx(const Model& model, const std::filesystem::path& path,
                                             int64_t inline_limit = kMostInlineModelBytes,
                                             const std::vector<std::string>& reserved = {});
std::filesystem::path external_data_path(const std::filesystem::path& model);
std::map<std::string, int64_t> reserved_offsets(const Model& model,
                                                const std::vector<std::string>& reserved);

// Of the files that save_onnx() would write, with nothing reserved. It reads no large constant.
int64_t count_onnx_bytes(const Model& model, const std::filesystem::path& path);

// A model file and its external data.
std::vector<std::filesystem::path> onnx_files(const std::filesystem::path& path);

// Converts the model to `opset`, unless it is there or beyond already. Names are kept.
void raise_opset(Model& model, int64_t opset);

// Puts operators in place of packed weights, which are all integers in groups: ONNX Runtime's
// MatMulNBits and GatherBlockQuantized where `fuses` and the layer allow, or else DequantizeLinear.
// Scales are stored as float16 if that holds them.
void lower_packed_weights(Model& model, bool fuses);

// Brings Model::types up to date after an edit. A quantizer's output has its input's type.
void infer_types(Model& model);

// ONNX's own definition of `node` as a graph of simpler operators, at `opset`, with the node's
// input and output names. `input_types` has an entry for each input. Absent if ONNX defines none.
// Its inputs are the node's, each once and without the absent ones; its other names are unique only
// within it.
std::optional<Graph> function_body(const Node& node, int64_t opset,
                                   const std::vector<std::optional<TensorType>>& input_types);

// The type for a TensorProto.DataType number, as in Cast's `to`, and back. Throws InputError,
// naming the type, if wring has no such type.
DType dtype_from_onnx(int64_t code);
int64_t dtype_to_onnx(DType dtype);

std::string onnx_library_version();

}  // namespace wring
