#include "compression/layerwise/layer_taps.h"

#include <algorithm>
#include <numeric>

#include "core/runtime/padding.h"
#include "core/tensor/math.h"

namespace wring {

SliceOutputs::SliceOutputs(Model& slice) : names_(slice.graph.outputs) {
  for (const Node& node : slice.graph.nodes) nodes_[node.name] = &node;
  names_.clear();
}

const std::string& SliceOutputs::addend(const std::string& sum, const std::string& layer) const {
  const std::vector<std::string>& operands = node(sum).inputs;
  return operands[operands[0] == node(layer).outputs[0] ? 1 : 0];
}

size_t SliceOutputs::add(const std::string& tensor) {
  const size_t place = std::ranges::find(names_, tensor) - names_.begin();
  if (place == names_.size()) names_.push_back(tensor);
  return place;
}

std::vector<int64_t> unpadded_rows(const LayerMatrix& matrix, const Shape& input,
                                   const Tensor& marks) {
  const Shape output = matrix.output_shape(input);
  std::vector<int64_t> rows(element_count(output) / (matrix.groups() * matrix.outputs()));
  std::iota(rows.begin(), rows.end(), 0);
  if (const Tensor valid = valid_elements(matrix.output_marks(marks, input)); valid.defined()) {
    const std::vector<float> counts = matrix.valid_rows(valid, input).to_vector<float>();
    std::erase_if(rows, [&](int64_t row) { return counts[row] == 0; });
  }
  return rows;
}

Tensor chosen_rows(const Tensor& all, const std::vector<int64_t>& rows) {
  return cast(std::ssize(rows) == all.dim(1) ? all : take(all, Tensor::of(rows), 1),
              DType::kFloat32);
}

}  // namespace wring
