#include "core/runtime/registry.h"

#include <unordered_map>

#include "core/base/error.h"
#include "core/graph/quantizer.h"

namespace wring {
namespace {

std::vector<OperatorTable> all_tables() {
  return {
      // Shapes, layout and quantization.
      shape_operators(),
      assembly_operators(),
      quantization_operators(),

      // Arithmetic, reductions and indexing.
      elementwise_operators(),
      reduction_operators(),
      indexing_operators(),
      selection_operators(),
      random_operators(),

      // Layers.
      product_operators(),
      integer_product_operators(),
      pooling_operators(),
      normalization_operators(),
      resize_operators(),
      sampling_operators(),
      einsum_operators(),
      recurrent_operators(),
      signal_operators(),
  };
}

std::unordered_map<std::string, Operator> index_tables() {
  std::unordered_map<std::string, Operator> operators;
  for (const OperatorTable& table : all_tables()) {
    for (const Operator& entry : table) {
      if (!operators.emplace(entry.op, entry).second) {
        throw Error("operator {} is registered twice", entry.op);
      }
    }
  }
  return operators;
}

}  // namespace

const Operator* find_operator(const Node& node) {
  static const std::unordered_map<std::string, Operator> kOperators = index_tables();
  if (node.domain != (node.op == kQuantizerOp ? kWringDomain : "")) return nullptr;
  const auto found = kOperators.find(node.op);
  return found == kOperators.end() ? nullptr : &found->second;
}

}  // namespace wring
