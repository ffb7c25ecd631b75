#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/runtime/layer_matrix.h"

// Reading layers' tensors in the slices of a sweep.
namespace wring {

// Makes tensors the outputs of a slice, each once, in the place of those that it had.
class SliceOutputs {
 public:
  // `slice` must outlive it.
  explicit SliceOutputs(Model& slice);

  const Node& node(const std::string& name) const { return *nodes_.at(name); }
  // The operand of the Add `sum` that is not the output of `layer`.
  const std::string& addend(const std::string& sum, const std::string& layer) const;
  // Returns its place among the outputs.
  size_t add(const std::string& tensor);

 private:
  std::unordered_map<std::string, const Node*> nodes_;
  std::vector<std::string>& names_;
};

// The rows of a layer's input, as `matrix` numbers them, that its `marks` do not show to be
// padding.
std::vector<int64_t> unpadded_rows(const LayerMatrix& matrix, const Shape& input,
                                   const Tensor& marks);

// Those of [groups, rows, any], in float32.
Tensor chosen_rows(const Tensor& all, const std::vector<int64_t>& rows);

}  // namespace wring
