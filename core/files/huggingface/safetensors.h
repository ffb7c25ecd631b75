#pragma once

#include <functional>
#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "core/files/file_piece.h"
#include "core/tensor/tensor.h"

namespace wring::huggingface {

// One tensor of a safetensors file. Its shape agrees with its bytes.
struct StoredTensor {
  std::string type;  // as the file names it: "BF16"
  Shape shape;
  std::string_view bytes;
  std::shared_ptr<const void> owner;  // keeps `bytes` valid
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Reads the header alone. Throws InputError unless its tensors fill the rest of `file` exactly.
StoredTensors parse_safetensors(std::string_view file, const std::shared_ptr<const void>& owner);

// A view of its bytes where possible. Eight-bit floats become bfloat16, which holds them exactly,
// and float64 becomes float32. Throws InputError for a type that cannot be a weight by itself.
Tensor floats_of(const StoredTensor& stored);

// A view of its bytes, as they are. Throws InputError for a type that tensors cannot hold.
Tensor view_of(const StoredTensor& stored);

struct TensorToStore {
  std::string name;
  Shape shape;
  DType dtype;  // to which its values are converted as they are written
  std::function<Tensor()> values;

  int64_t byte_count() const { return element_count(shape) * static_cast<int64_t>(size_of(dtype)); }
};

// Each tensor is aligned for its type.
void write_safetensors(std::ostream& file, std::vector<TensorToStore> tensors,
                       TensorBytes content = TensorBytes::kWritten);
// Its tensors, were it written to `file`.
std::vector<FilePiece> safetensors_pieces(const std::filesystem::path& file,
                                          std::vector<TensorToStore> tensors);
// Of what that would write. It asks for no values.
int64_t count_safetensors_bytes(std::vector<TensorToStore> tensors);

}  // namespace wring::huggingface
